"""A llama model on the CPU, in float32, whose prompt's products can be rounded as the int8 kernels round them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import numpy.typing as npt
import torch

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
_MAX_ROWS = 1536
"""Of one product, to bound the temporaries."""


@dataclass(frozen=True)
class Arithmetic:
    """How the chosen products are computed. The defaults are the kernels'."""

    rotation: int = 128
    clip: float = 1.0
    """The share of a weight row's largest magnitude that becomes 127."""
    first_rows: int = 0
    """How many rows at the start of a prompt stay exact."""
    last_rows: int = 0
    """How many rows at the end of a prompt stay exact."""
    outliers: int = 0
    """How many channels of each product's input are enlarged, in an equivalent model."""


@dataclass(frozen=True)
class Batch:
    """Sequences of one length, each a prompt and the tokens that follow it."""

    tokens: Tokens
    prompt_length: int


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


@cache
def _signed_hadamard(size: int) -> Floats:
    """Sylvester's matrix, with row i times (-1) ** popcount(i & (i >> 1))."""
    i = np.arange(size)
    flips = np.bitwise_count(i[:, None] & i) + np.bitwise_count(i & (i >> 1))[:, None]
    return np.where(flips % 2, -1, 1).astype(np.float32)


def rotate_and_round(matrix: Floats, rotation: int, clip: float = 1.0) -> tuple[Floats, Floats]:
    """The int8 codes of the padded and rotated rows, held in floats, and each row's scale."""
    if padding := -matrix.shape[1] % rotation:
        matrix = np.pad(matrix, ((0, 0), (0, padding)))
    codes = (matrix.reshape(-1, rotation) @ _signed_hadamard(rotation)).reshape(matrix.shape)
    scales = np.maximum(codes.max(axis=1), -codes.min(axis=1))[:, None] * np.float32(clip / 127)
    codes /= np.where(scales > 0, scales, 1)
    return np.rint(codes, out=codes).clip(-127, 127, out=codes), scales


class Linear:
    """A product that is exact, but for the rows that `rounded` selects in each sequence."""

    def __init__(self, weight: Floats, arithmetic: Arithmetic | None) -> None:
        self._weight, self._arithmetic = weight, arithmetic
        if arithmetic:
            self._codes, scales = rotate_and_round(weight, arithmetic.rotation, arithmetic.clip)
            self._scales = scales.T / arithmetic.rotation

    def __call__(self, x: Floats, rounded: npt.NDArray[np.bool_]) -> Floats:
        """`x` is (sequences, positions, columns), and `rounded` has a flag for each position."""
        if not self._arithmetic:
            return self._exact(x)
        y = np.empty((*x.shape[:2], len(self._weight)), np.float32)
        y[:, ~rounded] = self._exact(x[:, ~rounded])
        y[:, rounded] = self._int8(x[:, rounded], self._arithmetic.rotation)
        return y

    def _exact(self, x: Floats) -> Floats:
        return (x.reshape(-1, x.shape[2]) @ self._weight.T).reshape(*x.shape[:2], len(self._weight))

    def _int8(self, x: Floats, rotation: int) -> Floats:
        codes, scales = rotate_and_round(x.reshape(-1, x.shape[2]), rotation)
        y = codes @ self._codes.T
        y *= scales
        y *= self._scales
        return y.reshape(*x.shape[:2], len(self._weight))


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
    def __init__(self, model: Checkpoint, index: int, int8: frozenset[tuple[int, str]], arithmetic: Arithmetic) -> None:
        self._model, self._weights = model, model.layer(index)
        if arithmetic.outliers:
            add_outliers(self._weights, arithmetic.outliers, model.heads, model.kv_heads, np.random.default_rng(index))
        self._linear = {
            name: Linear(self._weights[name], arithmetic if (index, name) in int8 else None) for name in ROLES
        }

    def attention(self, hidden: Floats, rounded: npt.NDArray[np.bool_]) -> Floats:
        model = self._model
        x = _rms_norm(hidden, self._weights["attn_norm"], model.epsilon)
        q, k, v = (
            self._linear[name](x, rounded).reshape(*x.shape[:2], heads, -1)
            for name, heads in (("attn_q", model.heads), ("attn_k", model.kv_heads), ("attn_v", model.kv_heads))
        )
        by_head = [torch.from_numpy(a).transpose(1, 2) for a in (*(_rope(a, model.rope_base) for a in (q, k)), v)]
        attended = torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
        return self._linear["attn_output"](attended.transpose(1, 2).flatten(2).numpy(), rounded)

    def ffn(self, hidden: Floats, rounded: npt.NDArray[np.bool_]) -> Floats:
        x = _rms_norm(hidden, self._weights["ffn_norm"], self._model.epsilon)
        inner = self._linear["ffn_gate"](x, rounded)
        torch.nn.functional.silu(torch.from_numpy(inner), inplace=True)
        inner *= self._linear["ffn_up"](x, rounded)
        return self._linear["ffn_down"](inner, rounded)


def _slices(count: int, step: int) -> Iterator[slice]:
    return (slice(start, start + step) for start in range(0, count, step))


def forward(model: Checkpoint, batch: Batch, int8: frozenset[tuple[int, str]], arithmetic: Arithmetic) -> Floats:
    """The output head's inputs that predict each token after the prompt. `int8` holds (layer, tensor name) pairs."""
    hidden = model.read("token_embd")[batch.tokens[:, :-1]]
    positions = np.arange(hidden.shape[1])
    rounded = (positions >= arithmetic.first_rows) & (positions < batch.prompt_length - arithmetic.last_rows)
    for index in range(model.layers):
        layer = Layer(model, index, int8, arithmetic)
        for part in _slices(len(hidden), max(1, _MAX_ROWS // len(positions))):
            hidden[part] += layer.attention(hidden[part], rounded)
            hidden[part] += layer.ffn(hidden[part], rounded)
    return _rms_norm(hidden[:, batch.prompt_length - 1 :], model.read("output_norm"), model.epsilon)


def compare(reference: Floats, reference_head: Floats, hidden: Floats, head: Floats) -> Floats:
    """KL(reference || other) and whether the top tokens agree, as (2, sequences, tokens)."""
    scores = np.empty((2, *hidden.shape[:2]), np.float32)
    for i, pair in enumerate(zip(reference, hidden, strict=True)):
        logits = pair[0] @ reference_head.T, pair[1] @ head.T
        scores[1, i] = logits[0].argmax(axis=1) == logits[1].argmax(axis=1)
        for part in _slices(hidden.shape[1], 4):  # few enough rows to stay in the CPU's cache
            p, q = (torch.from_numpy(side[part]).double().log_softmax(1) for side in logits)
            scores[0, i, part] = (p.exp() * (p - q)).sum(1).numpy()
    return scores
