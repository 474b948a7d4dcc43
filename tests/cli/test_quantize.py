import errno
import gc
import json
import os
import re
import shutil
import signal
import sys
import threading
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Kind
from gguf.quants import dequantize, quantize

import qdequant
from qdequant.files import writer
from qdequant.files.model import read_model
from qdequant.formats import FORMATS, reference
from qdequant.quantizer import pipeline
from qdequant.quantizer.mixes import MIXES
from qdequant.quantizer.plan import make_plan
from tests.files.builders import with_unknown_type, write
from tests.quantizer import calibrated
from tests.support import relative_error, to_host

SHAPES = {"a.weight": (7, 64), "a_norm.weight": (2, 64), "b.weight": (5, 2, 32), "c.weight": (2, 5, 64), "bias": (3,)}


def weights(shapes=SHAPES, qtype=Type.BF16):
    rng = np.random.default_rng(0)
    values = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    return {name: (quantize(values[name], qtype), qtype) for name in shapes}


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "m.gguf", weights())[0]


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.gguf"


@pytest.fixture
def small_slabs(monkeypatch):
    """Three rows of 64, or three of b's matrices."""
    monkeypatch.setattr(writer, "SLAB_BYTES", 400)


@pytest.mark.usefixtures("small_slabs")
@pytest.mark.parametrize("qtype", [Type.Q8_0, Type.Q5_1, Type.F16, Type.F32])
def test_shards_become_one_file_with_the_bytes_of_gguf_py(run, tmp_path, target, qtype):
    tensors = weights()
    shards = write(tmp_path / "m.gguf", tensors, alignment=64, split_max_tensors=3)
    status, _, err = run("quantize", shards[1], target, qtype.name.lower())
    assert (status, err) == (0, "")
    for name in ("a.weight", "b.weight", "c.weight"):
        tensors[name] = quantize(dequantize(*tensors[name]), qtype), qtype
    file_type = gguf.LlamaFileType["ALL_F32" if qtype == Type.F32 else f"MOSTLY_{qtype.name}"]
    keys = [("general.quantization_version", 2, Kind.UINT32), ("general.file_type", file_type, Kind.UINT32)]
    (expected,) = write(tmp_path / "expected.gguf", tensors, keys, alignment=64)
    assert target.read_bytes() == expected.read_bytes()


@pytest.mark.usefixtures("small_slabs")
def test_the_table_has_each_types_error(run, source, target):
    out = run("quantize", source, target, "Q4_1", "--tensor-type", "^B=q8_0", "--tensor-type", "^b=F32").out
    before, after = (
        {name: dequantize(tensor.data, tensor.tensor_type).reshape(-1) for name, tensor in tensors_of(path).items()}
        for path in (source, target)
    )

    def error(*names):
        return relative_error(*(np.hstack([values[name] for name in names]) for values in (after, before)))

    worst = max("a.weight", "c.weight", key=error)
    assert [line.split() for line in out.splitlines()[:4]] == [
        ["type", "tensors", "weights", "bytes", "error", "worst", "in"],
        ["Q4_1", "2", "1,088", "680", f"{error('a.weight', 'c.weight'):.2%}", f"{error(worst):.2%}", worst],
        ["Q8_0", "1", "320", "340", *[f"{error('b.weight'):.2%}"] * 2, "b.weight"],
        ["BF16", "2", "131", "262", "copied"],
    ]
    assert out.endswith(f"out.gguf: Q4_1, 5 tensors, {target.stat().st_size:,} bytes, 6.66 bits per weight\n")


@pytest.mark.usefixtures("no_kernels")
@pytest.mark.parametrize("form", calibrated.IMATRICES)
def test_the_header_is_that_of_llama_quantize(run, tmp_path, target, monkeypatch, form):
    monkeypatch.chdir(calibrated.DATA)
    source = calibrated.write_model(tmp_path / "m.gguf")
    assert run("quantize", source, target, "Q4_0", "--imatrix", f"imatrix.{form}").status == 0
    assert calibrated.header_of(target) == json.loads(calibrated.HEADERS.read_text())[form]


def write_imatrix(path, importance):
    sums = {f"{name}.in_sum2": np.atleast_2d(values) for name, values in importance.items()}
    counts = {f"{name}.counts": np.ones(values.shape[:-1] or 1, np.float32) for name, values in importance.items()}
    qdequant.save(path, sums | counts)
    return path


