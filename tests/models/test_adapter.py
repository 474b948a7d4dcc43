"""`Model(adapter=)`. With an adapter that was subtracted from it, a model must give the original's recorded logits."""

import functools
import gc
import weakref

import gguf
import numpy as np
import pytest

import qdequant
from qdequant.files.adapter import read_adapter
from qdequant.files.model import read_model
from qdequant.models import loader
from qdequant.models.building import build_decoder
from qdequant.models.checkpoint.adaptation import fitted
from qdequant.models.layers.kernels import Kernels
from qdequant.ops.linear.int8 import plan as int8_plan
from tests.kvcache.variants import HOPPER
from tests.models import adapters, converted, samples, test_drafts
from tests.models.poison import poisoned_scratch
from tests.models.samples import SAMPLES, TOKENS, VOCABULARY
from tests.models.test_architectures import TOLERANCE
from tests.models.test_spellings import gptoss_metadata, gptoss_tensors, interleaved
from tests.support import ON_GPU, pretending, relative_error, to_host

SMALL = {"k_bits": 16, "v_bits": 16, "capacity": 256, "max_sequences": 2, "speculate": None}
LENGTHS = (1, 2, 8, 80) if ON_GPU else (9,)
Q, EMBEDDING, HEAD = "blk.0.attn_q.weight", "token_embd.weight", "output.weight"
PARTS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


def logits_of(path, length=3, **options):
    with qdequant.Model(path, **SMALL | options) as model, poisoned_scratch():
        return to_host(model.logits(TOKENS[:length]))


def recorded(name, length=3):
    return (samples.recorded_logits if name in SAMPLES else converted.transformers_logits)(name)[:length]


@pytest.fixture
def original(tmp_path):
    def original(name, **changes):
        if name in converted.NAMES:
            return converted.FOLDER / f"{name}.gguf"
        return samples.write(name, tmp_path / f"{name}.gguf", **changes)

    return original


@pytest.fixture
def assert_restored(original, tmp_path):
    """Of a model, or of another spelling of it at `path`."""

    def assert_restored(name, path=None, lengths=(3,), **options):
        base, adapter = adapters.split(path or original(name), tmp_path)
        for length in lengths:
            found = logits_of(base, length, adapter=adapter, **options)
            assert relative_error(found, recorded(name, length)) < TOLERANCE

    return assert_restored


SOME = "llama-biases", "gemma3", "gpt-oss", "qwen3next", "qwen4exp", "gemma4-sparse", "gemma4-small", "deepseek-v3"


@pytest.mark.parametrize("name", [*SAMPLES, *converted.NAMES] if ON_GPU else SOME)
def test_every_matrix_of_an_architecture(name, assert_restored):
    assert_restored(name, lengths=LENGTHS)


@pytest.mark.skipif(ON_GPU, reason="only the emulator sees an access ahead of the wait")
def test_dependent_launches_wait_their_turn(assert_restored):
    with pretending(**HOPPER):
        assert_restored("llama-experts", lengths=(1, 10))


def test_each_pair_alone_moves_the_logits_far(original, tmp_path):
    """So none could be dropped unnoticed by the tests above."""
    factors = adapters.random_factors(SAMPLES["llama"].tensors())
    for name in [name for name in factors if ON_GPU or name in ("blk.1.attn_k.weight", EMBEDDING)]:
        base, adapter = adapters.split(original("llama"), tmp_path, {name: factors[name]})
        with_it, without = (relative_error(logits_of(base, adapter=own), recorded("llama")) for own in (adapter, None))
        assert with_it < TOLERANCE < without / 4, name


def in_type(name):
    qtype = gguf.GGMLQuantizationType[name]
    return lambda values: (gguf.quants.quantize(values.astype(np.float32), qtype), qtype)


@pytest.mark.parametrize(("qtype", "alpha", "scale"), [("F16", 0, 0.5), ("BF16", 7, -2), ("Q8_0", 64, 1)])
def test_types_alpha_and_scale(qtype, alpha, scale, original, tmp_path):
    tensors, store = SAMPLES["llama"].tensors(), in_type(qtype)
    factors = adapters.random_factors({name: tensors[name] for name in (Q, HEAD)}, [32, 64])
    adapter = adapters.write(tmp_path / "adapter.gguf", "llama", factors, alpha=alpha, scale=scale, store=store)
    stored = {own.name: gguf.quants.dequantize(own.data, own.tensor_type) for own in gguf.GGUFReader(adapter).tensors}
    for name in factors:
        b, a = stored[f"{name}.lora_b"], stored[f"{name}.lora_a"]
        tensors[name] += scale * (alpha / len(a) if alpha else 1) * b @ a
    found = logits_of(original("llama"), adapter=(adapter, scale))
    assert relative_error(found, logits_of(original("llama", tensors=tensors))) < 2e-3


