"""A model in production: live events and HTTP."""