@pytest.mark.usefixtures("small_slabs")
def test_each_expert_meets_its_own_importance(run, tmp_path, source, target):
    rng, shapes = np.random.default_rng(1), {"a.weight": (64,), "b.weight": (5, 32), "c.weight": (2, 64)}
    importance = {name: rng.lognormal(0, 3, shape).astype(np.float32) for name, shape in shapes.items()}
    status, _, err = run("quantize", source, target, "Q4_0", "--imatrix", write_imatrix(tmp_path / "i", importance))
    assert (status, err) == (0, "")
    for name, values in importance.items():
        expected = to_host(qdequant.quantize(qdequant.open(source)[name], "Q4_0", importance=values).data).tobytes()
        assert tensors_of(target)[name].data.tobytes() == expected
        assert expected != quantize(dequantize(*weights()[name]), Type.Q4_0).tobytes()


def test_without_an_imatrix_a_layers_heavy_tailed_columns_are_spared(run, tmp_path, target):
    values = np.random.default_rng(0).normal(size=(64, 32)).astype(np.float32)
    values[0, 7] = 30
    (source,) = write(tmp_path / "m.gguf", dict.fromkeys(["blk.0.a.weight", "a.weight"], (values, Type.F32)))
    assert run("quantize", source, target, "IQ4_NL")[0] == 0
    layer, other = (dequantize(tensor.data, Type.IQ4_NL) for tensor in tensors_of(target).values())
    np.testing.assert_array_equal(other, to_host(qdequant.dequantize(qdequant.quantize(values, "IQ4_NL"))))
    assert relative_error(layer[1:, 7], values[1:, 7]) < 0.7 * relative_error(other[1:, 7], values[1:, 7])

    imatrix = write_imatrix(tmp_path / "i", {"blk.0.a.weight": np.ones(32, np.float32)})
    assert run("quantize", source, target, "IQ4_NL", "--imatrix", imatrix)[0] == 0
    np.testing.assert_array_equal(*(tensor.data for tensor in tensors_of(target).values()))

    assert run("quantize", source, target, "Q4_0")[0] == 0
    assert tensors_of(target)["blk.0.a.weight"].data.tobytes() == quantize(values, Type.Q4_0).tobytes()


def test_odd_imatrices_that_llama_quantize_takes_too(run, tmp_path, target):
    """An embedding's entry of another size is skipped, and an earlier imatrix's keys do not pass for this one's."""
    tensors = weights({"token_embd.weight": (3, 32), "four.weight": (2, 3, 1, 32)})
    (source,) = write(tmp_path / "m.gguf", tensors, [("quantize.imatrix.dataset", "earlier", Kind.STRING)])
    importance = np.random.default_rng(1).lognormal(0, 3, (3, 32)).astype(np.float32)
    imatrix = write_imatrix(tmp_path / "i", {"token_embd.weight": np.ones(3, np.float32), "four.weight": importance})
    assert run("quantize", source, target, "Q4_0", "--imatrix", imatrix).status == 0
    assert "quantize.imatrix.dataset" not in gguf.GGUFReader(target).fields
    for found, stack in zip(tensors_of(target)["four.weight"].data, qdequant.open(source)["four.weight"], strict=True):
        assert found.tobytes() == to_host(qdequant.quantize(stack, "Q4_0", importance=importance).data).tobytes()


def test_a_diffusion_model_is_quantized_in_the_shapes_that_it_lists(run, tmp_path, target):
    tensors = weights({"conv.weight": (3, 256)})
    (source,) = write(tmp_path / "m.gguf", tensors, [("comfy.gguf.orig_shape.conv.weight", [16, 16, 3], Kind.ARRAY)])
    assert run("quantize", source, target, "Q8_0").status == 0
    found = qdequant.open(target)["conv.weight"]
    assert found.shape == (16, 16, 3)
    assert found.data.tobytes() == quantize(dequantize(*tensors["conv.weight"]), Type.Q8_0).tobytes()


def test_a_video_model_keeps_its_ends_and_their_shapes(run, tmp_path, target):
    kept = weights({"text_embedding.0.weight": (2, 32), "blocks.0.norm3.weight": (32,)})
    kept |= weights({"patch_embedding.weight": (2, 2, 1, 2, 32), "head.modulation": (1, 2, 32)}, Type.F32)
    (source,) = write(tmp_path / "m.gguf", kept | weights({"blocks.0.ffn.2.weight": (2, 32)}), architecture="wan")
    status, _, err = run("quantize", source, target, "Q4_0")
    before, after = tensors_of(source), tensors_of(target)
    assert (status, err, after["blocks.0.ffn.2.weight"].tensor_type) == (0, "", Type.Q4_1)
    for name, (data, qtype) in kept.items():
        assert (after[name].tensor_type, after[name].data.tobytes()) == (qtype, data.tobytes())
        assert list(after[name].shape) == list(before[name].shape)


