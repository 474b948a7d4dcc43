"""The kernel variants under test. Each costs a compilation, so the emulator takes a short list."""

import pytest

from tests.support import ON_GPU


def variant(head_dim, k_bits, v_bits, **options):
    return {"head_dim": head_dim, "k_bits": k_bits, "v_bits": v_bits, **options}


def cases(variants, *others):
    def name(options):
        return "-".join([*(f"{key}={value}" for key, value in options.items()), *others])

    return [pytest.param(options, *others, id=name(options)) for options in variants]


USUAL = variant(64, 4, 4)
UNPAGED = variant(64, 4, 4, paged=False)
MIXED = variant(80, 8, 3)
FLOAT16 = variant(16, 16, 16)
UNROTATED = [variant(32, 5, 4, rotate=False), variant(32, 2, 8, rotate=False), variant(32, 7, 6, rotate=False)]

WIDE_VALUES = variant(32, 8, 8, v_dim=160)
CENTERED = variant(72, 8, 8, v_dim=40, rotate=False, center=True)
LATENT = variant(72, 4, 8, v_dim=64, latent=True)
DEEPSEEK = variant(576, 8, 8, v_dim=512, latent=True)
SLICED = variant(32, 5, 8, v_dim=320)

_GPU_ONLY = [
    SLICED,
    variant(8, 4, 4),
    variant(256, 4, 2),
    variant(120, 4, 3),
    variant(192, 8, 4, v_dim=128),
    variant(64, 5, 8, v_dim=512),
    variant(64, 3, 4, rotate=False, center=True),
    variant(128, 4, 4, center=False),
    variant(288, 3, 8, v_dim=256, latent=True),
    variant(512, 8, 8),
    variant(512, 4, 4),
    variant(576, 4, 4, v_dim=512, latent=True),
    variant(576, 16, 16, v_dim=512),
    variant(128, 4, 4),
    variant(128, 6, 16),
    variant(256, 16, 16),
    variant(48, 3, 5),
    variant(112, 16, 2),
    variant(160, 5, 7, paged=False),
    variant(192, 4, 8),
    variant(224, 8, 4, rotate=False),
]
VARIANTS = [USUAL, variant(128, 8, 8), MIXED, FLOAT16, *UNROTATED, WIDE_VALUES, CENTERED, LATENT, DEEPSEEK]
VARIANTS += _GPU_ONLY if ON_GPU else []

GEFORCE = {"compute_capability": 89, "shared_bytes_per_block": 99 << 10, "shared_bytes_per_multiprocessor": 100 << 10}
HOPPER = {"compute_capability": 90, "shared_bytes_per_block": 227 << 10, "shared_bytes_per_multiprocessor": 228 << 10}
each_gpu = pytest.mark.parametrize("gpu", ["geforce", "hopper"], indirect=True)
