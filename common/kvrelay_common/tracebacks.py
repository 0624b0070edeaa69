"""Lets go of what a failed request held."""


def forget_frames(error: BaseException | None) -> None:
    """Drops the tracebacks of an error that has been dealt with, and of the errors that led to it.

    A traceback holds its frames, and they hold the request. If any of them also holds the error, that is a cycle, which
    only the garbage collector frees. It runs by the count of objects, so gigabytes of large bodies could wait for it.
    """
    while error is not None:
        error.__traceback__ = None
        earlier, error.__cause__, error.__context__ = error.__context__, None, None
        error = earlier
