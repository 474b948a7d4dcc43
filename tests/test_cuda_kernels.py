"""No kernel of kernels/, as NVRTC compiles it for a GPU, calls into the driver or takes local memory unawares."""

import functools
import itertools
import re
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from qdequant.device import Properties, get_backend
from qdequant.files.model import read_model
from qdequant.formats import find_format
from qdequant.kvcache import shapes
from qdequant.kvcache.indexer import IndexerLayout
from qdequant.kvcache.plans import is_chained
from qdequant.kvcache.rewind import rewind_source
from qdequant.kvcache.rope import RopeLayout
from qdequant.kvcache.sources import attend_source, index_source, rope_source, store_source
from qdequant.kvcache.variant import Side, Variant
from qdequant.models.building import build_decoder, read_config
from qdequant.models.calibration.importance import SquareSums
from qdequant.models.checkpoint.gating import Gating
from qdequant.models.drafts import load_mtp
from qdequant.models.engine.drafters import MtpDrafter, NgramDrafter
from qdequant.models.engine.history import History
from qdequant.models.engine.sampler import Sampler
from qdequant.models.layers.delta_rule import DeltaRule, DeltaShape
from qdequant.models.layers.experts.fetcher import Fetcher
from qdequant.models.layers.experts.plan import LayerSize
from qdequant.models.layers.experts.pool import HostLayer, Pool
from qdequant.models.layers.kernels import Kernels
from qdequant.models.layers.lora import Shrink
from qdequant.models.layers.moe import TopExperts
from qdequant.models.layers.norm import JoinedNorms, RMSNorm
from qdequant.models.layers.products import ProductSpec
from qdequant.models.scoring.token_scorer import TokenScorer
from qdequant.ops.linear.call import ExpertPool
from qdequant.ops.quantize.recipes import WRITABLE_TYPES
from qdequant.ops.quantize.source import source_for
from qdequant.quantizer import error, finite, guess
from tests.models import converted, samples
from tests.ops.planning import MACHINES
from tests.ptxas import ALL_PLANS, assert_no_spills, compile_cuda, local_bytes
from tests.support import ROOT, pretending

pytestmark = pytest.mark.emulator

GPUS = {"sm_75": Properties("T4", 75, 40, 64 * 1024, 64 * 1024), **MACHINES}

GEFORCE_BLACKWELL = "sm_120", "sm_121"
KNOWN_SPILLS = [
    # The sums take nearly all of a thread's 255 registers, and fewer columns would read the cache more often.
    ("latent, prefill.*", "kvcache/mma/attend.cu", MACHINES, 24),
    ("latent, decode .*", "kvcache/mma/attend.cu", ["sm_100"], 16),
    ("512 at 8 bits, prefill.*", "kvcache/mma/attend.cu", ["sm_80", "sm_90", "sm_100", *GEFORCE_BLACKWELL], 32),
    # The same, but only since marked groups take a few registers more.
    ("256 at 8 bits, decode .*", "kvcache/mma/attend.cu", GEFORCE_BLACKWELL, 8),
    ("128 at 4 bits, prefill with k=", "kvcache/mma/attend.cu", ["sm_100", *GEFORCE_BLACKWELL], 24),
    ("80 at 8 and 3 bits, prefill.*", "kvcache/mma/attend.cu", ["sm_86", "sm_89"], 16),
    # ptxas gives up a word or two, so that one more block fits a multiprocessor.
    (".*, rope", "kvcache/rope.cu", ["sm_100", *GEFORCE_BLACKWELL], 8),
    ("512 at 8 bits, rope", "kvcache/rope.cu", ["sm_86", "sm_89", "sm_90"], 16),
    # A block of 1,024 threads has 64 registers for each.
    ("(usual|large) model", "model/sample/sample.cu", ["sm_80", "sm_86", "sm_89", "sm_90"], 32),
    # A thread holds 64 values each of the residual, the branch and the weights. Rows of 12,288 still fit.
    ("large model", "model/norm.cu", MACHINES, 32),
    # Heads of 128 pass the registers that the launch bounds allow.
    ("large model", "model/delta/prepare.cu", MACHINES, 8),
]
"""All uses of local memory, as NVRTC 13.5 compiles: the cases, the file, the GPUs, and a thread's most bytes."""


def variant_of(width, k_bits, v_bits):
    return Variant(Side.of(width, k_bits, True, None), Side.of(width, v_bits, True, None))


