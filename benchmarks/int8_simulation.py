"""A llama model on the CPU, in float32, whose prompt's products can be rounded as the int8 kernels round them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import numpy.typing as npt
import torch

from qdequant.sizes import ceil_div

Floats = npt.NDArray[np.float32]
Tokens = npt.NDArray[np.int64]
Weights = dict[str, Floats]

ROLES = {
    "attn_q": "qkv",
    "attn_k": "qkv",
    "attn_v": "qkv",
    "attn_output": "output",
    "ffn_gate": "gate_up",
    "ffn_up": "gate_up",
    "ffn_down": "down",
}
OUTLIER_FACTORS = 20, 60
ROTATION = 128
SAMPLED_ROWS = 64
_MAX_ROWS = 1400
"""Of one product, unless a sequence is longer. Short prompts share one, as they share a model's step."""


@dataclass(frozen=True)
class Batch:
    """Sequences of one length, each a prompt and the tokens that follow it."""

    tokens: Tokens
    prompt_length: int


@dataclass(frozen=True)
class Rounding:
    """Which products of a prompt take int8. By default none does."""

    tensors: tuple[tuple[int, str], ...] = ()
    """(layer, name) pairs."""
    first_rows: int = 0
    """How many rows at the start of a prompt stay exact."""
    last_rows: int = 0
    """How many rows at the end of a prompt stay exact."""
    outliers: int = 0
    """How many channels of each product's input are enlarged, in an equivalent model."""


class Checkpoint:
    """A GGUF file of the llama architecture, dequantized a tensor at a time."""

    def __init__(self, path: Path) -> None:
        reader = gguf.GGUFReader(path)
        self.path = path
        self.metadata: dict[str, Any] = {key: field.contents() for key, field in reader.fields.items()}
        self._tensors = {tensor.name: tensor for tensor in reader.tensors}
        if self.metadata["general.architecture"] != "llama" or "rope_freqs.weight" in self._tensors:
            raise ValueError(f"expected a llama model with plain RoPE in {path}")
        self.layers: int = self.metadata["llama.block_count"]
        self.heads: int = self.metadata["llama.attention.head_count"]
        self.kv_heads: int = self.metadata["llama.attention.head_count_kv"]
        self.epsilon: float = self.metadata["llama.attention.layer_norm_rms_epsilon"]
        self.rope_base: float = self.metadata["llama.rope.freq_base"]

    def read(self, name: str) -> Floats:
        tensor = self._tensors[f"{name}.weight"]
        return np.require(gguf.dequantize(tensor.data, tensor.tensor_type), np.float32, "W")

    def layer(self, index: int) -> Weights:
        return {name: self.read(f"blk.{index}.{name}") for name in (*ROLES, "attn_norm", "ffn_norm")}

    def head(self) -> Floats:
        return self.read("output" if "output.weight" in self._tensors else "token_embd")

    def size(self, layer: int, name: str) -> int:
        return int(self._tensors[f"blk.{layer}.{name}.weight"].n_elements)

    def code_bits(self, layer: int, name: str) -> int | None:
        """The digit in the name of the tensor's block type. None for a plain type."""
        found = re.search(r"(?:Q|FP)(\d)", self._tensors[f"blk.{layer}.{name}.weight"].tensor_type.name)
        return int(found[1]) if found else None


def _product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`x @ weight.T` in float32. On AMD's CPUs oneDNN is twice as fast as the BLAS of NumPy or PyTorch."""
    if not torch.backends.mkldnn.is_available() or not x.numel():
        return x @ weight.T
    y: torch.Tensor = torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, None, "none", [], "")
    return y


@cache
def _signed_hadamard() -> torch.Tensor:
    """Sylvester's matrix, with column i times (-1) ** popcount(i & (i >> 1))."""
    i = np.arange(ROTATION)
    flips = np.bitwise_count(i[:, None] & i) + np.bitwise_count(i & (i >> 1))
    return torch.from_numpy(np.where(flips % 2, -1, 1).astype(np.float32))