def test_a_tied_head_may_have_an_update_of_its_own(original, tmp_path):
    table = SAMPLES["llama-experts"].tensors()[EMBEDDING]
    factors = adapters.random_factors(untied := {EMBEDDING: table, HEAD: table})
    found = logits_of(original("llama-experts"), adapter=adapters.write(tmp_path / "adapter.gguf", "llama", factors))
    expected = logits_of(original("llama-experts", tensors=adapters.merged(untied, factors)))
    assert relative_error(found, expected) < TOLERANCE


def test_norms_replace_the_models_as_far_as_the_scale_says(original, tmp_path):
    tensors, name = SAMPLES["llama"].tensors(), "blk.1.ffn_norm.weight"
    factors, wanted, other = adapters.random_factors({Q: tensors[Q]}), tensors[name], tensors[name][::-1]
    path = original("llama", tensors={name: other})
    base, adapter = adapters.split(path, tmp_path, factors, scale=0.25, tensors={name: 4 * wanted - 3 * other})
    assert relative_error(logits_of(base, adapter=(adapter, 0.25)), recorded("llama")) < TOLERANCE


def test_experts_on_the_host(assert_restored):
    """The cache holds only one token's experts, so the others come in turns."""
    expert_bytes = sum(
        own[0].nbytes for name, own in SAMPLES["qwen3moe"].tensors().items() if "0.ffn" in name[:9] and "exps" in name
    )
    assert_restored("qwen3moe", lengths=(5, *LENGTHS[1:]), expert_cache=3 * expert_bytes)


def test_a_prompt_in_8_bits(original, tmp_path, monkeypatch):
    for name in "_FEWEST_ROWS_WITH_WGMMA", "_FEWEST_ROWS_WITH_MMA":
        monkeypatch.setattr(int8_plan, name, 12)
    monkeypatch.setattr(int8_plan, "_FEWEST_WEIGHTS", 0)
    factors = adapters.random_factors(tensors := SAMPLES["llama"].tensors())
    packed = {name: in_type("Q4_0")(tensors[name]) for name in factors}
    values = {name: gguf.quants.dequantize(*own) for name, own in packed.items()}
    expected = logits_of(original("llama", tensors=adapters.merged(values, factors)), 16)
    adapter = adapters.write(tmp_path / "adapter.gguf", "llama", factors)
    found = logits_of(original("llama", tensors=packed), 16, adapter=adapter, prompt_precision="int8")
    assert TOLERANCE < relative_error(found, expected) < 5e-2


def greedy(path, **options):
    with qdequant.Model(path, **SMALL | options) as model:
        return model.submit(TOKENS[:3], max_tokens=40 if ON_GPU else 4, temperature=0, stop=()).result()


def test_a_draft_model_is_not_adapted(original, tmp_path):
    """The original is then a perfect draft for the adapted rest."""
    base, adapter = adapters.split(path := original("llama"), tmp_path)
    found = greedy(base, adapter=adapter, speculate="draft", draft=path)
    assert found.tokens[:4] == greedy(path).tokens[:4]
    assert found.accepted_tokens > 0.8 * found.drafted_tokens


def test_an_mtp_block_is_adapted_if_it_runs(original, tmp_path, monkeypatch):
    base, adapter = adapters.split(original("qwen35_mtp"), tmp_path)
    lora = fitted(read_adapter(read_model(adapter)), read_model(base))
    monkeypatch.setattr(test_drafts, "build_decoder", functools.partial(build_decoder, adapter=lora))
    test_drafts.assert_first_drafts_match(test_drafts.Pair(base))
    with pytest.warns(UserWarning, match=r"also changes blk\.2\.attn_q\.weight and 7 more, which the model does not"):
        qdequant.Model(base, adapter=adapter, speculate=None)


def test_its_bytes_count_in_sizing_memory(original, tmp_path, monkeypatch):
    counted, usual = [], loader.place
    monkeypatch.setattr(loader, "place", lambda own, *rest: counted.append(own.costs.weights) or usual(own, *rest))
    base, adapter = adapters.split(original("llama"), tmp_path, {Q: (np.ones((128, 32)), np.ones((32, 64)))})
    for own in None, adapter:
        qdequant.Model(base, adapter=own, **SMALL).close()
    assert counted[1] - counted[0] == 32 * (2 * 64 + 4 + 2 * (128 + 64 + 64))  # A, the gains, and B for q, k and v


