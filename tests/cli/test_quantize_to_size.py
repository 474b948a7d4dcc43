"""`qdequant quantize` with a size, with `--text` and with `--dry-run`."""

import json
import re

import gguf
import numpy as np
import pytest

import qdequant
from qdequant.cli import calibration
from qdequant.files.imatrix import Imatrix, Sums
from qdequant.files.model import read_model
from qdequant.formats import find_format
from qdequant.quantizer import trials
from qdequant.quantizer.budget import OPEN_MIX, Budget, Fitting
from qdequant.quantizer.plan import make_plan
from tests.calibration.recorded import write_files
from tests.models import samples

BRIEFLY = "--context", 16, "--chunks", 2
PARTS = {"attn_q": (8, 256), "attn_v": (4, 256), "ffn_up": (24, 256), "ffn_down_exps": (3, 4, 256)}


def write_source(path, shapes, metadata=None, qtype="BF16"):
    random = np.random.default_rng(0)
    tensors = {name: qdequant.quantize(random.normal(size=shape).astype("f"), qtype) for name, shape in shapes.items()}
    qdequant.save(path, tensors, metadata or {"general.architecture": "llama"})
    return path


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    shapes = {f"blk.{layer}.{part}.weight": shape for layer in range(4) for part, shape in PARTS.items()}
    shapes |= {"output_norm.weight": (256,), "blk.0.attn_k.weight": (8, 96)}
    return write_source(tmp_path_factory.mktemp("sizes") / "source.gguf", shapes)


@pytest.fixture
def usual_errors(monkeypatch):
    """Each bit quarters the squared error. It saves launching every type on every tensor."""

    def error(tensor, format):
        return 0 if format is tensor.source.format else 4.0 ** -(8 * format.block_bytes / format.block_values)

    def try_types(tensors, options, progress):
        return {own.name: {format: error(own, format) for format in options[own.name]} for own in tensors}

    monkeypatch.setattr("qdequant.quantizer.budget.try_types", try_types)


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.gguf"


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def listed_types(out):
    return dict(re.findall(r"^(\S+\.weight) .* (\w+) +[\d,]+$", out, re.MULTILINE))


def size_in(out):
    return int(re.search(r"([\d,]+) bytes, ", out)[1].replace(",", ""))


@pytest.mark.usefixtures("usual_errors")
def test_a_file_is_within_1_percent_of_its_size_and_as_the_dry_run_says(run, source, target):
    dry = run("quantize", source, target, "24.5kb", "--dry-run")
    assert (dry.status, list(target.parent.iterdir())) == (0, [])
    assert run("quantize", source, target, "24.5KB").status == 0
    assert 0.99 * 24500 <= target.stat().st_size == size_in(dry.out) <= 24500
    assert listed_types(dry.out) == {name: own.tensor_type.name for name, own in tensors_of(target).items()}
    for name, own in tensors_of(target).items():
        exact = tensors_of(source)[name]
        values = (gguf.quants.dequantize(each.data, each.tensor_type).ravel() for each in (own, exact))
        assert np.corrcoef(*values)[0, 1] > 0.9


