"""A product with a LoRA against float64, through each kernel that shrinks and each that expands."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import qdequant
from qdequant.device import get_backend
from qdequant.device.sources import shared_module
from qdequant.dtypes import float_type
from qdequant.files.adapter import read_adapter
from qdequant.files.model import read_model
from qdequant.formats import find_format
from qdequant.models.checkpoint.weights import Weights
from qdequant.models.layers.context import LayerLoader, StateShapes
from qdequant.models.layers.kernels import Kernels
from qdequant.models.layers.linear import Linear, Routing
from qdequant.models.layers.lora import Shrink
from qdequant.models.layers.merged_linear import MergedLinear
from qdequant.models.layers.norm import Residual, RMSNorm
from tests.models import adapters
from tests.models.poison import poisoned_scratch
from tests.ops.planning import MACHINES, layout, parts_of
from tests.ops.products import GPUS, PATHS, forced, in_float64, in_int8, planned_for
from tests.oracle import tame_weights
from tests.ptxas import assemble, local_bytes
from tests.support import ON_GPU, assert_same_bits, pretending, relative_error, to_device, to_host

OUTPUTS, COLUMNS = (1002, 14336) if ON_GPU else (38, 512)
TOLERANCE, INT8_TOLERANCE, EPSILON = 2e-3, 3e-2, 0.3


class Layer:
    """Packed matrices with an adapter, and their `values` with it merged."""

    def __init__(self, folder, shapes, ranks, types=(), scales=None, stretch=1.0):
        """A is `stretch` times as large as usual, and B as much smaller."""
        self.random, self.values, tensors = np.random.default_rng(1), {}, {}
        for seed, (name, shape) in enumerate(shapes.items()):
            qtype = dict(types).get(name, "Q4_0")
            data, values = tame_weights(find_format(qtype), shape, seed=seed)
            tensors[f"{name}.weight"], self.values[name] = qdequant.Tensor(data, qtype, shape), values
        for name, scale in (scales or {}).items():
            tensors[f"{name}.scale"], self.values[name] = np.float32([scale]), self.values[name] * scale
        self.columns = shape[-1]
        self.norm = tensors["norm.weight"] = self.random.uniform(0.5, 1.5, self.columns).astype(np.float32)
        factors = adapters.random_factors({f"{name}.weight": self.values[name] for name in ranks}, ranks.values())
        for name, (b, a) in zip(ranks, factors.values(), strict=True):
            self.values[name] = self.values[name] + b @ a
        factors = {name: (b / stretch, a * stretch) for name, (b, a) in factors.items()}
        qdequant.save(folder / "layer.gguf", tensors, {"general.architecture": "test"})
        adapter = read_adapter(read_model(adapters.write(folder / "adapter.gguf", "test", factors)))
        weights, config = Weights(read_model(folder / "layer.gguf"), adapter), SimpleNamespace(epsilon=EPSILON)
        config.hidden_size = self.columns
        self.loader = LayerLoader(config, weights, Kernels(get_backend()), StateShapes(), None, "", "int8")

    def load(self, name, x_dtype="float32", **options):
        return self.uploaded(Linear.load(self.loader, name, self.values[name].shape, x_dtype, **options))

    def uploaded(self, product):
        self.loader.weights.upload(get_backend(), progress=False)
        return product

    def rows(self, *shape, dtype=np.float32):
        """Of a size that leaves the results near 1."""
        size = next(iter(self.values.values())).std(dtype=np.float64) * np.sqrt(self.columns)
        return (self.random.standard_normal((*shape, self.columns)) / size).astype(dtype)


def assert_close(found, expected, tolerance=TOLERANCE):
    found = to_host(found).reshape(expected.shape)
    assert max(map(relative_error, found, expected)) < 2 * tolerance
    assert relative_error(found, expected) < tolerance


@pytest.fixture(autouse=True)
def _poison():
    with poisoned_scratch():
        yield


@pytest.fixture
def shrinks(monkeypatch):
    """The names of the kernels that have shrunk rows."""
    names, usual = [], Shrink._plan

    def watched(shrink, rows):
        names.append((chosen := usual(shrink, rows))[0])
        return chosen

    monkeypatch.setattr(Shrink, "_plan", watched)
    return names


EXPANSIONS = [
    *((PATHS[0], rows) for rows in (1, 3, 7, 11)),
    (PATHS[1], 11),
    *((path, 45) for path in (*PATHS[2:], "int8")),
]


def going(path):
    return in_int8() if path == "int8" else forced(path)


def in_step(path, exact_rows=0):
    return SimpleNamespace(exact_rows=exact_rows if path == "int8" else None)


CASES = [
    (gpu, path, rows, gate_type)
    for gpu, (path, rows), gate_type in itertools.product(GPUS, EXPANSIONS, [None, "Q4_0", "Q8_0"])
    if ON_GPU or gpu == "wgmma" or (gpu, path, gate_type) == ("mma", "int8", "Q4_0")
]


@pytest.mark.parametrize(("gpu", "path", "rows", "gate_type"), CASES)
def test_every_product_expands(gpu, path, rows, gate_type, tmp_path, monkeypatch):
    """After the scales, and before the gate's activation and the residual."""
    outputs = OUTPUTS - (gate_type is None)  # an odd number leaves a column without a neighbour
    shape = outputs, COLUMNS if ON_GPU or path != "few rows, shared" else 17 * 256
    ranks = {None: {"up": 70}, "Q4_0": {"up": 5, "gate": 16}, "Q8_0": {"gate": 17}}[gate_type]
    with planned_for(gpu):
        layer = Layer(
            tmp_path, {"up": shape, "gate": shape}, ranks, {"gate": gate_type or "Q4_0"}, {"up": 3, "gate": 2}
        )
        product = layer.load("up", adds_to_residual=True, **{"gate": "gate", "activation": "silu"} if gate_type else {})
    if ON_GPU:  # a cubin must be for the real GPU, so the products stay PTX
        monkeypatch.setattr(get_backend().driver, "compile_ptx", lambda text: None)
        for source in layer.loader.kernels.cuda_sources:
            shared_module(get_backend().driver, source)
    x, residual = layer.rows(rows), layer.random.normal(0, 0.2, (rows, outputs)).astype(np.float32)
    with planned_for(gpu), going(path) as taken:
        found = product(to_device(x), in_step(path), to_device(residual))
    assert any(taken)
    expected = in_float64(x, layer.values["up"], gate=layer.values["gate"] if gate_type else None, add=residual)
    assert_close(found, expected, INT8_TOLERANCE if path == "int8" else TOLERANCE)


