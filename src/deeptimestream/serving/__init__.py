"""A model in production: live events, HTTP, and export."""
