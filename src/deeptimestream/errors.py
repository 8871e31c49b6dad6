"""The one error that users are meant to see."""


class InputError(ValueError):
    """A mistake in the user's data or options. The message names the cause and the fix."""
