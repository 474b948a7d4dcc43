"""The builder's folding and realignment, against Python's own arithmetic."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from qdequant.device import Geometry, get_backend
from qdequant.ptx import Code, Index, Int, Memory, Routine, Target, Variable, module_text, wide_parameters
from tests.support import POISON, to_device, to_host

THREADS = 64
PARAMETERS = wide_parameters(["source", "out"], [])
divisors = st.sampled_from([1, 2, 3, 4, 6, 7, 8, 32, 256, 300])
operations = st.one_of(
    st.tuples(st.sampled_from(["__add__", "__mul__"]), st.integers(1, 20)),
    st.tuples(st.sampled_from(["__floordiv__", "__mod__"]), divisors),
    st.just(("__add__", None)),
)


def run(write, source=(1,)):
    """What `write(code, thread)` gives in each thread."""
    code = Code()
    thread = code.special("tid.x")
    code.store("global", code.pointer("out") + thread.times(4), [code.value(Int, str(write(code, thread)))], 4)
    text = module_text(
        "test", Target(70), [f".shared .align 4 .b32 cells[{THREADS}];", code.as_kernel("test", PARAMETERS)]
    )
    out = to_device(np.full(THREADS, POISON * 0x01010101, np.uint32))
    get_backend().driver.load_ptx(text).entry("test", PARAMETERS).launch(
        Geometry((1, 1, 1), (THREADS, 1, 1)), {"source": to_device(source), "out": out}
    )
    return to_host(out).tolist()


@settings(max_examples=60)
@given(st.lists(operations, max_size=5))
@example([("__add__", None), ("__floordiv__", 256)])  # only the carry reaches that bit
@example([("__add__", None), ("__mod__", 256)])
@example([("__add__", 2), ("__floordiv__", 3), ("__floordiv__", 32)])
@example([("__add__", 1), ("__mod__", 3), ("__mod__", 2)])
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


def own_cell(code, thread):
    """A word of shared memory that holds the thread's number."""
    cell = code.value(Int, "cells") + thread * 4
    code.store("shared", cell, [thread], 4)
    return cell


def read(cell):
    return cell.code.load("shared", cell, 0, 4)[0]


def increment(code, cell):
    code.store("shared", cell, [read(cell) + 1], 4)
    return []


def increment_in_a_branch(code, cell):
    with code.when(cell.equals(cell)):
        increment(code, cell)


@pytest.mark.parametrize(
    "change",
    [
        increment,
        increment_in_a_branch,
        Routine(increment, Int),
        lambda code, cell: code.emit(f"red.shared.max.u32 [{cell}], {read(cell) + 1}"),
    ],
    ids=["store", "branch", "routine", "atomic"],
)
def test_a_load_is_not_reused_across_a_write(change):
    def write(code, thread):
        cell = own_cell(code, thread)
        before = read(cell)
        change(code, cell)
        return before * 100 + read(cell)

    assert run(write) == [thread * 100 + thread + 1 for thread in range(THREADS)]


def test_a_load_is_not_reused_across_a_barrier():
    def write(code, thread):
        first_cell = own_cell(code, thread) - thread * 4
        code.barrier()
        before = read(first_cell)
        code.barrier()
        code.store("shared", first_cell, [thread + 7], 4, thread.equals(0))
        code.barrier()
        return before + read(first_cell)

    assert run(write) == [7] * THREADS
    code = Code()
    before = read(code.value(Int, "cells"))
    assert read(code.value(Int, "cells")) is before
    code.barrier()
    assert read(code.value(Int, "cells")) is not before


def test_a_loop_reads_what_its_last_turn_wrote():
    def write(code, thread):
        cell = own_cell(code, thread)
        read(cell)
        with code.repeat(code.value(Int, 3)):
            increment(code, cell)
        return read(cell)

    assert run(write) == [thread + 3 for thread in range(THREADS)]


def test_a_guarded_load_does_not_stand_for_an_unguarded_one():
    def write(code, thread):
        code.load("global.nc", code.pointer("source"), 0, 4, thread < 5)
        return code.load("global.nc", code.pointer("source"), 0, 4)[0]

    assert run(write, np.array([1234], np.uint32)) == [1234] * THREADS