@pytest.mark.usefixtures("usual_errors")
@pytest.mark.parametrize("bits", [2.5, 3.5, 5, 9])
def test_bits_per_weight_count_all_tensors(run, source, target, bits):
    types = listed_types(run("quantize", source, target, f"{bits}bpw", "--dry-run").out)
    counts = {name: int(own.n_elements) for name, own in tensors_of(source).items()}
    blocks = {name: gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[own]] for name, own in types.items()}
    nbytes = sum(counts[name] // values * size for name, (values, size) in blocks.items())
    assert 0.99 * bits <= 8 * nbytes / sum(counts.values()) <= bits


@pytest.mark.usefixtures("usual_errors")
def test_a_size_that_cannot_be_reached_names_the_least_that_can(run, source, target):
    refusal = run("quantize", source, target, "1KB")
    refusal.assert_failed("found 1,000")
    least = int(re.search(r"at least ([\d,]+) bytes", refusal.err)[1].replace(",", ""))
    assert run("quantize", source, target, f"{least - 1}B").status == 1
    assert size_in(run("quantize", source, target, f"{least}B", "--dry-run").out) == least
    bits = re.search(r"at least (\S+bpw)", run("quantize", source, target, "1bpw").err)[1]
    assert run("quantize", source, target, bits, "--dry-run").status == 0


@pytest.mark.usefixtures("usual_errors")
def test_a_large_size_keeps_the_source_and_patterns_come_first(run, source, target):
    types = listed_types(run("quantize", source, target, "1GiB", "--dry-run", "--tensor-type", "attn_v=Q2_K").out)
    assert {own for name, own in types.items() if "attn_v" in name} == {"Q2_K"}
    assert {own for name, own in types.items() if "attn_v" not in name} == {"BF16", "F32"}


@pytest.mark.usefixtures("usual_errors")
def test_a_diffusion_model_gets_no_type_that_comfyui_decodes_slowly(run, tmp_path, target):
    shapes = {f"double_blocks.{number}.img_mlp.0.weight": (8, 256) for number in range(6)}
    source = write_source(tmp_path / "flux.gguf", shapes, {"general.architecture": "flux"})
    assert set(listed_types(run("quantize", source, target, "3.1bpw", "--dry-run").out).values()) == {"Q2_K", "Q3_K"}


@pytest.mark.usefixtures("usual_errors")
def test_bits_go_where_the_divergence_is(source):
    fitting = Fitting(make_plan(read_model(source), OPEN_MIX, (), None), Budget(4, is_per_weight=True), ())
    measured = dict.fromkeys(fitting.open_names, 1e-3) | {"blk.1.ffn_up.weight": 1, "blk.2.ffn_up.weight": 0}
    plan = fitting.solve({name: (find_format("Q3_K"), own) for name, own in measured.items()}, progress=False)
    sizes = {own.name: own.format.bytes_of(256) for own in plan.tensors}
    assert sizes["blk.1.ffn_up.weight"] >= find_format("Q6_K").block_bytes
    assert sizes["blk.2.ffn_up.weight"] < sizes["blk.3.ffn_up.weight"] < sizes["blk.3.attn_v.weight"]


@pytest.mark.parametrize("name", ["blk.0.ffn_up.weight", "blk.0.ffn_down_exps.weight"])
def test_a_trial_gives_the_weighted_error(source, name):
    exact = tensors_of(source)[name]
    values = gguf.quants.dequantize(exact.data, exact.tensor_type)
    importance = np.random.default_rng(0).lognormal(0, 2, (*values.shape[:-2], 1, 256)).astype(np.float32)
    imatrix = Imatrix("", {name: Sums.of(importance, np.ones(importance.size // 256))}, None, 1)
    [tensor] = (own for own in make_plan(read_model(source), OPEN_MIX, (), imatrix).tensors if own.name == name)
    formats = [find_format(own) for own in ("Q2_K", "BF16")]
    coarse = qdequant.quantize(values, "Q2_K", importance=importance.squeeze(-2))
    squares = (np.asarray(qdequant.dequantize(coarse).tolist()) - values) ** 2
    weights = np.minimum(importance, np.quantile(importance, 0.99, axis=-1, keepdims=True))
    expected = (weights * squares).sum() / (weights * values**2).sum(), 0
    assert trials.try_types([tensor], {name: formats}, False) == {
        name: pytest.approx(dict(zip(formats, expected, strict=True)), 1e-4)
    }


def test_a_text_gives_a_closer_file_of_the_same_size(run, tmp_path, target):
    """One small matrix of this model has far larger weights than the rest, which only running it shows."""
    loud = {(name := "blk.1.ffn_up.weight"): 6 * samples.SAMPLES["llama"].tensors()[name]}
    source, text = write_files("llama", tmp_path, loud)

    def divergence(*flags):
        assert run("quantize", source, target, "70KB", *flags).status == 0
        assert 0.99 * 70000 <= target.stat().st_size <= 70000
        return json.loads(run("eval", target, "--base", source, "--text", text, "--context", 24, "--json").out)["kl"]

    assert divergence("--text", text, *BRIEFLY) < 0.8 * divergence()


def test_a_mix_with_a_text_takes_feedback_in_single_matrices_and_importance_in_stacks(run, tmp_path, target):
    (source, text), imatrix, plain = write_files("qwen3moe", tmp_path), tmp_path / "i.gguf", tmp_path / "plain.gguf"
    run("imatrix", source, imatrix, "--text", text, *BRIEFLY)
    run("quantize", source, plain, "Q4_0", "--imatrix", imatrix)
    assert run("quantize", source, target, "Q4_0", "--text", text, *BRIEFLY).status == 0
    found, expected = tensors_of(target), tensors_of(plain)
    assert [own.tensor_type for own in found.values()] == [own.tensor_type for own in expected.values()]
    differing = {
        name.split(".")[-2] for name, own in found.items() if not np.array_equal(own.data, expected[name].data)
    }
    assert differing == {"attn_q", "attn_output"}, "with eight experts, keys and values are Q8_0"


def test_empty_tensors_pass_and_experts_that_must_share_a_type_are_refused(run, tmp_path, target):
    source = write_source(tmp_path / "m.gguf", {"a.weight": (4, 32), "b.weight": (2, 0, 256), "c.weight": (4, 0)})
    assert run("quantize", source, target, "5bpw").status == 0
    source = write_source(source, {"blk.0.ffn_up.0.weight": (4, 32)})
    run("quantize", source, target, "5bpw").assert_failed("found blk.0.ffn_up.0.weight")


@pytest.mark.usefixtures("usual_errors")
def test_the_least_size_counts_the_keys_that_a_text_adds(run, tmp_path, target, monkeypatch):
    source, text = write_files("llama", tmp_path)
    monkeypatch.setattr(calibration.Calibration, "divergences", lambda *_: {})
    least = re.search(r"at least ([\d,]+) bytes", run("quantize", source, target, "1KB", "--text", text).err)[1]
    dry = run("quantize", source, target, least.replace(",", "") + "B", "--text", text, *BRIEFLY, "--dry-run")
    assert f"{least} bytes" in dry.out


def test_what_can_be_refused_is_refused_before_calibrating(run, tmp_path, target, monkeypatch):
    source, text = write_files("llama", tmp_path)
    monkeypatch.setattr(calibration, "Calibration", None)
    run("quantize", source, target, "1KB", "--text", text).assert_failed("the size must be at least")
    run("quantize", source, text, "Q4_0", "--text", text).assert_failed("would replace the input")
    run("quantize", source, tmp_path / "no" / "out.gguf", "Q4_0", "--text", text).assert_failed("not written")
    run("quantize", source, target, "Q4_0", "--chunks", 3).assert_failed("need --text")
    assert run("quantize", source, target, "Q4_0", "--text", text, "--imatrix", text).status == 2
    assert "a unit such as MB" in run("quantize", source, target, "4").err
