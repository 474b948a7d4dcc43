"""The gated delta rule against its recurrence in float64."""

import numpy as np
import pytest

from qdequant.device import get_backend
from qdequant.device.memory import scratch_from
from qdequant.models.delta import DeltaRule, DeltaShape, DeltaWeights, Entries
from tests.support import ON_GPU, assert_same_bits, poisoned, pretending, relative_error, to_device, to_host

SMALL = DeltaShape(key_heads=2, value_heads=4, head_dim=32, taps=4, epsilon=1e-6)
REAL = DeltaShape(key_heads=16, value_heads=32, head_dim=128, taps=4, epsilon=1e-6)
LAYERS, LAYER, SLOTS = 2, 1, 6
FLOAT32_ERROR, FLOAT16_ERROR = 2e-5, 2e-3
PADDING = (0, 0)  # no rows, and a slot that is in use


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def unit(x, epsilon):
    return x / np.sqrt((x * x).sum(-1, keepdims=True) + epsilon)


def recurrence(shape, weights, mixed, z, beta, alpha):
    """The results for a whole sequence."""
    key_heads, heads, size, taps, epsilon = shape
    mixed, z, beta, alpha = (array.astype(np.float64) for array in (mixed, z, beta, alpha))
    rows, padded = len(mixed), np.pad(mixed, ((taps - 1, 0), (0, 0)))
    convolved = sum(padded[tap : tap + rows] * weights.convolution[:, tap] for tap in range(taps))
    q, k, v = np.split((convolved * sigmoid(convolved)).reshape(rows, -1, size), [key_heads, 2 * key_heads], axis=1)
    q, k = (unit(x, epsilon)[:, np.arange(heads) % key_heads] for x in (q, k))
    decay = np.exp(np.logaddexp(0, alpha + weights.dt_bias) * weights.decay)

    state, outputs = np.zeros((heads, size, size)), np.empty_like(v)
    for t in range(rows):
        state *= decay[t, :, None, None]
        delta = (v[t] - np.einsum("hkv,hk->hv", state, k[t])) * sigmoid(beta[t, :, None])
        state += k[t, :, :, None] * delta[:, None, :]
        outputs[t] = np.einsum("hkv,hk->hv", state, q[t]) / np.sqrt(size)
    normed = outputs / np.sqrt((outputs**2).mean(-1, keepdims=True) + epsilon) * weights.norm
    return normed.reshape(rows, -1) * z * sigmoid(z)


def poisoned_scratch(shape, dtype):
    return to_device(np.full(shape, 0xFF, dtype)) if dtype == np.uint8 else poisoned(shape, dtype)


