import pytest

from tests.server.running import Server, write_model


@pytest.fixture(scope="session")
def _shared_server(tmp_path_factory):
    path = write_model(tmp_path_factory.mktemp("server") / "tiny.gguf")
    flags = (
        "--max-sequences",
        "4",
        "--max-queue",
        "4",
        "--allow-host",
        "GPU-box",
        "--allow-origin",
        "http://ui.example/",
    )
    with Server(path, *flags, KEEP_ALIVE_SECONDS="0.2") as server:
        yield server


@pytest.fixture
def server(_shared_server):
    """A scripted server, which each test must leave idle, and without a word in its log."""
    yield _shared_server
    _shared_server.wait_for(admitted=0, running=0)
    assert _shared_server.log == ""


@pytest.fixture
def model_path(tmp_path):
    return write_model(tmp_path / "tiny.gguf")