VARIANTS = {
    "64 at 8 bits": variant_of(64, 8, 8),
    "128 at 8 bits": variant_of(128, 8, 8),
    "256 at 8 bits": variant_of(256, 8, 8),
    "512 at 8 bits": variant_of(512, 8, 8),
    "128 at 4 bits": variant_of(128, 4, 4),
    "80 at 8 and 3 bits": variant_of(80, 8, 3),
    "128 at 16 bits": variant_of(128, 16, 16),
    "latent": Variant.of_latent(Side.of(576, 8, True, None), 512),
}
ATTEND_SHAPES = {
    "decode": functools.partial(shapes.decode_shape, column_tiles=1, fresh=False),
    "decode of 16 columns": functools.partial(shapes.decode_shape, column_tiles=2, fresh=False),
    "decode with k=": functools.partial(shapes.decode_shape, column_tiles=2, fresh=True),
    "decode of drafts": lambda gpu, variant: shapes.decode_shape(gpu, variant, 2, False, variant.ring_tile_bytes > 0),
    "prefill": functools.partial(shapes.prefill_shape, fresh=False),
    "prefill with k=": functools.partial(shapes.prefill_shape, fresh=True),
    "prefill of a short context": functools.partial(shapes.prefill_shape, fresh=True, has_short_context=True),
}


def cache_sources(variant, kernel, gpu):
    if kernel == "store":
        return {store_source(variant, is_chained(gpu))}
    if kernel == "rope":
        layouts = [RopeLayout(variant.keys.width, interleaved, not interleaved) for interleaved in (False, True)]
        layouts = [RopeLayout(64, interleaved=True, has_norms=False)] if variant.latent else layouts
        return {rope_source(variant, layout, is_chained(gpu)) for layout in layouts}
    return {attend_source(variant, ATTEND_SHAPES[kernel](gpu, variant), is_chained(gpu))}


def sample_model_sources(gpu):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, pretending(**vars(gpu)):
        stored = read_model(samples.write("qwen35moe_mtp", Path(folder, "model.gguf")))
        decoder, loader = build_decoder(get_backend(), *read_config(stored))
        history = History(loader.kernels, decoder.vocab_size, 1, size=2**16)
        MtpDrafter(loader.kernels, history, load_mtp(loader, decoder, stored))
        NgramDrafter(loader.kernels, history)
    return loader.kernels.cuda_sources


def layer_sources(gpu, vocab_size, delta=None, **config):
    """The kernels whose registers grow with a model's sizes, which in the samples are tiny."""
    with pretending(**vars(gpu)):
        loader = mock.MagicMock(kernels=Kernels(get_backend()), config=mock.Mock(**config))
        loader.weights.values = lambda name, shape: np.ones(shape)
        RMSNorm(loader, "norm")
        JoinedNorms(loader, "left", "right")
        TopExperts(loader, Gating())
        if delta:
            DeltaRule(loader.kernels, delta)
        Sampler(loader.kernels, vocab_size, mock.Mock())
    return loader.kernels.cuda_sources


def sparse_sources(gpu):
    """With the sizes of Qwen3.8-Flash-Next."""
    variant, indexer = VARIANTS["256 at 8 bits"], IndexerLayout(4, 128, 4, 512, longest=262144)
    index = index_source(variant, RopeLayout(64, False, True), indexer, is_chained(gpu))
    return {index, attend_source(variant, shapes.sparse_shape(gpu, variant, 12, 4, 512), is_chained(gpu))}


def stream_sources(gpu):
    with pretending(**vars(gpu)):
        _, loader = build_decoder(get_backend(), *read_config(read_model(converted.FOLDER / "qwen4exp.gguf")))
    return {source for source in loader.kernels.cuda_sources if file_of(source).endswith(("streams.cu", "ngrams.cu"))}


def expert_cache_sources(gpu):
    with pretending(**vars(gpu)):
        pool = Pool(get_backend().memory, ExpertPool(4096, 16), [HostLayer(LayerSize(512, 10, 16), 0, None)])
        Fetcher(kernels := Kernels(get_backend()), pool)
    return kernels.cuda_sources


def delta_decoding_sources(gpu):
    with pretending(**vars(gpu)):
        kernels = Kernels(get_backend())
        for max_drafts in 0, 7:
            DeltaRule(kernels, DeltaShape(16, 48, head_dim=128, taps=4, epsilon=1e-6, max_drafts=max_drafts))
    return {source for source in kernels.cuda_sources if file_of(source).endswith(("/step.cu", "/verify.cu"))}


def shrink_sources(gpu):
    with pretending(**vars(gpu)):
        loader = mock.MagicMock(kernels=Kernels(get_backend()))
        for spec in ProductSpec(None, "float16", norm_epsilon=1), ProductSpec(None, "float32", takes_intermediate=True):
            Shrink(loader, spec, mock.MagicMock(), None)
    return loader.kernels.cuda_sources


def scoring_sources(gpu):
    with pretending(**vars(gpu)):
        TokenScorer(kernels := Kernels(get_backend()), 151936)
        SquareSums(kernels)
    return kernels.cuda_sources


def quantize_sources(name, gpu):
    return {source_for(find_format(name), has_importance).text for has_importance in (False, True)}


