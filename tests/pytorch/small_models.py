"""Small random models of other libraries, each with a function that runs one on fixed inputs."""

import diffusers
import torch
import transformers

from tests.pytorch.twins import DEVICE


def noise(model, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).to(DEVICE, model.dtype)


def flux():
    return diffusers.FluxTransformer2DModel(
        in_channels=8,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8),
    )


def run_flux(model):
    image, text, places = noise(model, 1, 4, 8), noise(model, 1, 3, 32), torch.arange(21.0, device=DEVICE).view(7, 3)
    return model(image, text, noise(model, 1, 32), noise(model, 1).abs(), places[:4], places[4:]).sample


def wan():
    return diffusers.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=16,
        in_channels=4,
        out_channels=4,
        text_dim=32,
        freq_dim=32,
        ffn_dim=64,
        num_layers=1,
        rope_max_seq_len=32,
    )


def run_wan(model):
    return model(noise(model, 1, 4, 2, 4, 4), torch.tensor([7], device=DEVICE), noise(model, 1, 3, 32)).sample


def unet():
    return diffusers.UNet2DConditionModel(
        block_out_channels=(32, 32),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        mid_block_type=None,
        cross_attention_dim=32,
        norm_num_groups=8,
    )


def run_unet(model):
    return model(noise(model, 1, 4, 4, 4), 7, noise(model, 1, 3, 32)).sample


def llama(**changes):
    settings = {
        "model_type": "llama",
        "vocab_size": 48,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
        "initializer_range": 0.15,
    }
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**settings | changes))


def run_llama(model):
    return model(torch.tensor([[5, 47, 0, 9, 21]], device=DEVICE), use_cache=False).logits


MODELS = {"flux": (flux, run_flux), "wan": (wan, run_wan), "unet": (unet, run_unet), "llama": (llama, run_llama)}
