"""The small layers at the sizes of real models, which the samples do not reach, against NumPy."""

import gguf
import numpy as np
import pytest

from qdequant.files.gguf_file import model_of
from qdequant.models.building import read_config
from qdequant.models.checkpoint.gating import Gating
from qdequant.models.checkpoint.weights import Weights
from qdequant.models.layers.context import LayerLoader, StateShapes
from qdequant.models.layers.experts.cache import ExpertCache
from qdequant.models.layers.kernels import Kernels
from qdequant.models.layers.linear import Linear
from qdequant.models.layers.moe import TopExperts
from qdequant.models.layers.norm import Residual, RMSNorm
from qdequant.models.layers.pointwise import Gate, PadRows
from tests.models import samples
from tests.models.poison import poisoned_scratch
from tests.ops.products import in_float64, weight_of
from tests.support import relative_error, to_device, to_host

EPSILON = 0.06


@pytest.fixture(autouse=True)
def poison():
    with poisoned_scratch():
        yield


@pytest.fixture
def layer_of(backend, tmp_path):
    """Gives the layer that `build` makes from a sample's loader, with its weights uploaded."""

    def layer_of(name, settings, build, tensors=None):
        metadata = {f"{name}.{key}": value for key, value in settings.items()}
        path = samples.write(name, tmp_path / "model.gguf", metadata=metadata, tensors=tensors)
        config, stored = read_config(model_of(path))
        weights, kernels = Weights(stored), Kernels(backend)
        layer = build(LayerLoader(config, weights, kernels, StateShapes(), ExpertCache(kernels)))
        weights.upload(backend, progress=False)
        return layer

    return layer_of


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def rms_norm(x, weight):
    return x / np.sqrt((x.astype(np.float64) ** 2).mean(axis=-1, keepdims=True) + EPSILON) * weight


@pytest.mark.parametrize(("size", "gain", "dtype"), [(640, 1, "float16"), (2880, 3e4, "float32"), (4096, 1, "float16")])
def test_a_branch_joins_the_residual_before_the_norm(layer_of, size, gain, dtype):
    (residual, branch), (branch_weight, weight) = normal(2, 3, size), normal(2, size)
    tensors, on_device = {"norm.weight": gain * weight}, to_device(residual)
    norm = layer_of("gemma3", {"embedding_length": size}, lambda loader: RMSNorm(loader, "norm"), tensors)
    found = to_host(norm(Residual(on_device, to_device(branch), to_device(branch_weight))))
    residual = residual + rms_norm(branch, branch_weight)
    assert relative_error(to_host(on_device), residual) < 1e-6
    assert found.dtype == dtype
    assert relative_error(found, rms_norm(residual, gain * weight)) < (4e-4 if dtype == "float16" else 1e-6)


@pytest.mark.parametrize(("size", "types"), [(544, ("Q8_0", "Q8_0")), (4096, ("Q4_K", "Q6_K"))])
def test_a_tiled_product_takes_the_norm_on_its_way(layer_of, size, types):
    residual, weight = normal(33, size) * np.logspace(-2, 2, 33, dtype=np.float32)[:, None], normal(size)
    (up, up_values), (gate, gate_values) = (weight_of(name, (16, size), largest=2**-6) for name in types)
    packed = {"up.weight": up, "gate.weight": gate}
    tensors = {
        name: (to_host(each.data).reshape(16, -1), gguf.GGMLQuantizationType(each.qtype))
        for name, each in packed.items()
    }

    def build(loader):
        return RMSNorm(loader, "norm"), Linear.load(loader, "up", (16, size), "float16", "gate", activation="silu")

    norm, linear = layer_of("gemma3", {"embedding_length": size}, build, tensors | {"norm.weight": weight})
    found = to_host(linear(x := norm.deferred(Residual(to_device(residual)))))
    assert "rows" not in vars(x)
    assert relative_error(found, in_float64(rms_norm(residual, weight), up_values, gate=gate_values)) < 2e-3


@pytest.mark.parametrize(("experts", "picks"), [(60, 4), (512, 10)])
def test_the_router_picks_the_best_experts_and_of_equals_the_first(layer_of, experts, picks):
    logits = normal(5, experts + 1).round(1)
    top_experts = layer_of("qwen3moe", {"expert_count": experts, "expert_used_count": picks}, TopExperts)
    ids, weights = map(to_host, top_experts(to_device(logits)[:, :experts])[:2])
    np.testing.assert_array_equal(ids, np.argsort(-logits[:, :experts], kind="stable")[:, :picks])
    odds = np.exp(np.take_along_axis(logits, ids, axis=1))
    assert relative_error(weights, odds / odds.sum(axis=1, keepdims=True)) < 1e-5


@pytest.mark.parametrize(
    ("experts", "picks", "gating"),
    [
        (256, 8, Gating(True, 8, 4, True, 2.5)),
        (160, 6, Gating(False, 8, 3, False, 16)),
        (384, 8, Gating(True, normalizes=False)),
        (8, 3, Gating(False, 8, 4)),
    ],
    ids=["DeepSeek R1", "DeepSeek V2", "one group", "groups of one"],
)
def test_the_router_picks_from_the_best_groups(layer_of, experts, picks, gating):
    logits, bias = normal(9, experts), 0.2 * normal(experts) * gating.is_sigmoid
    settings, tensors = {"expert_count": experts, "expert_used_count": picks}, {"exp_probs_b.bias": bias}
    top_experts = layer_of("qwen3moe", settings, lambda loader: TopExperts(loader, gating), tensors)
    ids, weights = map(to_host, top_experts(to_device(logits))[:2])
    scores = 1 / (1 + np.exp(-logits)) if gating.is_sigmoid else np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    merits = (scores + bias).reshape(9, gating.groups, -1)
    of_groups = np.sort(merits)[..., -2 if gating.is_sigmoid else -1 :].sum(axis=-1)
    merits[of_groups < np.sort(of_groups)[:, [-gating.groups_per_token]]] = -np.inf
    np.testing.assert_array_equal(ids, np.argsort(-merits.reshape(9, -1))[:, :picks])
    picked = np.take_along_axis(scores, ids, axis=1)
    assert (
        relative_error(weights, gating.scale * picked / (picked.sum(1, keepdims=True) if gating.normalizes else 1))
        < 1e-5
    )


def test_sigmoids_that_are_all_zero_give_weights_of_zero(layer_of):
    settings = {"expert_count": 8, "expert_used_count": 2}
    top_experts = layer_of("qwen3moe", settings, lambda loader: TopExperts(loader, Gating(True)))
    assert not to_host(top_experts(to_device(normal(3, 8) - 200))[1]).any()


def test_a_gate_takes_long_rows_of_strided_heads(layer_of):
    values, gates = normal(3, 5, 256).astype(np.float16), normal(3, 5, 512)
    found = layer_of("qwen35", {}, lambda loader: Gate(loader, "sigmoid"))(
        to_device(values), to_device(gates)[..., 256:]
    )
    assert relative_error(to_host(found), values / (1 + np.exp(-gates[..., 256:]))) < 4e-4


@pytest.mark.parametrize("width", [13, 1100])
def test_rows_are_padded_with_zeros(layer_of, width):
    values = normal(2, 3, width)
    found = to_host(layer_of("llama", {}, lambda loader: PadRows(loader, 8))(to_device(values)))
    np.testing.assert_array_equal(found, np.pad(values.reshape(6, width), ((0, 0), (0, -width % 8))))
