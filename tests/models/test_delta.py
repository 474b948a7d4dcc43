"""The gated delta rule against its recurrence in float64."""

import numpy as np
import pytest

from qdequant.device import get_backend
from qdequant.models.layers.delta_rule import CHUNK_ROWS, ENTRY_FIELDS, DeltaRule, DeltaShape, DeltaWeights, Entries
from qdequant.models.layers.kernels import Kernels
from tests.models.poison import poisoned_scratch
from tests.support import ON_GPU, assert_same_bits, poisoned, pretending, relative_error, to_device, to_host

SMALL = DeltaShape(key_heads=2, value_heads=4, head_dim=32, taps=4, epsilon=1e-6)
REAL = DeltaShape(key_heads=16, value_heads=32, head_dim=128, taps=4, epsilon=1e-6)
DRAFTING = SMALL._replace(max_drafts=7)
LAYERS, LAYER, SLOTS = 2, 1, 6
SPARE_VALUES = 96
FLOAT32_ERROR, FLOAT16_ERROR = 2e-5, 2e-3
PADDING = (0, 0)  # no rows, and a slot that is in use


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def unit(x, epsilon):
    return x / np.sqrt((x * x).sum(-1, keepdims=True) + epsilon)


def recurrence(shape, weights, mixed, z, beta, alpha):
    """The results for a whole sequence."""
    key_heads, heads, size, taps, epsilon, _, is_grouped, _ = shape
    mixed, z, beta, alpha = (array.astype(np.float64) for array in (mixed, z, beta, alpha))
    rows, padded = len(mixed), np.pad(mixed, ((taps - 1, 0), (0, 0)))
    convolved = sum(padded[tap : tap + rows] * weights.convolution[:, tap] for tap in range(taps))
    q, k, v = np.split((convolved * sigmoid(convolved)).reshape(rows, -1, size), [key_heads, 2 * key_heads], axis=1)
    served = (np.repeat if is_grouped else np.tile)(np.arange(key_heads), heads // key_heads)
    q, k = (unit(x, epsilon)[:, served] for x in (q, k))
    decay = np.exp(np.logaddexp(0, alpha + weights.dt_bias) * weights.decay)

    state, outputs = np.zeros((heads, size, size)), np.empty_like(v)
    for t in range(rows):
        state *= decay[t, :, None, None]
        delta = (v[t] - np.einsum("hkv,hk->hv", state, k[t])) * sigmoid(beta[t, :, None])
        state += k[t, :, :, None] * delta[:, None, :]
        outputs[t] = np.einsum("hkv,hk->hv", state, q[t]) / np.sqrt(size)
    normed = outputs / np.sqrt((outputs**2).mean(-1, keepdims=True) + epsilon) * weights.norm
    return normed.reshape(rows, -1) * z * sigmoid(z)


class Bench:
    """A rule with poisoned states, and the inputs that each slot has seen. Rows are slices of one fused array.

    Drafts count as accepted until `reject` takes them back. The layers have room to spare, as beside a larger one.
    """

    def __init__(self, shape=SMALL, slots=SLOTS, decays=(1e-3, 1), key_offset=0, beta_offset=0, value_scale=1):
        self.shape, self.random, self.seen = shape, np.random.default_rng(0), {}
        self.stored = {}  # the position of each slot's state
        self.rule = DeltaRule(Kernels(get_backend()), shape)
        self.states = poisoned((slots, LAYERS, shape.state_values + SPARE_VALUES), np.float32)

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

    def step(self, decodes=(), prefills=(), tolerance=FLOAT16_ERROR, padded_rows=2, keeps_first_row=True, rows=None):
        """Checks each head of each entry's results, and returns them all.

        An entry is (slot, rows), or (slot, rows, snapshot_rows, snapshot_slot). `rows` replaces the random inputs.
        """
        table, row = np.zeros(len(decodes) + len(prefills), [(field, np.int32) for field in ENTRY_FIELDS]), 0
        for entry, given in zip(table, (*decodes, *prefills), strict=True):
            for field, value in zip(("slot", "rows", "snapshot_rows", "snapshot_slot"), given, strict=False):
                entry[field] = value
            entry["first_row"], entry["start"] = row, len(self.seen.get(entry["slot"], ()))
            row += entry["rows"]
        table["first_row"][table["rows"] == 0] = row  # as the runner pads
        fused = self.random.normal(self.offsets, self.scales, (row + padded_rows, len(self.offsets))).astype(np.float32)
        fused[:row], fused[row:] = fused[:row] if rows is None else rows, np.nan
        most_rows = int(table["rows"][: len(decodes)].max(initial=1))
        entries = Entries(
            to_device(table.view(np.int32).reshape(len(table), -1)), len(decodes), most_rows, keeps_first_row
        )
        weights, on_device = DeltaWeights(*map(to_device, self.weights)), to_device(fused)
        inputs = (on_device[:, part] for part in self.columns)
        with poisoned_scratch():
            found = to_host(self.rule(self.states, LAYER, weights, entries, *inputs))

        for index in np.flatnonzero(table["rows"]):
            first_row, count, slot, start, snapshot_rows, snapshot_slot = table[index].tolist()
            own = slice(first_row, first_row + count)
            self.seen[slot] = np.concatenate([self.seen.get(slot, fused[:0]), fused[own]])
            self.stored[slot] = start + (keeps_first_row if index < len(decodes) else count)
            self.check(slot, found[own], tolerance)
            if not keeps_first_row:
                self.reject(slot)
            if snapshot_rows:
                self.seen[snapshot_slot] = self.seen[slot][: start + snapshot_rows]
        return found[:row]

    def reject(self, slot, accepted=0):
        """Takes back the last step's drafts, but for the first so many."""
        self.seen[slot] = self.seen[slot][: self.stored[slot] + accepted]

    def copy(self, source, target):
        """The copy goes on from the stored state."""
        self.states[target] = self.states[source]
        self.seen[target] = self.seen[source][: self.stored[source]]

    def head_states(self, slot):
        return to_host(self.states)[slot, LAYER, : self.shape.value_heads * self.shape.head_dim**2]

    def written(self):
        """The (slot, layer) of each state that is no longer all poison. The spare room must be."""
        is_poison = np.isnan(to_host(self.states))
        assert is_poison[..., -SPARE_VALUES:].all()
        return np.argwhere(~is_poison.all(axis=-1)).tolist()

    def check(self, slot, found, tolerance):
        expected = recurrence(self.shape, self.weights, *(self.seen[slot][:, part] for part in self.columns))
        heads = (np.split(rows, self.shape.value_heads, axis=1) for rows in (found, expected[-len(found) :]))
        assert np.max(list(map(relative_error, *heads))) < tolerance


def run_ragged_steps(bench):
    bench.step(decodes=[(4, 1), PADDING], prefills=[(0, 2), (3, 70), (1, 32), (2, 33)])
    bench.step(decodes=[(3, 1), PADDING, (0, 1), (5, 1)], prefills=[(4, 31), (2, 2), (1, 35)])
    bench.step(decodes=[(slot, 1) for slot in range(SLOTS)])


def test_decoding_keeps_float32_accuracy():
    bench = Bench()
    for _ in range(SMALL.taps + 2):
        bench.step(decodes=[(2, 1), (0, 1)], tolerance=FLOAT32_ERROR)


def test_ragged_batches_continue_their_sequences():
    run_ragged_steps(Bench())


def test_position_zero_forgets_what_the_slot_held():
    bench = Bench()
    bench.step(prefills=[(0, 5), (1, 5)])
    bench.seen.clear()
    bench.step(decodes=[(0, 1)], prefills=[(1, 2)])
    bench.step(decodes=[(0, 1), (1, 1)])


def test_padding_and_other_slots_and_layers_are_left_alone():
    bench = Bench()
    bench.step(decodes=[(1, 1), PADDING, PADDING], prefills=[(3, 4), PADDING, PADDING], padded_rows=CHUNK_ROWS + 3)
    assert bench.written() == [[1, LAYER], [3, LAYER]]


def test_a_step_may_have_only_padding_of_one_kind():
    bench = Bench()
    bench.step(decodes=[PADDING], prefills=[(0, 3), PADDING])
    bench.step(decodes=[(0, 1)], prefills=[PADDING])
    bench.step(decodes=[(0, 1)])


def run_snapshots(bench, chunks):
    """The first begins in mid-sequence, and ends where the convolution's ring has turned. The second is of all rows."""
    bench.step(prefills=[(2, 3)])
    rows = chunks * CHUNK_ROWS
    bench.step(decodes=[PADDING], prefills=[(2, rows + 5, rows, 5), (1, CHUNK_ROWS, CHUNK_ROWS, 4), PADDING])
    assert bench.written() == [[slot, LAYER] for slot in (1, 2, 4, 5)]
    bench.step(decodes=[(5, 1), (2, 1)], prefills=[(4, 2)])


def test_a_prefill_keeps_a_snapshot_on_its_way():
    run_snapshots(Bench(), chunks=2)


def test_a_copied_state_goes_its_own_way():
    bench = Bench()
    bench.step(prefills=[(1, 6)])
    bench.copy(1, 4)
    bench.step(decodes=[(4, 1)], prefills=[(1, 3)])


def run_drafts(bench, steps):
    """Ragged steps that accept at random. The slots' sequences begin with them."""
    slots = 4, 0, 3
    for _ in range(steps):
        counts = bench.random.integers(1, bench.shape.max_drafts + 2, len(slots))
        bench.step([*zip(slots, counts, strict=True), PADDING], tolerance=FLOAT32_ERROR)
        for slot, count in zip(slots, counts, strict=True):
            bench.reject(slot, accepted=bench.random.integers(count))
    bench.step([(slot, 1) for slot in slots], tolerance=FLOAT32_ERROR)
    assert bench.written() == [[slot, LAYER] for slot in sorted(slots)]


def test_any_number_of_drafts_may_be_accepted():
    run_drafts(Bench(DRAFTING), steps=8)


@pytest.mark.parametrize("shape", [DRAFTING, pytest.param(REAL._replace(max_drafts=7), marks=pytest.mark.gpu)], ids=str)
def test_drafts_change_no_bit(shape):
    drafting, plain, results = Bench(shape, slots=1), Bench(shape._replace(max_drafts=0), slots=1), []
    for rows, accepted in (8, 7), (8, 1), (1, 0), (3, 0), (4, 2), (1, 0):
        results.extend(drafting.step([(0, rows)])[: 1 + accepted])
        drafting.reject(0, accepted)
    expected = [plain.step([(0, 1)], rows=row) for row in drafting.seen[0]]
    assert_same_bits(np.stack(results), np.concatenate(expected))
    assert_same_bits(drafting.head_states(0), plain.head_states(0))


def test_a_step_overwrites_no_input_that_its_other_blocks_read():
    """The emulator runs the blocks together, so it would not show a race between the heads that share a key."""
    bench = Bench(DRAFTING)
    bench.step([(0, 8)])
    history = bench.seen[0][1 - DRAFTING.taps :, bench.columns[0]]
    bench.step([(0, 8)])
    assert np.isin(history, to_host(bench.states[0, LAYER])).all()


def test_drafts_come_before_and_after_prefills():
    bench = Bench(DRAFTING)
    bench.step(decodes=[(0, 5)], prefills=[(1, 2), (2, CHUNK_ROWS + 3, CHUNK_ROWS, 3)])
    bench.step(decodes=[(1, 8), (2, 4), (3, 3), (0, 2)])
    bench.reject(1, accepted=6)
    bench.reject(2)
    bench.step(decodes=[(1, 1), (3, 1)], prefills=[(2, 1), (4, 2)])
    bench.step(decodes=[(2, 2), (1, 1), (0, 3)])


def test_a_copy_goes_on_from_before_its_drafts():
    bench = Bench(DRAFTING)
    bench.step([(0, 6)])
    bench.step([(0, 8)])
    for target in 1, 2, 3:
        bench.copy(0, target)
    bench.step(decodes=[(0, 1), (1, 1)], prefills=[(2, 2)])
    bench.step(decodes=[(3, 4), (2, 3), (1, 2)])


def test_a_pass_that_keeps_no_row_may_run_again():
    bench = Bench(DRAFTING)
    bench.step([(0, 8), (1, 3)])
    bench.reject(1)
    for rows in 8, 8, 1:
        bench.step([(0, rows), PADDING, (1, 1)], tolerance=FLOAT32_ERROR, keeps_first_row=False)
    bench.step([(0, 8), (1, 2)], tolerance=FLOAT32_ERROR)
    bench.step([(0, 1), (1, 1)], tolerance=FLOAT32_ERROR)


def test_a_new_sequence_forgets_the_slots_drafts():
    bench = Bench(DRAFTING)
    bench.step([(0, 8), (1, 8), (2, 8)])
    bench.seen.clear()
    bench.step(decodes=[(0, 1)], prefills=[(1, 4)])
    bench.step(decodes=[(0, 2), (1, 2), (2, 2)])


@pytest.mark.parametrize(("kind", "rows"), [("decodes", 1), ("decodes", 3), ("prefills", 2)])
def test_skipped_steps_give_finite_results(kind, rows):
    """Poisoned slots begin in each way that one can. They skip within their journals' room, and past it."""
    bench = Bench(DRAFTING)
    bench.step(decodes=[(0, 1)], prefills=[(1, 2), (2, 2)])
    bench.step(decodes=[(4, 2)], prefills=[(2, CHUNK_ROWS, CHUNK_ROWS, 3)])
    for slot, skipped in enumerate([4, 7, 1000, 5, 3]):
        bench.seen[slot] = np.pad(bench.seen[slot], ((0, skipped), (0, 0)))
    for _ in range(2):
        bench.step(**{kind: [(slot, rows) for slot in range(5)]}, tolerance=np.inf)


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
    bench.step(prefills=[(0, 64)])
    bench.step(decodes=[(0, 1)])


def test_the_rounding_of_similar_keys_does_not_pile_up():
    bench = Bench(key_offset=100, beta_offset=12, decays=(1e-9, 1e-6))
    bench.step(prefills=[(0, 512)])
    bench.step(decodes=[(0, 1)], tolerance=FLOAT16_ERROR / 2)


def test_a_large_state_meets_small_values():
    bench = Bench(decays=(1e-4, 1e-3))
    values = slice(2 * SMALL.key_heads * SMALL.head_dim, bench.columns[0].stop)
    bench.scales[values] = 1e5
    bench.step(prefills=[(0, 20)])
    bench.scales[values] = 1
    for _ in range(2):  # the first still has large values in its convolution
        bench.step(prefills=[(0, 4)])


@pytest.mark.skipif(ON_GPU, reason="only the emulator sees an access ahead of the wait")
def test_dependent_launches_wait_their_turn():
    with pretending(compute_capability=90):
        Bench().step(decodes=[(1, 1), PADDING], prefills=[(0, 32, 32, 2)])
        bench = Bench(DRAFTING)
        for rows in 3, 1:
            bench.step(decodes=[(0, rows), PADDING])


def test_a_slot_has_the_states_and_the_convolutions_rows():
    assert SMALL.state_values == 4 * 32 * 32 + 4 * 256


def test_seven_drafts_add_under_a_fifth_to_a_real_slot():
    shape = REAL._replace(value_heads=48)
    assert shape._replace(max_drafts=7).state_values < 1.2 * shape.state_values


@pytest.mark.parametrize(
    ("setting", "value"), [("head_dim", 96), ("taps", 1), ("taps", 9), ("value_heads", 3), ("max_drafts", 8)]
)
def test_other_shapes_are_refused_by_name(setting, value):
    with pytest.raises(NotImplementedError, match=f"{setting}.*found {value}"):
        DeltaRule(Kernels(get_backend()), SMALL._replace(**{setting: value}))


def test_a_step_that_the_slots_have_no_room_for_is_refused():
    bench = Bench()
    with pytest.raises(ValueError, match="max_decode_rows must be from 1 to 1 with max_drafts=0, found 2"):
        bench.step([(0, 2)])
    with pytest.raises(ValueError, match="keeps_first_row=False needs max_drafts"):
        bench.step([(0, 1)], keeps_first_row=False)
    for values in SMALL.state_values - 32, SMALL.state_values + 1:
        bench.states = poisoned((SLOTS, LAYERS, values), np.float32)
        with pytest.raises(ValueError, match=f"at least {SMALL.state_values} values.*found {values}"):
            bench.step([(0, 1)])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [
        REAL._replace(max_drafts=7),
        DeltaShape(2, 6, 128, 4, 1e-6, 1),
        DeltaShape(2, 6, 64, 4, 1e-6, 3, True),
        DeltaShape(3, 3, 64, 3, 1e-5, 4),
    ],
    ids=str,
)
def test_drafts_in_other_shapes(shape):
    run_drafts(Bench(shape), steps=12)
    run_ragged_steps(Bench(shape))
    run_snapshots(Bench(shape), chunks=2)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [REAL, DeltaShape(2, 6, 128, 4, 1e-6), DeltaShape(3, 3, 64, 3, 1e-5)], ids=str)
def test_ragged_batches_in_other_shapes(shape):
    run_ragged_steps(Bench(shape))
    run_snapshots(Bench(shape), chunks=7)


@pytest.mark.gpu
@pytest.mark.parametrize("inputs", HARD_INPUTS)
def test_long_prefills(inputs):
    bench = Bench(REAL._replace(key_heads=2, value_heads=4), **HARD_INPUTS[inputs])
    bench.step(prefills=[(0, 4096), (1, 1000)])
    bench.step(decodes=[(1, 1)], prefills=[(0, 100)])


@pytest.mark.gpu
def test_a_full_gpu_gives_the_same_bits_each_time():
    def run():
        bench = Bench(REAL._replace(max_drafts=7), slots=34)
        plain, drafted = [(slot, 1) for slot in range(32)], [(slot, 1 + slot % 8) for slot in range(32)]
        first = bench.step(plain, prefills=[(32, 300), (33, 45)])
        return np.concatenate([first, *(bench.step(decodes) for decodes in (drafted, drafted, plain))])

    assert_same_bits(run(), run())
