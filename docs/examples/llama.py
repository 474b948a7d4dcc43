"""A Llama-architecture model on qdequant: packed weights, a low-bit K/V cache, and decoding in a CUDA graph."""

from collections.abc import Callable, Generator, Mapping
from typing import Any

import numpy as np

import qdequant
from qdequant import GGUFFile, KVCache, SequenceHandle, dequantize, linear

xp = qdequant.array_module()
ON_GPU = xp is not np
Array = Any

LAYER_PARTS = ("attn_norm", "attn_q", "attn_k", "attn_v", "attn_output", "ffn_norm", "ffn_gate", "ffn_up", "ffn_down")
PROMPT_STEP = 512


def fused(function: Callable[..., Array]) -> Any:
    """One kernel for a whole elementwise formula. A small model's speed is set by its number of kernels."""
    return xp.fuse(function) if ON_GPU else function


@fused
def swiglu(gate: Array, up: Array) -> Array:
    return gate / (1 + xp.exp(-gate)) * up


@fused
def normalize(x: Array, sum_of_squares: Array, width: np.float32, epsilon: np.float32, weight: Array) -> Array:
    return x / xp.sqrt(sum_of_squares / width + epsilon) * weight


def rotate(x: Array, turns: Array) -> Array:
    """RoPE. A GGUF rotates neighbouring values together, so each pair is a complex number."""
    return (x.view(xp.complex64) * turns).view(xp.float32)