def _filled_up(matrix: torch.Tensor) -> torch.Tensor:
    padding = -matrix.shape[1] % ROTATION
    return torch.nn.functional.pad(matrix, (0, padding)) if padding else matrix


def smoothing_factors(x: torch.Tensor) -> torch.Tensor:
    """For each column, the root of how far it stands out among its 128 in a sample of the rows, or else 1."""
    span = ceil_div(len(x), 2)  # a model's step may end in padding
    sample = x[(2 * torch.arange(SAMPLED_ROWS) + 1) * span // (2 * SAMPLED_ROWS)]
    magnitudes = _filled_up(sample).abs().view(SAMPLED_ROWS, -1, ROTATION)
    shares = magnitudes / magnitudes.mean(2, keepdim=True)
    return shares.nanmean(0).nan_to_num().clamp(min=1).sqrt().flatten()[: x.shape[1]]


def rotate_and_round(matrix: torch.Tensor, factors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The int8 codes of the rows, times the columns' factors, padded and rotated. And each row's scale."""
    codes = torch.empty(len(matrix), len(factors) + -len(factors) % ROTATION, dtype=torch.int8)
    scales = torch.empty(len(matrix), 1)
    for part in _slices(len(matrix), 64):  # few enough rows to stay in the CPU's cache
        steps = _filled_up(matrix[part] * factors).view(-1, ROTATION)
        rotated = _product(steps, _signed_hadamard()).view(-1, codes.shape[1])
        scales[part] = rotated.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
        codes[part] = rotated.div_(scales[part]).round_()
    return codes, scales


class Linear:
    def __init__(self, weight: Floats) -> None:
        self._weight = torch.from_numpy(weight)

    def __call__(self, x: Floats, rounded: range) -> Floats:
        """`x` is (sequences, positions, columns). The product is exact but at the `rounded` positions."""
        rows, start, stop = torch.from_numpy(x), rounded.start, rounded.stop
        if not rounded:
            return np.asarray(_product(rows, self._weight))
        exact = _product(torch.cat([rows[:, :start], rows[:, stop:]], 1), self._weight)
        return np.asarray(torch.cat([exact[:, :start], self._int8(rows[:, start:stop]), exact[:, start:]], 1))

    def _int8(self, x: torch.Tensor) -> torch.Tensor:
        factors = smoothing_factors(rows := x.flatten(0, 1))
        codes, scales = rotate_and_round(rows, 1 / factors)
        weight_codes, weight_scales = rotate_and_round(self._weight, factors)
        y = torch._int_mm(codes, weight_codes.T).float().mul_(scales / ROTATION).mul_(weight_scales.T)
        return y.view(*x.shape[:2], -1)


def add_outliers(weights: Weights, count: int, heads: int, kv_heads: int, rng: np.random.Generator) -> None:
    """Enlarges `count` channels of each product's input and shrinks their columns, which leaves the function alone."""

    def enlarge(name: str) -> Floats:
        factors = np.ones(len(weights[name]), np.float32)
        factors[rng.choice(len(factors), count, replace=False)] = rng.uniform(*OUTLIER_FACTORS, count)
        weights[name] = (weights[name].T * factors).T
        return factors

    attention, ffn, values, inner = map(enlarge, ("attn_norm", "ffn_norm", "attn_v", "ffn_up"))
    attended = values.reshape(kv_heads, -1).repeat(heads // kv_heads, axis=0).ravel()
    factors = {"qkv": attention, "output": attended, "gate_up": ffn, "down": inner}
    for name, role in ROLES.items():
        weights[name] = weights[name] / factors[role]


def _rms_norm(x: Floats, weight: Floats, epsilon: float) -> Floats:
    return np.asarray(x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + epsilon) * weight)


def _rope(x: Floats, base: float) -> Floats:
    """Rotates adjacent pairs of (sequences, positions, heads, head size), as GGUF's llama has them."""
    angles = np.arange(x.shape[1])[:, None, None] * base ** -(np.arange(0, x.shape[3], 2) / x.shape[3])
    return np.asarray(x.view(np.complex64) * np.exp(1j * angles).astype(np.complex64)).view(np.float32)


class Layer:
    def __init__(self, model: Checkpoint, index: int, weights: Weights, outliers: int) -> None:
        self._model, self._weights = model, dict(weights)
        if outliers:
            add_outliers(self._weights, outliers, model.heads, model.kv_heads, np.random.default_rng(index))
        self._linear = {name: Linear(self._weights[name]) for name in ROLES}

    def update(self, hidden: Floats, rounded: dict[str, range]) -> None:
        """`rounded` has the positions at which each tensor takes int8."""
        model = self._model

        def project(name: str, x: Floats) -> Floats:
            return self._linear[name](x, rounded[name])

        x = _rms_norm(hidden, self._weights["attn_norm"], model.epsilon)
        q, k, v = (
            project(name, x).reshape(*x.shape[:2], heads, -1)
            for name, heads in (("attn_q", model.heads), ("attn_k", model.kv_heads), ("attn_v", model.kv_heads))
        )
        by_head = [torch.from_numpy(a).transpose(1, 2) for a in (*(_rope(a, model.rope_base) for a in (q, k)), v)]
        attended = torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
        hidden += project("attn_output", attended.transpose(1, 2).flatten(2).numpy())

        x = _rms_norm(hidden, self._weights["ffn_norm"], model.epsilon)
        inner = project("ffn_gate", x)
        torch.nn.functional.silu(torch.from_numpy(inner), inplace=True)
        inner *= project("ffn_up", x)
        if rows := max(rounded.values(), key=len):  # in such a step, a model passes this on as bfloat16
            passed_on = torch.from_numpy(inner)[:, rows.start : rows.stop]
            passed_on.copy_(passed_on.bfloat16())
        hidden += project("ffn_down", inner)


def _slices(count: int, step: int) -> Iterator[slice]:
    return (slice(start, start + step) for start in range(0, count, step))


def forward(model: Checkpoint, passes: Sequence[tuple[Batch, Rounding]]) -> list[Floats]:
    """For each pass, the output head's inputs that predict the tokens after the prompt.

    The passes go through a layer together, so that it is dequantized and rounded once.
    """
    embeddings = model.read("token_embd")
    states = [embeddings[batch.tokens[:, :-1]] for batch, _ in passes]
    for index in range(model.layers):
        weights = model.layer(index)
        layers = {count: Layer(model, index, weights, count) for count in {found.outliers for _, found in passes}}
        for hidden, (batch, rounding) in zip(states, passes, strict=True):
            rows = range(rounding.first_rows, batch.prompt_length - rounding.last_rows)
            rounded = {name: rows if (index, name) in rounding.tensors else range(0) for name in ROLES}
            for part in _slices(len(hidden), max(1, _MAX_ROWS // hidden.shape[1])):
                layers[rounding.outliers].update(hidden[part], rounded)
    return [
        _rms_norm(hidden[:, batch.prompt_length - 1 :], model.read("output_norm"), model.epsilon)
        for hidden, (batch, _) in zip(states, passes, strict=True)
    ]


def compare(reference: Floats, reference_head: Floats, hidden: Floats, head: Floats) -> Floats:
    """KL(reference || other) and whether the top tokens agree, as (2, sequences, tokens)."""
    scores = np.empty((2, *hidden.shape[:2]), np.float32)
    for i in range(len(hidden)):
        logits = [
            _product(torch.from_numpy(x[i]), torch.from_numpy(weight))
            for x, weight in ((reference, reference_head), (hidden, head))
        ]
        scores[1, i] = logits[0].numpy().argmax(axis=1) == logits[1].numpy().argmax(axis=1)
        for part in _slices(hidden.shape[1], 4):  # few enough rows to stay in the CPU's cache
            p, q = (side[part].double().log_softmax(1) for side in logits)
            scores[0, i, part] = (p.exp() * (p - q)).sum(1).numpy()
    return scores