def test_the_host_keeps_no_factors(original, tmp_path, monkeypatch):
    made, usual = [], loader.Weights.upload
    monkeypatch.setattr(loader.Weights, "upload", lambda own, *rest: made.append(weakref.ref(own)) or usual(own, *rest))
    base, adapter = adapters.split(original("llama"), tmp_path)
    with qdequant.Model(base, adapter=adapter, **SMALL):
        gc.collect()
        assert [weights() for weights in made] == [None]


def test_without_an_adapter_nothing_is_added(original, monkeypatch):
    made, usual = [], Kernels.__init__
    monkeypatch.setattr(Kernels, "__init__", lambda self, backend: made.append(self) or usual(self, backend))
    qdequant.Model(original("llama"), **SMALL).close()
    assert not any(spec.rank for spec in made[0].products)
    assert not any("shrink" in source for source in made[0].cuda_sources)


def test_ollamas_gpt_oss_with_alternating_rows(original, assert_restored):
    own, tensors = SAMPLES["gpt-oss"].tensors(), gptoss_tensors()
    for kind in "weight", "bias":
        gate, up = (f"blk.0.ffn_{part}_exps.{kind}" for part in ("gate", "up"))
        tensors |= {gate: None, up: None, f"blk.0.ffn_gate_up_exps.{kind}": interleaved(own[gate], own[up])}
    assert_restored("gpt-oss", original("gpt-oss", metadata=gptoss_metadata(), tensors=tensors))


def test_mixtrals_with_swapped_names_or_a_tensor_for_each_expert(original, assert_restored):
    own = SAMPLES["llama-experts"].tensors()
    up, down = (f"blk.1.ffn_{part}_exps.weight" for part in ("up", "down"))
    tensors = {up: own[down], down: own[up], "blk.0.ffn_up_exps.weight": None}
    tensors |= {f"blk.0.ffn_up.{n}.weight": values for n, values in enumerate(own["blk.0.ffn_up_exps.weight"])}
    assert_restored("llama-experts", original("llama-experts", tensors=tensors))


def test_ollamas_gemma3_with_a_padded_vocabulary(original, assert_restored):
    table, tokens = SAMPLES["gemma3"].tensors()[EMBEDDING], [str(token) for token in range(VOCABULARY)]
    keys = {"tokenizer.ggml.tokens": tokens, "gemma3.mm.tokens_per_image": 256}
    assert_restored("gemma3", original("gemma3", metadata=keys, tensors={EMBEDDING: np.vstack([table, table[:7]])}))


def test_an_older_qwen3next(assert_restored, tmp_path):
    own, names = converted.tensors_of("qwen3next"), ("blk.0.attn_qkv.weight", "blk.0.attn_gate.weight")
    by_key_head = [part.reshape(2, -1, 64) for part in (*np.split(own[names[0]], [64, 128]), own[names[1]])]
    tensors = dict.fromkeys(names) | {"blk.0.ssm_in.weight": np.concatenate(by_key_head, axis=1).reshape(-1, 64)}
    assert_restored("qwen3next", converted.rewritten("qwen3next", tmp_path / "older.gguf", tensors=tensors))


def test_an_older_deepseek(assert_restored, tmp_path):
    own, names = converted.tensors_of("deepseek-v2"), [f"blk.1.attn_{side}_b.weight" for side in "kv"]
    fused = np.concatenate([own[names[0]].swapaxes(1, 2), own[names[1]]], axis=1).reshape(-1, 64)
    tensors = dict.fromkeys(names) | {"blk.1.attn_kv_b.weight": fused}
    assert_restored("deepseek-v2", converted.rewritten("deepseek-v2", tmp_path / "older.gguf", tensors=tensors))


def test_gemma4s_shared_layers_have_no_use_for_keys(assert_restored, tmp_path):
    own = converted.tensors_of("gemma4-small")
    fused = np.concatenate([own["blk.3.attn_q.weight"], own["blk.1.attn_k.weight"], own["blk.1.attn_v.weight"]])
    tensors = {"blk.3.attn_q.weight": None, "blk.3.attn_qkv.weight": fused}
    tensors["blk.2.attn_k.weight"] = own["blk.0.attn_k.weight"]
    with pytest.warns(UserWarning, match=r"also changes blk\.2\.attn_k\.weight, which the model does not use"):
        assert_restored("gemma4-small", converted.rewritten("gemma4-small", tmp_path / "all.gguf", tensors=tensors))


