"""The names of tensors that both the layers and an adapter's fitting go by."""

EMBEDDING, HEAD = "token_embd.weight", "output.weight"

FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
"""Each of a layer's matrices that a file may hold in place of several, with those in the order of their rows."""
