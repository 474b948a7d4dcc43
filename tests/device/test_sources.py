import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from qdequant.device.sources import shared_module


def test_threads_that_load_a_module_at_once_get_the_same():
    def load_cuda(text):
        both_are_loading.wait(60)
        return object()

    both_are_loading, driver = threading.Barrier(2), mock.Mock(load_cuda=load_cuda, current_device=lambda: 0)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(shared_module, [driver] * 2, ["text"] * 2)
    assert first is second is shared_module(driver, "text")
