import pytest

from tests.serving.grpc.support import running


@pytest.fixture(scope="session")
def _server(llm):
    with running(llm._engine, alias="first,second") as server:
        yield server


@pytest.fixture
def server(_server):
    """It has the real engine and the file's template, until the test loads others."""
    _server.load()
    return _server