@pytest.mark.parametrize(
    ("path", "tokens"), [(PATHS[0], 2), (PATHS[2], 30), ("int8", 30), *ON_GPU * [(PATHS[2], 3000)]]
)
@pytest.mark.parametrize("is_down", [False, True])
def test_each_pick_takes_its_experts_factors(path, tokens, is_down, tmp_path):
    """One expert is never picked, and one by most tokens."""
    shape = 5, OUTPUTS, 2048 if ON_GPU else 256
    with going(path):
        layer = Layer(tmp_path, {"up": shape, "gate": shape}, {"up": 20, "gate": 3})
        ids = layer.random.choice(5, (tokens, 2), p=[0.1, 0.6, 0, 0.1, 0.2]).astype(np.int32)
        weights, x = layer.random.random((tokens, 2), np.float32), layer.rows(tokens, 2 if is_down else 1)
        options = {"sums_experts": True} if is_down else {"gate": "gate", "activation": "silu"}
        product = layer.load("up", experts_per_token=2, **options)
        found = product(to_device(x), in_step(path, 4), routing=Routing(to_device(ids), to_device(weights)))
    options = {"expert_weights": weights} if is_down else {"gate": layer.values["gate"]}
    assert_close(found, in_float64(x, layer.values["up"], ids, **options), INT8_TOLERANCE if path == "int8" else 3e-3)


