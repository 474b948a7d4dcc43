"""The builder's folding and realignment, against Python's own arithmetic."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qdequant.device import get_backend
from qdequant.ptx import Code, Index, Int, Memory, Variable, module_text
from tests.support import POISON, to_device, to_host

THREADS = 64
powers_of_two = st.sampled_from([1, 2, 4, 8, 32])
operations = st.one_of(
    st.tuples(st.sampled_from(["__add__", "__mul__"]), st.integers(1, 20)),
    st.tuples(st.sampled_from(["__floordiv__", "__mod__"]), powers_of_two),
    st.just(("__add__", None)),
)


def run(write, source=(1,)):
    """What `write(code, thread)` gives in each thread."""
    code = Code()
    thread = code.special("tid.x")
    code.store("global", code.pointer("out") + thread.times(4), [code.value(Int, str(write(code, thread)))], 4)
    text = module_text("test", "sm_70", [code.as_kernel("test", ("source", "out"))])
    out = to_device(np.full(THREADS, POISON * 0x01010101, np.uint32))
    get_backend().load_ptx(text).kernel("test")((1,), (THREADS,), (to_device(source), out))
    return to_host(out).tolist()


@settings(max_examples=60)
@given(st.lists(operations, max_size=5))
def test_index_arithmetic(steps):
    def apply(start):
        value = start
        for name, operand in steps:
            value = getattr(value, name)(start if operand is None else operand)
        return value

    found = run(lambda code, thread: apply(Index(thread, THREADS - 1) * 4).value)
    assert found == [apply(thread * 4) for thread in range(THREADS)]


@pytest.mark.parametrize("stride", [1, 2, 4, 16])
@pytest.mark.parametrize(("offset", "size"), [(3, 1), (2, 2), (3, 2), (0, 4), (5, 4), (14, 4)])
def test_reads_at_any_alignment(stride, offset, size):
    data = np.random.default_rng(0).integers(0, 256, 16 * (THREADS + 2), dtype=np.uint8)

    def write(code, thread):
        start = Index(thread, THREADS - 1) * stride
        return Memory("global.nc", code.pointer("source"), 16).read(start, Index(constant=offset), size)

    starts = [thread * stride + offset for thread in range(THREADS)]
    assert run(write, data) == [int.from_bytes(data[at : at + size].tobytes(), "little") for at in starts]


def test_values_of_a_skipped_branch_or_an_earlier_turn_are_not_reused():
    def write(code, thread):
        total = Variable(thread)
        with code.when(thread < 5):
            total.set(thread * 3)
        with code.repeat(thread % 4 + 1) as turn:
            total.set(total.get() + turn + thread * 3)
        return total.get()

    expected = [(3 * t if t < 5 else t) + sum(turn + 3 * t for turn in range(t % 4 + 1)) for t in range(THREADS)]
    assert run(write) == expected
