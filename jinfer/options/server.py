"""The options of the server: its addresses, authentication and limits."""

from dataclasses import dataclass, replace

from jinfer.options.declare import NAMES, SWITCH, TEXT, OptionGroup, integer, number, option

PORT = integer(0, 65535)
KEYS = replace(NAMES, repeats=True)
SECONDS = integer(-1, 2**31 - 1)


@dataclass(frozen=True)
class ServerOptions(OptionGroup):
    """Server"""

    host: tuple[str, ...] = option(
        ("127.0.0.1",), NAMES, "addresses to listen on; one that ends in .sock is a Unix socket", env="HOST"
    )
    port: int = option(8080, PORT, "the HTTP port; 0 takes a free one", env="PORT")
    grpc_port: int = option(50051, PORT, "the gRPC port; 0 turns gRPC off", env="GRPC_PORT")
    alias: tuple[str, ...] = option((), NAMES, "the model's names in the API", "-a", env="ALIAS")
    tags: tuple[str, ...] = option((), NAMES, "labels that /models shows with the model", env="TAGS")
    api_key: tuple[str, ...] = option((), KEYS, "API keys, of which a request needs one", env="LLAMA_API_KEY")
    api_key_file: str | None = option(None, TEXT, "a file with more API keys, one per line", env="API_KEY_FILE")
    ssl_cert_file: str | None = option(None, TEXT, "a PEM certificate, which turns TLS on", env="SSL_CERT_FILE")
    ssl_key_file: str | None = option(None, TEXT, "the certificate's PEM private key", env="SSL_KEY_FILE")
    cors_origins: tuple[str, ...] = option(
        (), NAMES, "the only origins whose web pages may call, or *; by default local pages, or any with a key",
        env="CORS_ORIGINS",
    )  # fmt: skip
    allowed_hosts: tuple[str, ...] = option((), NAMES, "public host names that a server with no key answers to, or *")
    max_queue: int = option(128, integer(0, 1 << 20), "most requests that wait for a slot; one more gets a 429")
    timeout: int = option(
        3600, SECONDS, "seconds that a client may stall a read or a write; 0 is no limit", "-to", env="TIMEOUT"
    )
    sse_ping_interval: int = option(
        30, SECONDS, "seconds between comments in a silent stream; 0 sends none", env="SSE_PING_INTERVAL"
    )
    drain_seconds: float = option(
        30, number(0, 1e9), "how long open requests may go on after SIGTERM or Ctrl-C, before they get an error"
    )
    metrics: bool = option(False, SWITCH, "serve /metrics", env="ENDPOINT_METRICS")
    slots: bool = option(True, SWITCH, "do not serve /slots", env="ENDPOINT_SLOTS")