@pytest.mark.parametrize(
    ("kernel", "rows", "multiprocessors"),
    [
        ("dots_of_1", 2, 132),
        ("dots_of_2", 3, 132),
        ("dots_of_4", 5, 132),
        ("tiles_of_8", 19, 8),
        ("tiles_of_32", 41, 4),
    ],
)
@pytest.mark.parametrize("dtype", ["float16", "float32", "bfloat16", "norm to float16", "norm to float32"])
def test_every_kernel_shrinks_long_rows_of_every_type(kernel, rows, multiprocessors, dtype, tmp_path, shrinks):
    columns = 16384 + 32 if ON_GPU or kernel == "dots_of_1" else 8192 + 32 if "dots" in kernel else 2048 + 32
    with pretending(**{} if ON_GPU else GPUS["wgmma"], multiprocessors=multiprocessors):
        layer = Layer(tmp_path, {"up": (2, columns)}, {"up": 30})
        norm = RMSNorm(layer.loader, "norm")
        product = layer.load("up", "float32" if dtype == "bfloat16" else dtype[-7:], takes_intermediate=True)
        x = layer.random.standard_normal((rows, columns)) * layer.random.uniform(0.5, 2, (rows, 1))
        x = x.astype("float32" if "norm" in dtype else float_type(dtype))
        given, x = to_device(x.view(np.uint16) if dtype == "bfloat16" else x), x.astype(np.float64)
        if "norm" in dtype:
            given, x = norm.deferred(Residual(given)), x * layer.norm / np.sqrt((x**2).mean(1, keepdims=True) + EPSILON)
        found = to_host(product.shrink(given))
        assert_same_bits(to_host(product.shrink(given)), found)
        if "norm" in dtype:
            assert ("rows" in vars(given)) == ("dots" in kernel), "they save the norm its launch"
            assert_close(given.rows, x)
    _, gains, a = layer.loader.weights.adaptation.of_product("up.weight")
    assert set(shrinks) == {kernel}
    assert_close(to_device(found[:, :30] / gains), x @ a.astype(np.float64).T, 5e-4)
    assert not found[:, 30:].any()


@pytest.mark.parametrize("rows", [1, 20, *ON_GPU * [8, 64, 512, 4096]])
def test_matrices_of_several_types_shrink_their_rows_once(rows, tmp_path, shrinks):
    sizes = {"q": OUTPUTS, "k": 7, "v": 20, "z": 4}
    shapes = {name: (size, 4096 if ON_GPU else 256) for name, size in sizes.items()}
    layer = Layer(tmp_path, shapes, {"q": 9, "k": 300, "v": 1}, {"v": "Q8_0", "z": "F16"})
    x = layer.rows(rows, dtype=np.float16)
    results = layer.uploaded(MergedLinear(layer.loader, "float16", sizes))(to_device(x))
    for name, found in zip(sizes, results, strict=True):
        assert relative_error(to_host(found), in_float64(x, layer.values[name])) < TOLERANCE
    assert len(shrinks) == 1


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(("stretch", "size"), [(1e12, 1e9), (1e-12, 1e-9)])
def test_nothing_need_fit_float16(rows, stretch, size, tmp_path):
    layer = Layer(tmp_path, {"up": (OUTPUTS, 256)}, {"up": 4}, stretch=stretch)
    x = layer.rows(rows) * np.float32(size)
    assert_close(layer.load("up")(to_device(x)), in_float64(x, layer.values["up"]))


@pytest.mark.parametrize("path", [PATHS[0], PATHS[2], "int8"])
def test_a_row_of_nan_harms_no_other(path, tmp_path):
    with going(path):
        layer = Layer(tmp_path, {"up": (OUTPUTS, 256)}, {"up": 4})
        x = layer.rows(14)
        x[-3:] = np.nan
        found = layer.load("up")(to_device(x), in_step(path))
    assert_close(found[:-3], in_float64(x[:-3], layer.values["up"]), INT8_TOLERANCE)


def test_rows_that_are_not_whole_vectors(tmp_path):
    layer = Layer(tmp_path, {"up": (OUTPUTS, 21)}, {"up": 2}, {"up": "F32"})
    x = layer.rows(3)
    assert_close(layer.load("up")(to_device(x)), in_float64(x, layer.values["up"]))


@pytest.mark.emulator
@pytest.mark.parametrize("machine", ["sm_89", "sm_90"])
@pytest.mark.parametrize("tokens", [1, 64, 4096])
def test_the_usual_rank_hardly_spills_and_no_other_kernel_changes(machine, tokens, tmp_path):
    weight = layout("Q4_K", 4096, 14336)
    (plain,), (adapted,) = (parts_of(MACHINES[machine], weight, tokens, add="float32", rank=rank) for rank in (0, 16))
    assert adapted.kernels[:-1] == plain.kernels[:-1]
    assert "lora_b" not in plain.kernels[-1].module_text()
    text = adapted.kernels[-1].module_text()
    assert local_bytes(assemble(text, "sm_90a" if "wgmma" in text else machine, tmp_path)) <= 32