@pytest.mark.usefixtures("no_kernels")
def test_warnings_about_comfyui(run, tmp_path, target):
    tensors = weights({"patch_embedding.bias": (2,), "blocks.0.ffn.0.weight": (2, 256), "ragged.weight": (2, 32)})
    (source,) = write(tmp_path / "m.gguf", tensors, architecture="wan")
    assert run("quantize", source, target, "IQ3_S").err.replace("qdequant: warning: ", "").splitlines() == [
        "rows are not whole blocks of IQ3_S in 'ragged.weight', so the type falls back to F16",
        "ComfyUI-GGUF decodes IQ3_S on the CPU at every step, which is very slow",
        "the source lacks 'patch_embedding.weight': run ComfyUI-GGUF's fix_5d_tensors.py on the output to add it",
    ]


@pytest.mark.usefixtures("no_kernels")
@pytest.mark.parametrize("mix", ["BF16", "Q8_0"])
def test_a_projectors_kernels_and_transposed_matrix_keep_their_types(run, tmp_path, target, mix):
    shapes = {"mm.0.weight": (2, 2, 2, 2), "mm.input_projection.weight": (2, 32), "v.blk.0.ffn_up.weight": (2, 32)}
    (source,) = write(tmp_path / "m.gguf", weights(shapes, Type.F16), architecture="clip")
    assert run("quantize", source, target, mix).status == 0
    assert [tensor.tensor_type.name for tensor in tensors_of(target).values()] == ["F16", "F16", mix]


def test_a_shape_that_only_a_later_shard_states_is_kept(run, tmp_path, target):
    for number, name in enumerate(("a.weight", "b.weight")):
        keys = {"split.no": number, "split.count": 2, f"comfy.gguf.orig_shape.{name}": [4, 16]}
        qdequant.save(shard := tmp_path / f"m-0000{number + 1}-of-00002.gguf", {name: np.ones((2, 32), "f2")}, keys)
    assert run("quantize", shard, target, "Q8_0").status == 0
    assert [tensor.shape for tensor in qdequant.open(target).values()] == [(4, 16)] * 2


def test_a_quantized_source_gets_a_warning_and_what_fits_is_copied(run, tmp_path, target):
    tensors = weights({"a.weight": (2, 32)}, Type.Q5_0) | weights(
        {"b.weight": (2, 32), "no.weight": (2, 0, 32)}, Type.Q8_0
    )
    status, _, err = run("quantize", write(tmp_path / "m.gguf", tensors)[0], target, "Q8_0")
    assert (status, err.count("\n")) == (0, 1)
    assert "warning: the source is already quantized, in Q5_0, Q8_0" in err
    assert (
        tensors_of(target)["a.weight"].data.tobytes() == quantize(dequantize(*tensors["a.weight"]), Type.Q8_0).tobytes()
    )
    assert tensors_of(target)["b.weight"].data.tobytes() == tensors["b.weight"][0].tobytes()


def test_other_warnings(run, tmp_path, source, target):
    imatrix = write_imatrix(tmp_path / "i", {"a.weight": np.ones(64, np.float32)})
    status, _, err = run("quantize", source, target, "Q3_K_S", "--imatrix", imatrix, "--tensor-type", "\033|norm=F16")
    assert status == 0
    assert [line.removeprefix("qdequant: warning: ") for line in err.splitlines()] == [
        r"the pattern '\x1b|norm' matches no tensor that is quantized",
        "rows are not whole blocks of Q3_K in 'a.weight' and 2 more, so the type falls back to Q4_0",
        "the importance matrix has no entry for 'b.weight' and 1 more",
    ]


def test_a_name_that_llama_quantize_reads_otherwise_gets_a_warning(run, source, target):
    assert "llama-quantize means by it, say Q3_K_M" in run("quantize", source, target, "q3_k")[2]


def test_two_bits_without_importance_get_a_warning(run, tmp_path, target):
    status, _, err = run("quantize", write(tmp_path / "m.gguf", weights({"a.weight": (2, 256)}))[0], target, "Q2_K_S")
    assert (status, tensors_of(target)["a.weight"].tensor_type) == (0, Type.Q2_K)
    assert "Q2_K will lose much without an importance matrix" in err