FROM_AMPERE = {
    **{
        f"{name}, {kernel}": functools.partial(cache_sources, variant, kernel)
        for (name, variant), kernel in itertools.product(VARIANTS.items(), ["store", "rope", *ATTEND_SHAPES])
    },
    "rewind": lambda gpu: {rewind_source()},
    "sparse": sparse_sources,
    "streams": stream_sources,
    "expert cache": expert_cache_sources,
    "adapter": shrink_sources,
    "scoring": scoring_sources,
    "sample model": sample_model_sources,
    "delta rule, decode": delta_decoding_sources,
    "usual model": functools.partial(
        layer_sources, vocab_size=151936, hidden_size=4096, num_experts=128, experts_per_token=8
    ),
    "large model": functools.partial(
        layer_sources,
        vocab_size=262144,
        hidden_size=16384,
        num_experts=512,
        experts_per_token=10,
        delta=DeltaShape(key_heads=16, value_heads=64, head_dim=128, taps=4, epsilon=1e-6, max_drafts=7),
    ),
}
ON_ANY_GPU = {
    **{name: functools.partial(quantize_sources, name) for name in WRITABLE_TYPES},
    "quantizer": lambda gpu: {error._SOURCE, finite._SOURCE, guess._SOURCE},
}
SOURCES = FROM_AMPERE | ON_ANY_GPU
"""Each case's name, and the function that gives its CUDA C++ for a GPU."""

ALL_CASES = [*itertools.product(FROM_AMPERE, MACHINES), *itertools.product(ON_ANY_GPU, GPUS)]
SAMPLE = [
    ("adapter", "sm_90"),
    ("128 at 8 bits, store", "sm_120"),
    ("128 at 8 bits, rope", "sm_86"),
    ("128 at 8 bits, decode", "sm_120"),
    ("128 at 8 bits, prefill with k=", "sm_89"),
    ("128 at 8 bits, prefill with k=", "sm_90"),
    ("128 at 4 bits, decode", "sm_80"),
    ("latent, decode of 16 columns", "sm_100"),
    ("latent, prefill with k=", "sm_90"),
    ("rewind", "sm_90"),
    ("sparse", "sm_90"),
    ("streams", "sm_89"),
    ("expert cache", "sm_86"),
    ("scoring", "sm_90"),
    ("sample model", "sm_120"),
    ("delta rule, decode", "sm_90"),
    ("BF16", "sm_75"),
    ("Q8_0", "sm_80"),
    ("MXFP4", "sm_86"),
    ("Q6_K", "sm_89"),
    ("Q5_K", "sm_90"),
    ("IQ4_NL", "sm_100"),
    ("IQ2_XXS", "sm_120"),
    ("quantizer", "sm_121"),
]


def file_of(source):
    return re.search(r'^#line 1 "(.+\.cu)"$', source, re.MULTILINE)[1]


def known_bytes(name, file, machine):
    matching = (
        nbytes
        for cases, own_file, machines, nbytes in KNOWN_SPILLS
        if re.fullmatch(cases, name) and file == own_file and machine in machines
    )
    return max(matching, default=0)


@pytest.mark.parametrize(("name", "machine"), ALL_CASES if ALL_PLANS else SAMPLE)
def test_no_call_into_the_driver_and_no_unknown_local_memory(name, machine):
    for source in SOURCES[name](GPUS[machine]):
        report = compile_cuda(source, GPUS[machine].compute_capability)
        assert local_bytes(report) <= known_bytes(name, file_of(source), machine), f"{file_of(source)}\n{report}"
        if file_of(source).endswith("attend.cu"):
            assert max(map(int, re.findall(r"(\d+) bytes smem", report))) <= shapes.STATIC_SHARED_BYTES
        assert "Performance Loss" not in report  # as when ptxas makes each `wgmma` wait for the one before


def test_the_sample_has_every_file():
    folder = ROOT / "kernels"
    covered = {file_of(source) for name, machine in SAMPLE for source in SOURCES[name](GPUS[machine])}
    assert covered == {path.relative_to(folder).as_posix() for path in folder.rglob("*.cu")}


def test_a_call_to_the_drivers_copy_is_caught():
    source = """extern "C" __global__ void copy(char* from, unsigned to, unsigned size, unsigned barrier) {
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                     ::"r"(to), "l"(from), "r"(size), "r"(barrier));
    }"""
    assert_no_spills(compile_cuda(source.replace("::cluster", "::cta"), 120))
    with pytest.raises(AssertionError, match="__cuda_syscall_cp_async_bulk"):
        compile_cuda(source, 120)


def test_a_local_array_is_seen():
    source = """extern "C" __global__ void look_up(int* data) {
        int local[300];
        for (int i = 0; i < 300; ++i) local[i] = data[i];
        data[0] = local[data[300]];
    }"""
    assert local_bytes(compile_cuda(source, 80)) == 1200
