"""Tensor names and shapes of each family of diffusion models, as ComfyUI-GGUF's converter leaves them."""

from pathlib import Path

CHOICES = Path(__file__).parents[1] / "data" / "diffusion-choices.npz"
MIX_NAMES = "F16 BF16 Q8_0 Q5_1 Q5_0 Q4_1 Q4_0 Q6_K Q5_K_M Q5_K_S Q4_K_M Q4_K_S Q3_K_L Q3_K_M Q3_K_S Q2_K".split()  # noqa: SIM905

_FLUX_ENDS = "img_in txt_in time_in.in_layer vector_in.out_layer guidance_in.in_layer final_layer.adaLN_modulation.1"
_UNET = (
    "input_blocks.0.0 out.2 time_embed.0 label_emb.0.0 conv_in conv_out time_embedding.linear_1 add_embedding.linear_2 "
    "class_embedding.linear_1 input_blocks.3.0.op input_blocks.10.0.in_layers.2 middle_block.0.emb_layers.1",
    "input_blocks.#.1.transformer_blocks.0: attn1.to_q attn1.to_v attn1.to_out.0 ff.net.0.proj ff.net.2",
    "output_blocks.#.1: proj_in proj_out",
)
_LAYERS = {
    "flux": (
        _FLUX_ENDS,
        "double_blocks.#: img_attn.qkv txt_attn.qkv img_attn.proj img_mlp.2 img_mod.lin",
        "single_blocks.#: linear1 linear2 modulation.lin",
    ),
    "hyvid": (
        f"{_FLUX_ENDS} txt_in.individual_token_refiner.blocks.1.self_attn_qkv",
        "double_blocks.#: img_attn_qkv img_attn_proj img_mlp.fc2",
    ),
    "sd3": (
        "x_embedder.proj t_embedder.mlp.0 y_embedder.mlp.2 context_embedder final_layer.linear",
        "joint_blocks.#: x_block.attn.qkv x_block.attn2.qkv context_block.attn.proj x_block.mlp.fc2",
    ),
    "aura": (
        "t_embedder.mlp.0 init_x_linear modF.1 cond_seq_linear final_linear",
        "double_layers.#: attn.w1q attn.w1v attn.w2v mlpX.c_proj modX.1",
    ),
    "hidream": (
        "p_embedder.pooled_embedder.linear_1 t_embedder.timestep_embedder.linear_1 x_embedder.proj final_layer.linear "
        "caption_projection.0.linear",
        "double_stream_blocks.#.block: attn1.to_v attn1.to_v_t ff_i.gate ff_i.experts.1.w2 ff_i.shared_experts.w2 "
        "ff_i.shared_experts.w3 ff_t.w2",
    ),
    "cosmos": (
        "t_embedder.1.linear_1 x_embedder.proj.1 extra_pos_embedder.proj final_layer.linear t_embedding_norm",
        "blocks.#: self_attn.v_proj cross_attn.k_proj mlp.layer1 mlp.layer2 adaln_modulation_mlp.2 "
        "adaln_modulation_cross_attn.1",
    ),
    "ltxv": (
        "adaln_single.emb.timestep_embedder.linear_2 adaln_single.linear caption_projection.linear_2 patchify_proj "
        "proj_out audio_proj_out",
        "transformer_blocks.#: attn1.to_q attn2.to_v ff.net.0.proj ff.net.2",
    ),
    "wan": (
        "patch_embedding text_embedding.2 time_embedding.0 time_projection.1 img_emb.proj.1 head.head",
        "blocks.#: self_attn.q self_attn.v cross_attn.v cross_attn.v_img ffn.0 ffn.2",
    ),
    "sdxl": _UNET,
    "sd1": _UNET,
    "lumina2": (
        "t_embedder.mlp.0 x_embedder cap_embedder.1 final_layer.linear context_refiner.0.attention.qkv "
        "noise_refiner.1.feed_forward.w2",
        "layers.#: attention.qkv attention.out feed_forward.w1 feed_forward.w2 adaLN_modulation.1",
    ),
}
_PARAMETERS = {
    "sd3": "pos_embed",
    "aura": "register_tokens",
    "ltxv": "scale_shift_table",
    "wan": "head.modulation",
    "lumina2": "x_pad_token",
}
_ODD_SHAPES = {
    "rows_of_320.weight": (2, 320),
    "conv.weight": (2, 2, 2, 256),
    "stack.weight": (2, 2, 256),
    "leading_one.weight": (1, 2, 256),
    "one_row.weight": (1, 256),
    "a.bias": (256,),
}
FAMILIES = tuple(_LAYERS)


def shapes_of(family):
    """The layers are in an order that is neither by number nor by name, since some mixes count them off."""
    ends, *blocks = _LAYERS[family]
    names = ends.split()
    for stem, parts in (block.split(": ") for block in blocks):
        names += [
            f"{stem.replace('#', layer)}.{part}" for layer in ("3", "10", "0", "2", "1") for part in parts.split()
        ]
    parameters = {_PARAMETERS[family]: (1, 2, 256)} if family in _PARAMETERS else {}
    return {f"{name}.weight": (2, 256) for name in names} | parameters | _ODD_SHAPES
