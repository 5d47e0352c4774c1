"""Decides which web pages may call the server, and by which host names."""

import ipaddress
from urllib.parse import urlsplit

from fastapi.middleware.cors import CORSMiddleware
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from jinfer.serving.service import Service

# No web site can have one of these schemes, or get one of these names from the public DNS.
_APPLICATION_SCHEMES = "vscode-webview", "vscode-file", "app", "tauri", "file"
_PRIVATE_SUFFIXES = ".localhost", ".local", ".internal"


def rejection_reason(service: Service, scope: Scope) -> str | None:
    """Returns the reason to refuse a request for its Origin or its Host, if there is one."""
    headers = Headers(scope=scope)
    host = headers.get("host", "")
    origin = headers.get("origin")
    if origin is not None and not _allows_origin(service, origin, host):
        return f"pages from the origin {origin!r:.200} may not call this server; allow it with --cors-origins"
    is_tcp = bool(scope.get("client"))  # a browser cannot reach a Unix socket
    if host and is_tcp and not _allows_host(service, _host_name(f"//{host}")):
        return f"this server does not answer to the host name {host!r:.200}; allow it with --allowed-hosts"
    return None


class CorsMiddleware:
    """Answers preflights and adds CORS headers, except for a request that will be refused for its origin."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service
        self._with_cors = CORSMiddleware(
            app, allow_origin_regex=".*", allow_methods=["GET", "POST"], allow_headers=["*"]
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app if rejection_reason(self._service, scope) else self._with_cors
        await app(scope, receive, send)


def _allows_origin(service: Service, origin: str, host: str) -> bool:
    origin = origin.lower()
    scheme, _, authority = origin.partition("://")
    if host and authority == host.lower():
        return True
    if service.options.cors_origins:
        return any(each.lower().rstrip("/") in ("*", origin) for each in service.options.cors_origins)
    if service.keys.are_required or scheme in _APPLICATION_SCHEMES:
        return True
    name = _host_name(origin)
    address = _ip_address(name)
    return address.is_loopback if address else f".{name}".endswith(".localhost")


def _allows_host(service: Service, name: str) -> bool:
    """A page that points its own name at this server (DNS rebinding) has the same origin, but a public name."""
    if service.keys.are_required or _ip_address(name) or name.endswith(_PRIVATE_SUFFIXES):
        return True
    if name and "." not in name:
        return True
    if name and name in map(_host_name, service.options.cors_origins):  # its pages may call anyway
        return True
    listed = [*service.options.allowed_hosts, *service.options.host]
    return any(_host_name(f"//{each}") in ("*", name) for each in listed if name)


def _host_name(url: str) -> str:
    """Returns the URL's host in lower case, or nothing if it is malformed."""
    try:
        return (urlsplit(url).hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _ip_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
