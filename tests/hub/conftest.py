import os
import shutil
import sys

import pytest

from tests.hub.stand_in import Hub


def _forget_library():
    """huggingface_hub reads its environment when it is imported."""
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "huggingface_hub"}


@pytest.fixture(scope="module")
def _hub_and_home(tmp_path_factory):
    home, imported = tmp_path_factory.mktemp("huggingface"), _forget_library()
    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        for variable in [name for name in os.environ if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_"))]:
            patch.delenv(variable)
        patch.setenv("HF_ENDPOINT", hub.url)
        patch.setenv("HF_HOME", str(home))
        patch.setenv("HF_HUB_ETAG_TIMEOUT", "600")
        patch.setenv("no_proxy", "*")
        yield hub, home
        hub.shutdown()
    _forget_library()
    sys.modules.update(imported)


@pytest.fixture
def hub(_hub_and_home):
    """An empty stand-in for the hub, which huggingface_hub is pointed at, with an empty cache."""
    hub, home = _hub_and_home
    hub.reset()
    shutil.rmtree(home / "hub", ignore_errors=True)
    return hub
