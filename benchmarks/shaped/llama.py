"""Llama, and the models that add only norms or experts to its layer: Qwen3 and Gemma 3."""

from dataclasses import dataclass

from gguf import GGMLQuantizationType as T

from benchmarks.shaped.shape import Family, Parts, Shape, attention, head_norms, mlp_or_experts, router, vectors


@dataclass(frozen=True)
class Llama(Family):
    has_head_norms: bool = False
    has_post_norms: bool = False

    def layer_parts(self, shape: Shape, layer: int) -> Parts:
        return {
            "attn_norm": (shape.width,),
            **attention(shape),
            "ffn_norm": (shape.width,),
            **mlp_or_experts(shape),
            **(head_norms(shape) if self.has_head_norms else {}),
            **(vectors(shape.width, "post_attention_norm", "post_ffw_norm") if self.has_post_norms else {}),
            **router(shape),
        }


def _q4_k_m(layer: int, layers: int) -> dict[str, T]:
    edge = layers // 8
    finer = T.Q6_K if not edge <= layer < layers - edge or (layer - edge) % 3 == 2 else T.Q4_K
    plain = ("token_embd", "attn_q", "attn_k", "attn_output", "ffn_gate", "ffn_up")
    return dict.fromkeys(plain, T.Q4_K) | {"output": T.Q6_K, "attn_v": finer, "ffn_down": finer}


_LLAMA = Shape("llama", Llama(), layers=32, width=4096, heads=32, kv_heads=8, ffn=14336, vocabulary=128256, mix=_q4_k_m)
_QWEN3 = _LLAMA._replace(architecture="qwen3", family=Llama(has_head_norms=True), vocabulary=151936)

SHAPES = {
    "llama-8b": _LLAMA,
    "llama-1b": _LLAMA._replace(layers=16, width=2048, ffn=8192, head_dim=64, rope_dims=64, has_tied_output=True),
    "qwen3-8b": _QWEN3._replace(layers=36, ffn=12288),
    "qwen3-30b-a3b": _QWEN3._replace(
        architecture="qwen3moe", layers=48, width=2048, kv_heads=4, ffn=768, experts=128, used_experts=8
    ),
    "gemma3-12b": Shape(
        "gemma3",
        Llama(has_head_norms=True, has_post_norms=True),
        layers=48,
        width=3840,
        heads=16,
        kv_heads=8,
        ffn=15360,
        vocabulary=262208,
        mix=_q4_k_m,
        head_dim=256,
        rope_dims=256,
        rope_base=1e6,
        epsilon=1e-6,
        window=1024,
        has_tied_output=True,
    ),
}
