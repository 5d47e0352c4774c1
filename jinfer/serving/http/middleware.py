"""What every request passes: the checks of origin and key, errors in its dialect's shape, and its line in the log."""

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from jinfer.serving.access_log import AccessLogEntry
from jinfer.serving.http.origins import rejection_reason
from jinfer.serving.http.response import json_response, record_error
from jinfer.serving.protocols import anthropic
from jinfer.serving.protocols.errors import StatusError
from jinfer.serving.service import Service
from jinfer.serving.tracebacks import clear_tracebacks

OPEN_PATHS = "/health", "/v1/health"
_HUNG_UP = 499  # as in nginx's log
_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: {"retry-after": "1"}}


class RequestMiddleware:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = AccessLogEntry(
            "http", scope["path"], method=scope["method"], client=(scope.get("client") or [None])[0]
        )
        try:
            if reason := rejection_reason(self._service, scope):
                raise StatusError(403, reason)
            if scope["path"] not in OPEN_PATHS and not self._service.keys.authenticate(*_keys(Headers(scope=scope))):
                raise StatusError(401, "Invalid API Key")
            await self._app(scope, receive, send)
            record.status = record.status or 200
        except ClientDisconnect as error:
            clear_tracebacks(error)
            record.status = _HUNG_UP
        except Exception as error:
            described = record_error(error)
            clear_tracebacks(error)
            body = anthropic.error_body(described) if scope["path"].startswith("/v1/messages") else {"error": described}
            await json_response(body, described["code"], _HEADERS.get(described["code"]))(scope, receive, send)
        finally:
            record.is_poll = scope["method"] in ("GET", "HEAD") and record.status in (200, 503)
            record.close()


def _keys(headers: Headers) -> list[str]:
    """Anthropic's clients may send both headers, with a real key in only one."""
    authorization = headers.get("authorization", "")
    scheme, _, token = authorization.partition(" ")
    offered = token.strip() if scheme.lower() == "bearer" else authorization, headers.get("x-api-key", "")
    return [key.encode("latin-1").decode(errors="surrogateescape") for key in offered]
