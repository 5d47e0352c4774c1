"""The middleware that every HTTP request passes through."""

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

PUBLIC_PATHS = "/health", "/v1/health"  # they need no key
_CLIENT_CLOSED = 499  # as in nginx's log
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: {"retry-after": "1"}}


class RequestMiddleware:
    """Checks the origin and the API key, sends errors in the shape of the route's API, and writes the access log."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        client = scope["client"][0] if scope.get("client") else None
        entry = AccessLogEntry("http", path, method=scope["method"], client=client)
        try:
            if reason := rejection_reason(self._service, scope):
                raise StatusError(403, reason)
            if path not in PUBLIC_PATHS and not self._service.keys.authenticate(*_offered_keys(Headers(scope=scope))):
                raise StatusError(401, "Invalid API Key")
            await self._app(scope, receive, send)
            entry.status = entry.status or 200
        except ClientDisconnect as error:
            clear_tracebacks(error)
            entry.status = _CLIENT_CLOSED
        except Exception as error:
            described = record_error(error)
            clear_tracebacks(error)
            body = anthropic.error_body(described) if path.startswith("/v1/messages") else {"error": described}
            await json_response(body, described["code"], _ERROR_HEADERS.get(described["code"]))(scope, receive, send)
        finally:
            entry.is_poll = scope["method"] in ("GET", "HEAD") and entry.status in (200, 503)
            entry.close()


def _offered_keys(headers: Headers) -> list[str]:
    """Gives the keys of both headers, since Anthropic's clients may send both, with a real key in only one."""
    authorization = headers.get("authorization", "")
    scheme, _, token = authorization.partition(" ")
    bearer = token.strip() if scheme.lower() == "bearer" else authorization
    return [key.encode("latin-1").decode(errors="surrogateescape") for key in (bearer, headers.get("x-api-key", ""))]
