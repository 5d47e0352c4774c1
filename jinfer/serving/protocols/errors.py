"""Converts exceptions to the error objects of llama-server and OpenAI."""

import logging

from jinfer.errors import BusyError, ContextError, JinferError, RequestError, UnavailableError
from jinfer.serving.protocols.fields import Json

log = logging.getLogger(__name__)

_STATUSES = {RequestError: 400, BusyError: 429, UnavailableError: 503}
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    501: "not_supported_error",
    503: "unavailable_error",
}


class StatusError(JinferError):
    """An error that has an HTTP status, and no class in `jinfer.errors`."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def error_object(error: Exception) -> Json:
    """Gives the object that a response has under "error". Its code is the HTTP status."""
    message = str(error)
    if not isinstance(error, JinferError):
        log.error("a request failed, which is a fault in jinfer", exc_info=error)
        message = f"internal error: {type(error).__name__}"
    known = (status for kind, status in _STATUSES.items() if isinstance(error, kind))
    status = error.status if isinstance(error, StatusError) else next(known, 500)
    described = {"code": status, "message": message, "type": _TYPES.get(status, "invalid_request_error")}
    if isinstance(error, ContextError):
        counts = {"n_prompt_tokens": error.prompt_tokens, "n_ctx": error.context}
        return described | {"type": "exceed_context_size_error"} | counts
    return described