def test_experts_may_share_their_a(original, tmp_path):
    name = "blk.1.ffn_down_exps.weight"
    ((b, a),) = adapters.random_factors({name: SAMPLES["llama-experts"].tensors()[name]}).values()
    base, adapter = adapters.split(original("llama-experts"), tmp_path, {name: (b, a[:1])})
    assert relative_error(logits_of(base, adapter=adapter), recorded("llama-experts")) < TOLERANCE


def fused_and_apart(original, folder, name, layer, fused, parts):
    """The sample in both forms, each with the tensors that the other lacks."""
    tensors = SAMPLES[name].tensors()
    apart = {own: tensors[own] for own in (f"blk.{layer}.{part}.weight" for part in parts)}
    whole = {f"blk.{layer}.{fused}.weight": np.concatenate([*apart.values()])}
    return (samples.write(name, folder / "fused.gguf", tensors=dict.fromkeys(apart) | whole), whole), (
        original(name),
        apart,
    )


@pytest.mark.parametrize(
    ("name", "layer", "fused", "adapted"),
    [
        ("llama", 0, "attn_qkv", [0, 2]),
        ("qwen35", 1, "attn_qkv", [1]),
        ("qwen35", 0, "attn_qkv_gate", [0, 1]),
        ("qwen35", 0, "ssm_beta_alpha", [1]),
    ],
)
def test_an_adapter_may_be_fused_otherwise_than_its_model(name, layer, fused, adapted, original, tmp_path):
    forms = fused_and_apart(original, tmp_path, name, layer, fused, PARTS[fused])
    (fused_path, whole), (apart_path, apart) = forms
    some = dict([*apart.items()][place] for place in adapted)
    for own, other, tensors in (fused_path, apart_path, whole), (apart_path, fused_path, some):
        factors = {key: (4 * b, a) for key, (b, a) in adapters.random_factors(tensors).items()}
        adapter = adapters.write(tmp_path / "adapter.gguf", name, factors)
        expected = logits_of(own, adapter=adapter)
        assert relative_error(logits_of(other, adapter=adapter), expected) < 1e-3
        assert relative_error(recorded(name), expected) > 5e-3


def test_an_adapter_that_is_fused_otherwise_must_still_have_the_shapes(original, tmp_path):
    forms = fused_and_apart(original, tmp_path, "llama", 0, "attn_qkv", PARTS["attn_qkv"])
    for (path, _), name, rows in zip(forms, (Q, "blk.0.attn_qkv.weight"), (128, 256), strict=True):
        adapter = adapters.write(tmp_path / "adapter.gguf", "llama", {name: (ones(96, 2), ones(2, 64))})
        with pytest.raises(ValueError, match=rf"shape of {name} in .*, \({rows}, 64\), found \(96, 64\)"):
            qdequant.Model(path, adapter=adapter)


def test_logits_that_are_not_finite_may_be_the_adapters_doing(original, tmp_path):
    adapter = adapters.write(tmp_path / "adapter.gguf", "llama", {"blk.0.attn_v.weight": (ones(64, 2), ones(2, 64))})
    with pytest.raises(FloatingPointError, match="too strong an adapter"):
        greedy(original("llama"), adapter=(adapter, 1e6))
    with pytest.raises(ValueError, match=r"the adapter's scale must be from -1e\+06 to 1e\+06, found 1e\+30"):
        qdequant.Model(original("llama"), adapter=(adapter, 1e30))


def ones(*shape):
    return np.ones(shape, np.float32)


def pair(name, a, b):
    return {"tensors": {f"{name}.lora_a": ones(*a), f"{name}.lora_b": ones(*b)}}


