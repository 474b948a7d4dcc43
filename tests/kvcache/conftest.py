import dataclasses
from unittest import mock

import pytest

from qdequant.device import HOPPER as HOPPER_CAPABILITY
from qdequant.kvcache import launcher, plans
from tests.kvcache.variants import GEFORCE, HOPPER
from tests.support import ON_GPU, pretending


@pytest.fixture
def gpu(request, backend):
    """Has `attend` take the shapes of a GeForce, or of Hopper, whose prefills have a main loop of their own."""
    own = backend.driver.properties()
    if request.param == "hopper" and not ON_GPU:
        with pretending(**HOPPER):
            yield
    elif request.param == "hopper" and own.compute_capability != HOPPER_CAPABILITY:
        pytest.skip("needs Hopper")
    else:
        # Only the plans change: the kernels must still be compiled for this GPU.
        planned = dataclasses.replace(own, **(HOPPER if request.param == "hopper" else GEFORCE))
        with mock.patch.object(launcher, "plan_attend", lambda _, *rest: plans.plan_attend(planned, *rest)):
            yield
