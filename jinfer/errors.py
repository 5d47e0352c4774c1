"""The errors that a user can cause. Each message is one line that names the cause."""


class JinferError(Exception):
    """Something that jinfer was asked to do cannot be done."""


class ModelError(JinferError):
    """A model cannot be found, fetched, read or run."""


class RequestError(JinferError, ValueError):
    """An option, a prompt or a conversation is not valid."""