GATE_UP, BAD, LACKING = "blk.0.ffn_gate_up_exps.weight", qdequant.FormatError, NotImplementedError
K = "blk.1.attn_k.weight"


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"keys": {"general.architecture": "qwen3"}}, ValueError, "architecture of .*, qwen35moe, found qwen3"),
        ({"keys": {"general.type": None}}, ValueError, "must be an adapter, .* found None"),
        ({"keys": {"adapter.type": "control_vector"}}, LACKING, "must be 'lora', found 'control_vector'"),
        ({"keys": {"adapter.alora.invocation_tokens": [1, 2]}}, LACKING, "found an activated LoRA"),
        ({"keys": {"adapter.lora.alpha": np.nan}}, BAD, "alpha must be a finite number, found nan"),
        ({"keys": {"adapter.lora.alpha": "16"}}, BAD, "alpha must be a finite number, found '16'"),
        ({"tensors": {f"{K}.lora_a": None}}, BAD, f"{K} must have a lora_a and a lora_b, found only its lora_b"),
        ({"tensors": {f"{K}.lora_b": None}}, BAD, "found only its lora_a"),
        ({"tensors": {f"{K}.lora_a": None, f"{K}.lora_b": None}}, BAD, "found none"),
        ({"tensors": {f"{K}.lora_b": np.nan * ones(64, 2)}}, BAD, f"{K}.lora_b must be finite, found nan"),
        (
            {"tensors": {f"{K}.lora_a": 1e38 * ones(2, 64), f"{K}.lora_b": 1e38 * ones(64, 2)}},
            ValueError,
            "fit float32",
        ),
        ({"tensors": {f"{K}.lora_magnitude": ones(64)}}, LACKING, f"or a norm, found {K}.lora_magnitude"),
        ({"tensors": {"output_norm.weight": ones(65)}}, ValueError, r"shape of output_norm.*\(64,\), found \(65,\)"),
        (pair(K, (64, 2), (64, 2)), BAD, r"\(rank, columns\) and \(rows, rank\), found \(64, 2\) and \(64, 2\)"),
        (pair(K, (2, 64), (32, 2)), ValueError, rf"shape of {K} in .*, \(64, 64\), found \(32, 64\)"),
        (pair("blk.2.attn_k.weight", (2, 64), (64, 2)), ValueError, "must name tensors of .* found blk.2.attn_k"),
        (pair("blk.0.ssm_in.weight", (2, 64), (64, 2)), ValueError, "found blk.0.ssm_in.weight, which fuses"),
        (pair("blk.0.attn_q.weight", (2, 64), (64, 2)), ValueError, "must name tensors of .* found blk.0.attn_q"),
        (pair(EMBEDDING, (2, 64), (96, 2)), BAD, r"\(tokens, rank\) and \(columns, rank\)"),
        (pair(GATE_UP, (2, 64), (128, 2)), ValueError, r"\(4, 128, 64\), found \(128, 64\)"),
        (pair(GATE_UP, (3, 2, 64), (4, 128, 2)), BAD, r"found \(3, 2, 64\) and \(4, 128, 2\)"),
        (pair("blk.0.ssm_conv1d.weight", (2, 4), (256, 2)), LACKING, "that are multiplied, found blk.0.ssm_conv1d"),
        (
            {
                "tensors": pair(GATE_UP, (1, 2, 64), (4, 128, 2))["tensors"]
                | pair("blk.0.ffn_up_exps.weight", (1, 2, 64), (4, 64, 2))["tensors"]
            },
            BAD,
            "blk.0.ffn_up_exps.weight in one spelling",
        ),
    ],
)
def test_what_cannot_be_applied_is_named_before_any_upload(changes, error, message, original, tmp_path, monkeypatch):
    monkeypatch.setattr(loader.Weights, "upload", None)
    adapter = adapters.write(tmp_path / "adapter.gguf", "qwen35moe", {K: (ones(64, 2), ones(2, 64))}, **changes)
    with pytest.raises(error, match=message):
        qdequant.Model(original("qwen35moe"), adapter=adapter)


def test_arguments_that_are_no_adapter_or_no_model(original, tmp_path):
    base, adapter = adapters.split(original("llama"), tmp_path)
    (tmp_path / "adapter_config.json").touch()
    for path, options, error, message in [
        (base, {"adapter": tmp_path}, ValueError, "found PEFT's .*save_adapter.*convert_lora_to_gguf.py"),
        (base, {"adapter": base}, ValueError, "base.gguf must be an adapter"),
        (adapter, {}, ValueError, "adapter.gguf must be a model, found an adapter"),
        (base, {"draft": adapter}, ValueError, "adapter.gguf must be a model, found an adapter"),
        (base, {"adapter": tmp_path / "none.gguf"}, FileNotFoundError, "none.gguf"),
        (base, {"adapter": (adapter, np.nan)}, ValueError, "scale must be from .* found nan"),
        (base, {"adapter": [adapter, adapter]}, TypeError, "scale must be a number"),
        (base, {"adapter": 3}, TypeError, "adapter must be a path, or a pair of a path and a scale, found 3"),
    ]:
        with pytest.raises(error, match=message):
            qdequant.Model(path, **options)