@pytest.fixture
def no_kernels(monkeypatch):
    """Only the header is written."""
    monkeypatch.setattr(pipeline, "_start", lambda *_: lambda: (np.zeros(0, np.uint8), pipeline.SquaredError()))


@pytest.mark.usefixtures("no_kernels")
@pytest.mark.parametrize("zeroed", ["in_sum2", "counts"])
@pytest.mark.parametrize(
    ("name", "rows", "warning"),
    [
        ("b.weight", slice(0), ""),
        ("a.weight", slice(None), "IQ2_XXS will lose much without an importance matrix, in 'a.weight'\n"),
        ("b.weight", slice(None), "IQ2_XXS will lose much without an importance matrix, in 'b.weight'\n"),
        ("b.weight", slice(1, 3), "no data for 2 of the experts in 'b.weight'\n"),
    ],
    ids=["none", "a matrix", "a stack", "two experts"],
)
def test_zeros_in_an_imatrix_do_not_silence_the_warning(run, tmp_path, target, zeroed, name, rows, warning):
    (source,) = write(tmp_path / "m.gguf", weights({"a.weight": (2, 256), "b.weight": (4, 2, 256)}))
    rng, entries = np.random.default_rng(0), {}
    for each, count in ("a.weight", 1), ("b.weight", 4):
        entries |= {f"{each}.in_sum2": rng.random((count, 256), "f4"), f"{each}.counts": np.ones((count, 1), "f4")}
    entries[f"{name}.{zeroed}"][rows] = 0
    qdequant.save(tmp_path / "i", entries)
    status, _, err = run("quantize", source, target, "IQ2_XXS", "--imatrix", tmp_path / "i")
    assert (status, bool(err)) == (0, bool(warning))
    assert err.endswith(warning)
    assert (f"only zeros for {name!r}" in err) == (rows == slice(None))


def test_an_imatrix_of_zeros_gives_the_file_that_none_gives(run, tmp_path, target):
    """With importance, this mix would give ffn_down fewer bits, and no layer would get the guess."""
    shapes = {"blk.0.ffn_down.weight": (4, 32), "blk.0.attn_v.weight": (4, 32)}
    (source,) = write(tmp_path / "m.gguf", weights(shapes))
    imatrix = write_imatrix(tmp_path / "i", dict.fromkeys(shapes, np.zeros(32, np.float32)))
    assert "only zeros for 'blk.0.ffn_down" in run("quantize", source, target, "IQ3_XXS", "--imatrix", imatrix).err
    assert run("quantize", source, tmp_path / "none.gguf", "IQ3_XXS").status == 0
    assert target.read_bytes() == (tmp_path / "none.gguf").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["IQ1_S"], "Q4_K_M, .* found 'IQ1_S'"),
        (["Q8_0", "--tensor-type", "q4_0"], "expected PATTERN=TYPE, found 'q4_0'"),
        (["Q8_0", "--tensor-type", "a=Q4_K_M"], "after =, found 'Q4_K_M'"),
        (["Q8_0", "--tensor-type", "*.weight=Q4_0"], r"expected a regular expression, found '\*.weight'"),
    ],
)
def test_bad_usage(run, source, target, arguments, message):
    status, _, err = run("quantize", source, target, *arguments)
    assert status == 2
    assert re.search(message, err)


@pytest.mark.parametrize(
    ("importance", "cause"),
    [
        ({"other.weight": np.ones(64)}, "made for another model: expected entries for tensors such as 'a.weight'"),
        ({"c.weight": np.ones(64)}, "tensor 'c.weight' of shape (2, 5, 64) needs 128 values, found 64"),
        ({"c.weight": np.full((2, 64), np.nan)}, "must be finite"),
    ],
)
def test_an_imatrix_that_does_not_fit_is_refused_before_any_work(run, source, target, monkeypatch, importance, cause):
    monkeypatch.delattr(pipeline, "_start")
    imatrix = write_imatrix(target.with_name("i"), {name: values.astype("f4") for name, values in importance.items()})
    run("quantize", source, target, "Q4_0", "--imatrix", imatrix).assert_failed(cause)


def test_other_refusals_before_any_work(run, source, target, monkeypatch):
    monkeypatch.delattr(pipeline, "_start")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: (10**9, 10**9, 99))
    run("quantize", source, target, "Q8_0").assert_failed("bytes are needed, 99 are free")
    run("quantize", calibrated.IMATRICES["gguf"], target, "Q8_0").assert_failed("nothing to quantize")
    source.write_bytes(with_unknown_type())
    run("quantize", source, target, "Q8_0").assert_failed("unknown ggml type id 99")
    assert list(source.parent.iterdir()) == [source]


