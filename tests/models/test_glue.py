"""The small kernels at the sizes of real models, which the samples do not reach, against NumPy."""

import numpy as np
import pytest

from qdequant.device.memory import scratch_from
from qdequant.models.glue import Branch, Glue, Rotation
from qdequant.models.settings import Settings
from tests.models.samples import SAMPLES
from tests.support import relative_error, to_device, to_host

EPSILON = 0.06


@pytest.fixture(autouse=True)
def poisoned_scratch():
    with scratch_from(lambda shape, dtype: to_device(np.full(shape, -12345, dtype))):
        yield


def glue_of(backend, name, settings):
    return Glue(backend, Settings(SAMPLES[name].metadata() | {f"{name}.{k}": v for k, v in settings.items()}))


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def rms_norm(x, weight):
    return x / np.sqrt((x.astype(np.float64) ** 2).mean(axis=-1, keepdims=True) + EPSILON) * weight


@pytest.mark.parametrize(("width", "narrow"), [(640, True), (2880, False), (4096, True)])
def test_a_branch_joins_the_stream_before_the_norm(backend, width, narrow):
    (stream, branch), weights = normal(2, 3, width), normal(2, width)
    glue, on_device = glue_of(backend, "gemma3", {"embedding_length": width}), to_device(stream)
    found = glue.normalize(on_device, Branch(to_device(branch), to_device(weights[0])), to_device(weights[1]), narrow)
    stream = stream + rms_norm(branch, weights[0])
    assert relative_error(to_host(on_device), stream) < 1e-6
    assert relative_error(to_host(found), rms_norm(stream, weights[1])) < (4e-4 if narrow else 1e-6)


@pytest.mark.parametrize(("name", "head_dim", "turned"), [("llama", 128, 128), ("qwen3", 256, 64), ("qwen3", 168, 168)])
def test_heads_are_normalized_and_turned_at_any_position(backend, name, head_dim, turned):
    sizes = {"attention.key_length": head_dim, "attention.value_length": head_dim, "rope.dimension_count": turned}
    heads, norms, positions = normal(3, 9, head_dim), normal(2, head_dim), np.array([0, 77, 262143], np.int32)
    steps = np.random.default_rng(0).integers(2**30, size=turned // 2, dtype=np.uint32)
    q, k, v = np.split(to_device(heads), [5, 7], axis=1)
    rotation = Rotation(to_device(steps), 1.5, to_device(positions))
    found = glue_of(backend, name, sizes).prepare_heads(q, k, v, tuple(map(to_device, norms)), rotation)

    expected = heads.astype(np.float64)
    expected[:, :7] = rms_norm(heads[:, :7], norms[[0] * 5 + [1] * 2])
    channels = np.arange(turned)
    real, imaginary = channels.reshape(-1, 2).T if name == "llama" else channels.reshape(2, -1)
    turns = 1.5 * np.exp(2j * np.pi * positions[:, None, None] * (steps / 2**32))
    pairs = (expected[:, :7, real] + 1j * expected[:, :7, imaginary]) * turns
    expected[:, :7, real], expected[:, :7, imaginary] = pairs.real, pairs.imag
    assert relative_error(to_host(found), expected) < 4e-4


@pytest.mark.parametrize(("experts", "picks"), [(60, 4), (512, 10)])
def test_the_router_picks_the_best_experts_and_of_equals_the_first(backend, experts, picks):
    logits = normal(5, experts + 1).round(1)
    glue = glue_of(backend, "qwen3moe", {"expert_count": experts, "expert_used_count": picks})
    ids, weights = map(to_host, glue.route(to_device(logits)[:, :experts]))
    np.testing.assert_array_equal(ids, np.argsort(-logits[:, :experts], kind="stable")[:, :picks])
    odds = np.exp(np.take_along_axis(logits, ids, axis=1))
    assert relative_error(weights, odds / odds.sum(axis=1, keepdims=True)) < 1e-5


def test_a_gate_takes_long_rows_of_strided_heads(backend):
    values, gates = normal(3, 5, 256).astype(np.float16), normal(3, 5, 512)
    found = glue_of(backend, "qwen35", {}).gate("sigmoid", to_device(values), to_device(gates)[..., 256:])
    assert relative_error(to_host(found), values / (1 + np.exp(-gates[..., 256:]))) < 4e-4
