import threading

import pytest
from huggingface_hub import constants

from jinfer.hub import download
from tests.hub.fake_hub import Hub
from tests.tiny import write_checkpoint


@pytest.fixture
def use_endpoint(monkeypatch):
    def use(url):
        # huggingface_hub reads its variables once, so they reach only child processes.
        monkeypatch.setenv("HF_ENDPOINT", url)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")

    return use


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JINFER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def hub(tmp_path, monkeypatch, cache, use_endpoint):
    """An empty repository on a stand-in for the hub, with empty caches and none of the user's settings."""
    for variable in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_TOKEN", "LLAMA_CACHE"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    settings = {"HF_HUB_CACHE": tmp_path / "hf", "HF_TOKEN_PATH": tmp_path / "token", "HF_HUB_DISABLE_TELEMETRY": 1}
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(constants, name, str(value))
    monkeypatch.setattr(download, "RETRY_SECONDS", (0, 0))
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        use_endpoint(server.url)
        yield server
        server.go_on.set()
        server.shutdown()


@pytest.fixture
def llama(tmp_path):
    return write_checkpoint(tmp_path / "llama", "llama")


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "model.gguf"
