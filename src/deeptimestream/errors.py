"""The error and the warnings that users are meant to see."""


class InputError(ValueError):
    """A mistake in the user's data or options. The message names the cause and the fix."""


class StaleCountsWarning(UserWarning):
    """Rows were scored long after the newest event that the model was given."""


class SlowPathWarning(RuntimeWarning):
    """A faster way could not be taken on this machine. The results are the same."""


def missing_extra(feature: str, extra: str) -> InputError:
    return InputError(
        f"{feature} needs packages that are not installed. In your clone of deep-time-stream, "
        f'run: pip install ".[{extra}]"'
    )
