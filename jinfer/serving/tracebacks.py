"""Frees what a failed request has left in its traceback."""

import traceback


def clear_tracebacks(error: BaseException | None) -> None:
    """Drops the locals of the finished frames, such as a refused prompt's tokens.

    An error that has passed through a task is in a reference cycle with them, which may wait long for the collector.
    """
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error.__traceback__ = None  # a cleared frame still has its function, and so that function's closure
        error = error.__context__