class Bench:
    """A rule with poisoned states, and the inputs that each slot has seen. Rows are slices of one fused array."""

    def __init__(self, shape=SMALL, slots=SLOTS, decays=(1e-3, 1), key_offset=0, beta_offset=0, value_scale=1):
        self.shape, self.random, self.seen = shape, np.random.default_rng(0), {}
        self.rule = DeltaRule(get_backend(), shape, LAYERS, slots)
        self.rule._states[...] = np.nan

        heads, keys, values = (
            shape.value_heads,
            2 * shape.key_heads * shape.head_dim,
            shape.value_heads * shape.head_dim,
        )
        edges = np.cumsum([0, keys + values, values, 1, heads, heads])
        mixed, z, _, beta, alpha = map(slice, edges[:-1], edges[1:])
        self.columns, width = (mixed, z, beta, alpha), (edges[-1] // 4 + 1) * 4
        self.offsets, self.scales = np.zeros(width), np.ones(width)
        self.offsets[:keys] = key_offset * self.random.standard_normal(keys)
        self.offsets[beta] = beta_offset

        convolution = self.random.standard_normal((keys + values, shape.taps)) / 2
        convolution[keys:] *= value_scale
        dt_bias, norm = self.random.standard_normal(heads), self.random.uniform(0.5, 1.5, shape.head_dim)
        weights = convolution, dt_bias, -np.geomspace(*decays, heads), norm
        self.weights = DeltaWeights(*(array.astype(np.float32) for array in weights))

    def step(self, singles=(), prompts=(), tolerance=FLOAT16_ERROR):
        """Takes (slot, rows) pairs, checks each head of each entry's results, and returns them all."""
        table, row = [], 0
        for slot, rows in (*singles, *prompts):
            table.append((row, rows, slot, len(self.seen.get(slot, ()))))
            row += rows
        fused = self.random.normal(self.offsets, self.scales, (row + 2, len(self.offsets))).astype(np.float32)
        fused[row:] = np.nan
        entries = Entries(to_device(np.int32(table)), len(singles), sum(rows for _, rows in prompts))
        weights, on_device = DeltaWeights(*map(to_device, self.weights)), to_device(fused)
        with scratch_from(poisoned_scratch):
            found = to_host(self.rule(LAYER, weights, entries, *(on_device[:, part] for part in self.columns)))

        for first, rows, slot, _ in table:
            if rows:
                self.seen[slot] = np.concatenate([self.seen.get(slot, fused[:0]), fused[first : first + rows]])
                self.check(slot, found[first : first + rows], tolerance)
        return found[:row]

    def check(self, slot, found, tolerance):
        expected = recurrence(self.shape, self.weights, *(self.seen[slot][:, part] for part in self.columns))
        heads = (np.split(rows, self.shape.value_heads, axis=1) for rows in (found, expected[-len(found) :]))
        assert np.max(list(map(relative_error, *heads))) < tolerance


def run_ragged_steps(bench):
    bench.step(singles=[(4, 1), PADDING], prompts=[(0, 2), (3, 70), (1, 32), (2, 33)])
    bench.step(singles=[(3, 1), PADDING, (0, 1), (5, 1)], prompts=[(4, 31), (2, 2), (1, 35)])
    bench.step(singles=[(slot, 1) for slot in range(SLOTS)])


def test_single_rows_keep_float32_accuracy():
    bench = Bench()
    for _ in range(SMALL.taps + 2):
        bench.step(singles=[(2, 1), (0, 1)], tolerance=FLOAT32_ERROR)


def test_ragged_batches_continue_their_sequences():
    run_ragged_steps(Bench())


def test_position_zero_forgets_what_the_slot_held():
    bench = Bench()
    bench.step(prompts=[(0, 5), (1, 5)])
    bench.seen.clear()
    bench.step(singles=[(0, 1)], prompts=[(1, 2)])
    bench.step(singles=[(0, 1), (1, 1)])


def test_padding_and_other_slots_and_layers_are_left_alone():
    bench = Bench()
    bench.step(singles=[PADDING, (1, 1)], prompts=[(3, 4)])
    is_written = ~np.isnan(to_host(bench.rule._states)).all(axis=-1)
    assert np.argwhere(is_written).tolist() == [[LAYER, 1], [LAYER, 3]]


def test_a_copied_state_goes_its_own_way():
    bench = Bench()
    bench.step(prompts=[(1, 6)])
    bench.rule.copy_state(1, 4)
    bench.seen[4] = bench.seen[1]
    bench.step(singles=[(4, 1)], prompts=[(1, 3)])


HARD_INPUTS = {
    "similar keys": {"key_offset": 10, "beta_offset": 6, "decays": (1e-9, 1e-2)},
    "total decay": {"decays": (1, 1e5)},
    "small beta": {"beta_offset": -10},
    "small values": {"value_scale": 1e-6},
    "large values": {"value_scale": 1e6},
}


@pytest.mark.parametrize("inputs", HARD_INPUTS)
def test_hard_inputs(inputs):
    bench = Bench(**HARD_INPUTS[inputs])
    bench.step(prompts=[(0, 64)])
    bench.step(singles=[(0, 1)])


def test_the_rounding_of_similar_keys_does_not_pile_up():
    bench = Bench(key_offset=100, beta_offset=12, decays=(1e-9, 1e-6))
    bench.step(prompts=[(0, 512)])
    bench.step(singles=[(0, 1)], tolerance=FLOAT16_ERROR / 2)


def test_a_large_state_meets_small_values():
    bench = Bench(decays=(1e-4, 1e-3))
    values = slice(2 * SMALL.key_heads * SMALL.head_dim, bench.columns[0].stop)
    bench.scales[values] = 1e5
    bench.step(prompts=[(0, 20)])
    bench.scales[values] = 1
    for _ in range(2):  # the first still has large values in its convolution
        bench.step(prompts=[(0, 4)])


@pytest.mark.skipif(ON_GPU, reason="only the emulator sees an access ahead of the wait")
def test_dependent_launches_wait_their_turn():
    with pretending(compute_capability=90):
        Bench().step(singles=[(1, 1), PADDING], prompts=[(0, 32)])


def test_nbytes_counts_the_states_and_the_convolutions_rows():
    assert DeltaRule(get_backend(), SMALL, layers=3, slots=5).nbytes == 3 * 5 * (4 * 32 * 32 + 4 * 256) * 4


@pytest.mark.parametrize(("setting", "value"), [("head_dim", 96), ("taps", 1), ("taps", 9), ("value_heads", 3)])
def test_other_shapes_are_refused_by_name(setting, value):
    with pytest.raises(NotImplementedError, match=f"{setting}.*found {value}"):
        DeltaRule(get_backend(), SMALL._replace(**{setting: value}), layers=1, slots=1)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [REAL, DeltaShape(2, 6, 128, 4, 1e-6), DeltaShape(3, 3, 64, 3, 1e-5)], ids=str)
def test_ragged_batches_in_other_shapes(shape):
    run_ragged_steps(Bench(shape))


@pytest.mark.gpu
@pytest.mark.parametrize("inputs", HARD_INPUTS)
def test_long_prompts(inputs):
    bench = Bench(REAL._replace(key_heads=2, value_heads=4), **HARD_INPUTS[inputs])
    bench.step(prompts=[(0, 4096), (1, 1000)])
    bench.step(singles=[(1, 1)], prompts=[(0, 100)])


@pytest.mark.gpu
def test_a_full_gpu_gives_the_same_bits_each_time():
    def run():
        bench = Bench(REAL, slots=34)
        singles = [(slot, 1) for slot in range(32)]
        return np.concatenate([bench.step(singles, prompts=[(32, 300), (33, 45)]), bench.step(singles)])

    assert_same_bits(run(), run())
