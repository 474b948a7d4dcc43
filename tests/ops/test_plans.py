"""Plans for GPUs and sizes that the tests do not have."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qdequant.formats import FORMATS
from qdequant.ops.dequantize.kernel import VECTOR_TILE
from qdequant.ops.dequantize.plan import plan_dequantize
from qdequant.ops.linear.few_rows.kernel import RowKernel
from qdequant.ops.linear.slabs import count_slab_rows
from qdequant.ops.linear.tiles.kernel import TileKernel
from tests.ops.planning import MACHINES, layout, main_launch, parts_of

MAX_GRID = (2**31 - 1, 65535, 65535)


@given(st.integers(1, 10**8), st.integers(1, 300))
def test_a_dequantize_covers_all_picked_rows_within_the_grids_limits(picks, blocks):
    (step,) = plan_dequantize(layout("Q4_0", 5, 32 * blocks), "float16", (0, 0), (picks, 4))
    (x, y, z), (_, width, height) = step.geometry.grid, step.geometry.block
    assert all(size <= limit for size, limit in zip(step.geometry.grid, MAX_GRID, strict=True))
    assert x * width * VECTOR_TILE >= 32 * blocks
    assert y * z * height >= picks


@settings(max_examples=150)
@given(
    gpu=st.sampled_from(list(MACHINES.values())),
    format=st.sampled_from(FORMATS),
    shape=st.tuples(st.integers(1, 300_000), st.integers(1, 256).map(lambda blocks: 256 * blocks)),
    tokens=st.sampled_from([1, 2, 9, 17, 100, 1000, 20_000]),
    experts=st.sampled_from([(), (), (8,), (384,), (10_000,)]),
    skew=st.sampled_from([0, 1]),
)
def test_any_product_fits_the_gpu_and_covers_its_work(gpu, format, shape, tokens, experts, skew):
    picks = 6 if experts else 0
    parts = parts_of(gpu, layout(format.name, *experts, *shape), tokens, picks=picks, skew=skew)
    ends = [part.problem.first_row + part.problem.rows for part in parts]
    assert [part.problem.first_row for part in parts] == [0, *ends[:-1]]
    assert ends[-1] == tokens * (picks or 1)
    for part in parts[0], parts[-1]:
        assert part.scratch_bytes < 256e6
        for _, geometry in part.product.launches:
            assert all(0 < size <= limit for size, limit in zip(geometry.grid, MAX_GRID, strict=True))
            assert geometry.shared_bytes <= gpu.shared_bytes_per_block
        (kernel, geometry), numbers = main_launch(part.product), part.product.numbers
        assert gpu.blocks_that_fit(geometry.shared_bytes) >= kernel.tiling.resident_blocks
        assert (numbers["groups"] or geometry.grid[1]) * kernel.tiling.height >= part.problem.rows
        if isinstance(kernel, RowKernel):
            strips = geometry.grid[0] * numbers["fewest_strips"] + numbers["longer_blocks"]
            assert strips == math.ceil(shape[0] / 16)
            assert (
                kernel.tiling.shared_bytes(numbers["fewest_strips"] + bool(numbers["longer_blocks"]))
                <= geometry.shared_bytes
            )
        else:
            assert numbers["tiles"] == math.ceil(shape[0] / kernel.tiling.outputs)


@pytest.mark.parametrize("machine", MACHINES)
def test_only_hopper_takes_wgmma(machine):
    (part,) = parts_of(MACHINES[machine], layout("Q4_K", 4096, 4096), 512)
    assert ("wgmma" in main_launch(part.product).kernel.module_text()) == (machine == "sm_90")


@pytest.mark.parametrize("rows", [32, 64])
def test_two_blocks_share_a_geforces_multiprocessor(rows):
    (part,) = parts_of(MACHINES["sm_89"], layout("Q4_K", 14336, 4096), rows)
    assert MACHINES["sm_89"].blocks_that_fit(main_launch(part.product).geometry.shared_bytes) == 2


@pytest.mark.parametrize("shape", [(1024, 4096), (4096, 14336), (2560, 9728)])
def test_few_outputs_still_fill_the_gpu(shape):
    (part,) = parts_of(MACHINES["sm_90"], layout("Q4_K", *shape), 64)
    assert main_launch(part.product).geometry.grid[0] >= 0.9 * MACHINES["sm_90"].multiprocessors


@pytest.mark.parametrize(("tokens", "kind"), [(1, RowKernel), (512, TileKernel)])
def test_many_picks_are_grouped(tokens, kind):
    (part,) = parts_of(MACHINES["sm_90"], layout("Q4_K", 128, 768, 2048), tokens, picks=8)
    assert isinstance(main_launch(part.product).kernel, kind)


def test_slabs_stay_under_256_megabytes():
    (part, *_) = parts_of(MACHINES["sm_80"], layout("Q6_K", 152_064, 8192), 512, "float32")
    assert 128e6 < count_slab_rows(part.problem) * 8192 * 4 < 256e6


def test_rows_that_outgrow_the_l2_are_multiplied_tile_by_tile():
    (part,) = parts_of(MACHINES["sm_90"], layout("Q4_K", 3072, 15360), 4608)
    assert part.product.numbers["run_steps"] == part.product.numbers["steps"]
