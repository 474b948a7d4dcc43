"""The same tests run on a GPU where there is one, and on the emulator elsewhere."""

import os
import platform

import pytest
from hypothesis import HealthCheck, settings

from qdequant.device import DEVICE_VARIABLE, get_backend
from qdequant.errors import NoDeviceError

if not os.environ.get(DEVICE_VARIABLE):
    try:
        get_backend()
        os.environ[DEVICE_VARIABLE] = "cuda"
    except NoDeviceError:
        os.environ[DEVICE_VARIABLE] = "emulator"

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-memory-pool", action="store_true", help="allocate each GPU array alone, for a sanitizer")


def pytest_configure(config):
    if platform.system() == "Darwin":  # anywhere else, a missing NVRTC or ptxas is a failure
        config.pluginmanager.import_plugin("tests.macos")
    if config.getoption("--no-memory-pool"):
        get_backend().xp.cuda.set_allocator(None)


def pytest_report_header():
    return f"qdequant device: {get_backend().driver.properties().name}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and os.environ[DEVICE_VARIABLE] != "cuda":
        pytest.skip("needs a GPU")


@pytest.fixture
def backend():
    return get_backend()