def test_no_input_is_ever_replaced_but_an_earlier_output_is(run, tmp_path, target):
    shards = write(tmp_path / "m.gguf", weights(), split_max_tensors=3)
    imatrix = write_imatrix(tmp_path / "i", {"a.weight": np.ones(64, np.float32)})
    contents = [path.read_bytes() for path in (*shards, imatrix)]
    (tmp_path / "soft").symlink_to(shards[1])
    (tmp_path / "hard").hardlink_to(shards[0])
    for path in (*shards, imatrix, tmp_path / "soft", tmp_path / "hard"):
        run("quantize", shards[0], path, "Q8_0", "--imatrix", imatrix).assert_failed("would replace the input")
    assert [path.read_bytes() for path in (*shards, imatrix)] == contents
    for qtype in (Type.F32, Type.Q8_0):
        assert run("quantize", shards[0], target, qtype.name).status == 0
        assert tensors_of(target)["a.weight"].tensor_type == qtype


@pytest.mark.usefixtures("small_slabs")
@pytest.mark.parametrize(
    ("name", "stored", "mix", "place"),
    [
        ("a.weight", Type.F32, "Q8_0", "4, 0:32"),
        ("a_norm.weight", Type.F32, "Q8_0", "4, 9"),
        ("a.weight", Type.F16, "F32", "4, 9"),
        ("a.weight", Type.BF16, "BF16", "4, 9"),
    ],
)
def test_a_value_that_is_not_finite_is_named(run, tmp_path, target, name, stored, mix, place):
    values = np.ones((7, 32), np.float32)
    values[4, 9] = np.nan
    (source,) = write(tmp_path / "m.gguf", {name: (quantize(values, stored), stored)} | weights({"b.weight": (2, 32)}))
    run("quantize", source, target, mix).assert_failed(f"must be finite, found NaN or Inf in '{name}'[{place}]")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("format", [each for each in FORMATS if "int" not in getattr(each, "dtype_name", "")], ids=str)
def test_a_copied_tensor_of_any_type_must_be_finite(run, tmp_path, target, monkeypatch, format):
    monkeypatch.setattr(writer, "SLAB_BYTES", 3 * format.block_bytes)
    blocks = reference.random_blocks(format, 20_000 // format.block_values + 400, np.random.default_rng(0))
    blocks = blocks.reshape(-1, format.block_bytes)
    are_finite = np.isfinite(reference.dequantize(blocks, format)).reshape(len(blocks), -1).all(axis=1)
    data, bad = blocks[are_finite][:6], blocks[~are_finite][:1]
    if format.name == "F64":  # whose finite values may pass float32's range, and are copied all the same
        data[0], bad = np.array([[1e300], [np.nan]]).view(np.uint8)

    def quantize_file():
        copied = qdequant.Tensor(data, format.qtype, (3, 2 * format.block_values))
        qdequant.save(tmp_path / "m.gguf", {"copied": copied, "a.weight": np.ones((2, 32), np.float16)})
        return run("quantize", tmp_path / "m.gguf", target, "F16")

    assert quantize_file().status == 0
    assert qdequant.open(target)["copied"].data.tobytes() == data.tobytes()
    if format.name != "NVFP4":  # in which ggml decodes every byte to a number
        data[4:] = bad
        columns = f"0:{format.block_values}" if format.block_values > 1 else "0"
        quantize_file().assert_failed(f"must be finite, found NaN or Inf in 'copied'[2, {columns}]")


@pytest.mark.parametrize("scale", [np.nan, np.inf])
def test_a_matrix_that_already_has_its_type_must_be_finite(run, tmp_path, target, scale):
    tensors = weights({"a.weight": (40, 64)}, Type.Q8_0)
    tensors["a.weight"][0][37, 34:36] = np.array([scale], np.float16).view(np.uint8)
    (source,) = write(tmp_path / "m.gguf", tensors)
    status, _, err = run("quantize", source, target, "Q8_0")
    assert (status, list(tmp_path.iterdir())) == (1, [source])
    assert "found NaN or Inf in 'a.weight'[37, 32:64]" in err


def test_a_scalar_must_be_finite(run, tmp_path, target):
    qdequant.save(tmp_path / "m.gguf", {"gain": np.float32("inf"), "a.weight": np.ones((2, 32), np.float16)})
    run("quantize", tmp_path / "m.gguf", target, "F16").assert_failed("found NaN or Inf in 'gain'")


def fill_the_disk(source):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("stage", "mishap", "status", "message"),
    [
        ("_write", fill_the_disk, 1, "out.gguf: not written: No space left"),
        ("_start", lambda source: os.truncate(source, 100), 1, "truncated since it was opened"),
        ("_start", lambda source: signal.raise_signal(signal.SIGINT), 130, ""),
        ("_start", lambda source: signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None), 143, ""),
    ],
    ids=["full disk", "input truncated", "interrupted", "terminated"],
)
def test_a_failure_midway_leaves_the_old_output_and_nothing_else(
    run, source, target, monkeypatch, stage, mishap, status, message
):
    def with_mishap(*arguments):
        if next(calls) == 3:
            mishap(source)
        return function(*arguments)

    function, calls = getattr(pipeline, stage), iter(range(100))
    monkeypatch.setattr(pipeline, stage, with_mishap)
    target.write_bytes(b"old")
    result = run("quantize", source, target, "Q8_0")
    assert (result.status, target.read_bytes()) == (status, b"old")
    assert message in result.err
    assert set(target.parent.iterdir()) == {source, target}


