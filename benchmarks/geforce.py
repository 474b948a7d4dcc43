"""Has `linear` and `attend` plan as for a GeForce, whatever the GPU."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from qdequant.device import Properties, get_backend
from qdequant.kvcache import plans
from qdequant.ops import linear

_SHARED_BYTES = {"shared_bytes_per_block": 99 * 1024, "shared_bytes_per_multiprocessor": 100 * 1024}


def geforce(multiprocessors: int, compute_capability: int = 89) -> Properties:
    return Properties("GeForce", compute_capability, multiprocessors, **_SHARED_BYTES)


@contextlib.contextmanager
def as_geforce() -> Iterator[None]:
    """For `linear`."""
    driver = get_backend().driver
    linear._product.cache_clear()
    try:
        with mock.patch.object(driver, "properties", return_value=geforce(driver.properties().multiprocessors)):
            yield
    finally:
        linear._product.cache_clear()


def prefilling_as_geforce() -> contextlib.AbstractContextManager[Any]:
    """For the caches that are made within. Blocks take so much shared memory that no more fit than would there."""
    usual = plans._prefills

    def plan(gpu: Properties, *arguments: Any) -> plans.AttendPlan:
        found = usual(geforce(gpu.multiprocessors), *arguments)
        filling = gpu.shared_bytes_per_multiprocessor // (found.shape.blocks_per_sm + 1)
        return found._replace(geometry=found.geometry._replace(shared_bytes=max(found.geometry.shared_bytes, filling)))

    return mock.patch.object(plans, "_prefills", plan)