class Llama:
    """Activations are float32. Raises `NotImplementedError` for a file that it would compute wrongly."""

    def __init__(self, file: GGUFFile) -> None:
        check_architecture(file)
        config = file.metadata
        self.num_layers: int = config["llama.block_count"]
        self.num_heads: int = config["llama.attention.head_count"]
        self.num_kv_heads: int = config.get("llama.attention.head_count_kv", self.num_heads)
        width = config["llama.embedding_length"]
        self.head_dim: int = config.get("llama.attention.key_length", width // self.num_heads)
        self.context_length: int = config["llama.context_length"]
        self.epsilon = np.float32(config["llama.attention.layer_norm_rms_epsilon"])
        check_rope(config, self.head_dim)
        check_tensors(set(file), self.num_layers)

        # Matrices stay packed. Vectors are small, and CuPy needs their values.
        weights = {
            name.removesuffix(".weight"): dequantize(tensor) if len(tensor.shape) == 1 else tensor
            for name, tensor in qdequant.load(file).items()
        }
        self.embedding = weights["token_embd"]
        self.layers = [{part: weights[f"blk.{i}.{part}"] for part in LAYER_PARTS} for i in range(self.num_layers)]
        self.output_norm = weights["output_norm"]
        self.output = weights.get("output", self.embedding)
        base = config.get("llama.rope.freq_base", 10000.0)
        frequencies = base ** (-np.arange(0, self.head_dim, 2) / self.head_dim)
        self.frequencies = xp.asarray(frequencies) / weights.get("rope_freqs", 1)

    def new_cache(self, **options: Any) -> KVCache:
        return KVCache(self.num_layers, self.num_kv_heads, self.head_dim, **options)

    def forward(self, cache: KVCache, inputs: Array) -> Array:
        """The logits, (rows, vocabulary), of the step that `plan` gave `inputs` for."""
        return linear(self.rms_norm(self.run_layers(cache, inputs), self.output_norm), self.output)

    def run_layers(self, cache: KVCache, inputs: Array) -> Array:
        tokens, positions = xp.asarray(inputs)
        turns = xp.exp(1j * positions[:, None, None] * self.frequencies).astype(xp.complex64)
        by_head = (len(tokens), -1, self.head_dim)

        x = dequantize(self.embedding, rows=tokens)
        for index, layer in enumerate(self.layers):
            h = self.rms_norm(x, layer["attn_norm"])
            q, k, v = (linear(h, layer[part]).reshape(by_head) for part in ("attn_q", "attn_k", "attn_v"))
            cache.append(index, rotate(k, turns), v)
            attended = cache.attend(index, rotate(q, turns))
            x += linear(attended.reshape(len(x), -1), layer["attn_output"])

            h = self.rms_norm(x, layer["ffn_norm"])
            x += linear(swiglu(linear(h, layer["ffn_gate"]), linear(h, layer["ffn_up"])), layer["ffn_down"])
        return x

    def rms_norm(self, x: Array, weight: Array) -> Array:
        return normalize(x, (x * x).sum(axis=-1, keepdims=True), np.float32(len(weight)), self.epsilon, weight)


def check_architecture(file: GGUFFile) -> None:
    if (architecture := file.metadata.get("general.architecture")) != "llama":
        raise NotImplementedError(f"the architecture must be 'llama', found {architecture!r}")


def check_rope(config: Mapping[str, Any], head_dim: int) -> None:
    plain = {"rope.dimension_count": head_dim, "rope.scaling.type": "none"}
    plain |= dict.fromkeys(("rope.scaling.factor", "rope.scaling.attn_factor", "rope.scale_linear"), 1)
    for key, expected in plain.items():
        if (found := config.get(f"llama.{key}", expected)) != expected:
            raise NotImplementedError(f"only plain RoPE is implemented: {key} must be {expected!r}, found {found!r}")


def check_tensors(names: set[str], num_layers: int) -> None:
    """Files with biases or experts also call their architecture 'llama'."""
    required = {f"blk.{i}.{part}.weight" for i in range(num_layers) for part in LAYER_PARTS}
    required |= {"token_embd.weight", "output_norm.weight"}
    if unknown := names - required - {"output.weight", "rope_freqs.weight"}:
        raise NotImplementedError(f"only the plain Llama layer is implemented, and it has no {min(unknown)}")
    if missing := required - names:
        raise ValueError(f"the model lacks {min(missing)}")


def plan(cache: KVCache, batch: Mapping[SequenceHandle, list[int]]) -> Array:
    """Starts a step in which each sequence gains its tokens. Gives their ids and positions, (2, rows), on the host."""
    cache.plan({seq: len(new) for seq, new in batch.items()})
    return np.array([[token for new in batch.values() for token in new], cache.positions()], np.int32)


class Graph:
    """`model.forward` as a CUDA graph, for steps that all have the same row counts. The emulator has no graphs."""

    def __init__(self, model: Llama, cache: KVCache) -> None:
        self.model, self.cache = model, cache
        self.graph: Any = None

    def forward(self, inputs: Array) -> Array:
        """The next call overwrites the logits that this one gives."""
        if not ON_GPU:
            return self.model.forward(self.cache, inputs)
        if self.graph is None:
            self.capture(inputs)
        self.inputs.set(inputs)
        self.graph.launch()
        return self.logits

    def capture(self, inputs: Array) -> None:
        self.inputs = xp.asarray(inputs)
        self.model.forward(self.cache, self.inputs)  # loads the kernels; running a step twice does no harm
        # Every replay writes to the temporaries again, so they must not go back to the pool that other work uses.
        self.pool = xp.cuda.MemoryPool()
        with xp.cuda.Stream(non_blocking=True) as stream, xp.cuda.using_allocator(self.pool.malloc):
            stream.begin_capture()
            self.logits = self.model.forward(self.cache, self.inputs)
            self.graph = stream.end_capture()


def generate(graph: Graph, prompt: list[int]) -> Generator[int, None, None]:
    """The likeliest token after `prompt`, then the likeliest after that, for as long as they are taken."""
    model, cache = graph.model, graph.cache
    has_ring = cache.recent and min(np.min(cache.k_bits), np.min(cache.v_bits)) < 8
    step = max(cache.recent // 2, 1) if has_ring else PROMPT_STEP  # so that every row has its neighbours at 8 bits
    *context, token = prompt
    seq = cache.new_sequence()
    try:
        for start in range(0, len(context), step):
            model.run_layers(cache, plan(cache, {seq: context[start : start + step]}))
        while True:
            token = int(graph.forward(plan(cache, {seq: [token]})).argmax())
            yield token
    finally:
        cache.free(seq)
