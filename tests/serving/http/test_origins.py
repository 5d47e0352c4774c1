"""Which web pages and host names are served."""

import httpx
import pytest

from jinfer.options.server import ServerOptions
from jinfer.serving.http.sockets import listen
from jinfer.serving.launcher import run_servers
from jinfer.serving.service import Service
from tests.serving.http.support import running

LOADING = 503  # the answer to a request that is let in, since these servers have no model
LOCAL_PAGES = ["http://localhost:3000", "https://127.0.0.1", "http://[::1]:5173", "http://tauri.localhost"]
LOCAL_PAGES += ["vscode-webview://1a2b", "app://obsidian.md"]
FOREIGN_PAGES = [
    "https://other.example",
    "null",
    "",
    "http://localhost.other.example",
    "http://192.168.1.7",
    "http://[",
]
FOREIGN_PAGES += ["http://127.0.0.1.other.example", "http://notlocalhost"]
LOCAL_HOSTS = ["192.168.1.7:80", "[::1]:80", "LOCALHOST", "gpu-box:8080", "box.local.", "host.docker.internal"]
FOREIGN_HOSTS = ["other.example", "other.example.:8080", "127.0.0.1.other.example", "local.example", "["]


def statuses(server, header, values):
    return {server.http.get("/props", headers={header: value}).status_code for value in values}


def test_without_a_key_only_local_pages_and_names_are_served():
    with running(None) as server:
        assert statuses(server, "origin", LOCAL_PAGES) == statuses(server, "host", LOCAL_HOSTS) == {LOADING}
        assert statuses(server, "origin", FOREIGN_PAGES) == statuses(server, "host", FOREIGN_HOSTS) == {403}
        for host, status in ("192.168.1.7:80", LOADING), ("rebound.example", 403):
            assert server.http.get("/props", headers={"host": host, "origin": f"http://{host}"}).status_code == status
        local = server.http.get("/props", headers={"origin": LOCAL_PAGES[0]})
        assert local.headers["access-control-allow-origin"] == LOCAL_PAGES[0]


@pytest.mark.parametrize(
    ("headers", "flag"),
    [({"origin": "https://other.example"}, "--cors-origins"), ({"host": "other.example"}, "--allowed-hosts")],
)
def test_a_refusal_names_the_flag_on_every_route(headers, flag):
    headers = headers | {"content-type": "text/plain", "access-control-request-method": "POST"}
    with running(None) as server:
        for route in "POST /completion", "POST /v1/messages", "POST /models/unload", "GET /props", "OPTIONS /tokenize":
            response = server.http.request(*route.split(), headers=headers)
            error = response.json()["error"]
            assert (response.status_code, error["type"]) == (403, "permission_error")
            assert flag in error["message"] and "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize("options", [{"api_key": "k"}, {"cors_origins": "*", "allowed_hosts": "*"}])
def test_a_key_or_a_star_lets_any_page_call(options):
    with running(None, **options) as server:
        server.http.headers["x-api-key"] = "k"
        assert statuses(server, "origin", FOREIGN_PAGES) == statuses(server, "host", FOREIGN_HOSTS[:2]) == {LOADING}


@pytest.mark.parametrize("key", [None, "k"])
def test_a_list_of_origins_is_enforced(key):
    with running(None, api_key=key, cors_origins="https://Page.example/", allowed_hosts="llm.example") as server:
        server.http.headers["x-api-key"] = "k"
        assert statuses(server, "origin", ["https://page.example", server.url]) == {LOADING}
        assert statuses(server, "origin", [*FOREIGN_PAGES, *LOCAL_PAGES, "http://page.example"]) == {403}
        assert statuses(server, "host", ["llm.example:443", "page.example"]) == {LOADING}


def test_a_unix_socket_answers_to_any_name(tmp_path):
    path = str(tmp_path / "x.sock")
    options = ServerOptions(host=(path,), grpc_port=0)
    client = httpx.Client(transport=httpx.HTTPTransport(uds=path))
    with listen(options) as sockets, run_servers(Service(options, "tiny"), sockets), client:
        assert client.get("http://any.example/props").status_code == LOADING
