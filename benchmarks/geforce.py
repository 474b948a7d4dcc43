"""Has `linear` plan as for a GeForce, whatever the GPU."""

import contextlib
import dataclasses
from collections.abc import Iterator
from unittest import mock

from qdequant.device import get_backend
from qdequant.ops import linear


@contextlib.contextmanager
def as_geforce() -> Iterator[None]:
    driver = get_backend().driver
    properties = dataclasses.replace(
        driver.properties(),
        compute_capability=89,
        shared_bytes_per_block=99 * 1024,
        shared_bytes_per_multiprocessor=100 * 1024,
    )
    linear._product.cache_clear()
    try:
        with mock.patch.object(driver, "properties", return_value=properties):
            yield
    finally:
        linear._product.cache_clear()