@pytest.mark.usefixtures("small_slabs")
def test_reading_runs_ahead_of_a_stalled_disk_but_not_far(run, source, target, monkeypatch):
    def counted_start(*arguments):
        was_stalled.append(not is_awaited.is_set())
        return start(*arguments)

    def watched_ahead(items):
        for item in ahead(items):
            is_awaited.set()
            yield item

    def stalled_write(*arguments):
        assert is_awaited.wait(60)
        return write(*arguments)

    start, ahead, write = pipeline._start, pipeline._ahead, pipeline._write
    was_stalled, is_awaited = [], threading.Event()
    for name, stand_in in ("_start", counted_start), ("_ahead", watched_ahead), ("_write", stalled_write):
        monkeypatch.setattr(pipeline, name, stand_in)
    assert run("quantize", source, target, "Q8_0").status == 0
    assert sum(was_stalled) == pipeline._SLABS_UNDER_WAY < len(was_stalled)


@pytest.fixture
def eager_collector():
    """The emulator's launches leave cycles, and when those are collected would depend on the tests that ran before."""
    thresholds = gc.get_threshold()
    gc.freeze()
    gc.collect()
    gc.set_threshold(50, 1, 1)
    yield
    gc.set_threshold(*thresholds)
    gc.unfreeze()


@pytest.mark.usefixtures("eager_collector")
def test_memory_does_not_grow_with_a_tensor(run, tmp_path, target, monkeypatch):
    monkeypatch.setattr(writer, "SLAB_BYTES", 2**16)
    peaks = []
    for rows in (64, 64, 256):  # the first loads the kernels
        (source,) = write(tmp_path / "m.gguf", weights({"a.weight": (rows, 1024), "copied": (rows, 4096)}, Type.F32))
        tracemalloc.start()
        assert run("quantize", source, target, "F16").status == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 2**19


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_sources_pages_do_not_become_resident(tmp_path, target):
    tensors = weights({"a.weight": (128, 1024), "copied": (1024, 1024)}, Type.F32)
    (source,) = write(tmp_path / "m.gguf", tensors)
    model = read_model(source)

    def resident_kib():
        return int(
            re.search(rf"{re.escape(str(source))}\n.*?Rss: +(\d+)", Path("/proc/self/smaps").read_text(), re.S)[1]
        )

    before = resident_kib()
    pipeline.execute(make_plan(model, MIXES["F16"], (), None), str(target), progress=False)
    assert resident_kib() == before


def test_a_terminal_gets_a_progress_bar(run, source, target, monkeypatch):
    monkeypatch.setattr(type(sys.stderr), "isatty", lambda self: True)
    assert "100%" in run("quantize", source, target, "Q8_0").err


@pytest.mark.gpu
def test_large_slabs_through_the_staging_buffers(run, tmp_path, target, monkeypatch):
    """Many are under way at once, so a buffer that was reused too early would show."""
    monkeypatch.setattr(writer, "SLAB_BYTES", 2**23)
    tensors = weights({"a.weight": (9000, 4096), "b.weight": (24, 256, 1024)})
    assert run("quantize", write(tmp_path / "m.gguf", tensors)[0], target, "Q8_0").status == 0
    for name, found in tensors_of(target).items():
        assert np.array_equal(found.data, quantize(dequantize(*tensors[name]), Type.Q8_0))
