"""The feature spec, and what was known of users and items at any point in time."""
