"""Tensors whose room in the file is not the size of their type."""

import struct

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import qdequant
from tests.files.builders import assert_values, entry, packed, packed_bytes, random_tensor, raw, small_model, write

GOOD = random_tensor(Type.Q8_0, (4, 64))
GOOD_ENTRY = (4, 64), Type.Q8_0, GOOD[0]
USES = (qdequant.dequantize, qdequant.Tensor.to_device, lambda tensor: tensor[0])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def noise(count):
    return np.random.default_rng(count).bytes(count)


def assert_withheld(path, name, error, cause):
    for use in USES:
        with pytest.raises(error, match=cause):
            use(qdequant.open(path)[name])
    with pytest.raises(error, match=cause):
        qdequant.load(path, name)


def assert_all_withheld(path):
    for name in qdequant.open(path):
        assert_withheld(path, name, qdequant.FormatError, r"model\.gguf: damaged: .* any tensor may be shifted")


@pytest.mark.parametrize("place", ["first", "last", "last, not padded"])
@pytest.mark.parametrize(
    ("type_id", "expected", "found"),
    [(43, 3840, 120 * 33), (41, 540, 30 * 50), (42, 1080, 30 * 34), (4, 2040, 120 * 20), (9, 4320, 120 * 40)],
)
def test_a_forks_type_is_unknown_and_the_rest_works(path, place, type_id, expected, found):
    tensors = [("odd", ((15, 256), type_id, noise(found))), ("good", GOOD_ENTRY)]
    path.write_bytes(packed(dict(tensors if place == "first" else tensors[::-1]), pad_last=place == "last"))
    room = found if place == "last, not padded" else found + -found % 32
    assert_withheld(path, "odd", qdequant.UnsupportedTypeError, f"'odd'.* id {type_id},.* {expected} bytes.* {room} ")
    file = qdequant.open(path)
    assert (file["odd"].qtype.name, file["odd"].shape) == (f"unknown({type_id})", (15, 256))
    assert_values(file["good"], *GOOD)


def test_a_forks_rows_need_not_be_whole_blocks_of_ggmls_type(path):
    path.write_bytes(packed({"odd": ((2, 96), 41, noise(84)), "good": GOOD_ENTRY}))
    assert_withheld(path, "odd", qdequant.UnsupportedTypeError, "id 41 .* not whole Q1_0 blocks")
    assert_values(qdequant.open(path)["good"], *GOOD)


def test_padding_does_not_hide_a_forks_small_tensor(path):
    tensors = {"small": ((128,), 42, noise(34)), "large": ((64, 128), 42, noise(64 * 34)), "good": GOOD_ENTRY}
    path.write_bytes(packed(tensors))
    assert_withheld(path, "small", qdequant.UnsupportedTypeError, "'small' may be of a fork's type, since .*'large'")


def test_a_forks_tensor_that_ends_in_zeros(path):
    path.write_bytes(packed({"odd": ((32, 32), 43, noise(1000) + bytes(56)), "good": GOOD_ENTRY}))
    assert_withheld(path, "odd", qdequant.UnsupportedTypeError, "1024 bytes, .* 1056 ")


def test_a_tensor_that_clearly_fits_works_beside_a_misfit_of_its_id(path):
    data, qtype = random_tensor(Type.MXFP4, (15, 256))
    path.write_bytes(packed({"odd": ((15, 256), qtype, noise(2400)), "good": ((15, 256), qtype, data)}))
    assert_values(qdequant.open(path)["good"], data, qtype)


def test_bytes_gained_are_not_blamed_on_a_fork_without_whole_blocks(path):
    path.write_bytes(packed({"good": GOOD_ENTRY, "last": ((64, 256), Type.MXFP4, noise(8704))}) + noise(400))
    assert_all_withheld(path)


@pytest.mark.parametrize("blocks", [-3, -1, 1, 3])
@pytest.mark.parametrize(("type_id", "nbytes"), [(39, 136), (35, 66), (42, 72), (43, 256)])
def test_whole_blocks_gained_or_lost_are_not_blamed_on_an_unheard_of_fork(path, type_id, nbytes, blocks):
    content = packed({"a": ((512,), Type.F32, noise(2048)), "last": ((64, 256), type_id, noise(64 * nbytes))})
    path.write_bytes(content[: 600 + 64 * blocks] + content[600:])
    with pytest.raises(qdequant.FormatError, match="may be shifted" if blocks > 0 else "truncated.* unless its type"):
        qdequant.dequantize(qdequant.open(path)["a"])


@pytest.mark.parametrize("type_id", [39, 41, 42])
def test_earlier_tensors_vouch_for_a_forks_last_one(path, type_id):
    with_row_scales = (32, 1024), type_id, noise(32 * (256 + 2))
    path.write_bytes(packed({"good": GOOD_ENTRY, "inner": with_row_scales, "last": with_row_scales}))
    assert_withheld(path, "last", qdequant.UnsupportedTypeError, f"id {type_id},.* 8256 ")
    assert_values(qdequant.open(path)["good"], *GOOD)


def test_the_last_tensor_changed_to_f16_and_ending_in_zeros(path):
    path.write_bytes(packed({"good": GOOD_ENTRY, "changed": ((256,), Type.F16, noise(512) + bytes(512))}))
    assert_withheld(path, "changed", qdequant.UnsupportedTypeError, "512 bytes, .* 1024 ")


def test_many_zeros_after_a_small_tensor_are_no_forks_blocks(path):
    data, qtype = random_tensor(Type.MXFP4, (1, 256))
    path.write_bytes(packed({"last": ((1, 256), qtype, data)}) + bytes(4096))
    assert_values(qdequant.open(path)["last"], data, qtype)


def test_a_cut_file_is_not_taken_for_a_forks_where_other_tensors_fit_the_id(path):
    path.write_bytes(packed({"a": ((64, 128), 42, noise(64 * 36)), "b": ((64, 128), 42, noise(64 * 34))}))
    with pytest.raises(qdequant.FormatError, match="truncated: 128 bytes are missing"):
        qdequant.open(path)


@pytest.mark.parametrize("content", [noise(1024), noise(512) + bytes(512)], ids=["random", "ending in zeros"])
def test_f32_changed_to_f16(path, content):
    path.write_bytes(packed({"changed": ((256,), Type.F16, content), "good": GOOD_ENTRY}))
    assert_withheld(path, "changed", qdequant.UnsupportedTypeError, "id 1, .* 512 bytes, .* 1024 ")
    assert_values(qdequant.open(path)["good"], *GOOD)


def test_the_last_tensor_changed_to_f16(path):
    path.write_bytes(packed({"good": GOOD_ENTRY, "changed": ((256,), Type.F16, noise(1024))}))
    assert_all_withheld(path)


def test_a_shape_that_has_lost_a_row(path):
    path.write_bytes(packed({"changed": ((12, 100), Type.F32, noise(13 * 400)), "good": GOOD_ENTRY}))
    assert_withheld(path, "changed", qdequant.UnsupportedTypeError, "4800 bytes, .* 5216 ")


@pytest.mark.parametrize("doubled", [1, 32, 400, 512])
def test_bytes_doubled(path, doubled):
    path.write_bytes(packed({"a": ((512,), Type.F32, noise(2048)), "b": ((8,), Type.F32, noise(32))}))
    content = path.read_bytes()
    path.write_bytes(content[: 600 + doubled] + content[600:])
    assert_all_withheld(path)


@pytest.mark.parametrize(
    "tensors",
    [
        {"a": GOOD_ENTRY, "b": GOOD_ENTRY, "c": GOOD_ENTRY},
        {"a": ((64,), Type.F32, noise(128) + bytes(128)), "b": ((64,), Type.F32, bytes(256))},
        {"a": GOOD_ENTRY, "b": ((4, 256), Type.MXFP4, noise(544)), "c": ((8,), Type.F32, noise(32))},
    ],
    ids=["random", "ending in zeros", "as if of a fork"],
)
def test_a_tensor_count_lowered_by_one(path, tensors):
    content = packed(tensors)
    path.write_bytes(content[:8] + struct.pack("<Q", len(tensors) - 1) + content[16:])
    assert_all_withheld(path)


@pytest.mark.parametrize("tail", [bytes(1), bytes(32), bytes(2**18), raw()], ids=["1", "32", "many", "a second file"])
def test_harmless_bytes_after_the_last_tensor(path, tail):
    write(path, small_model())
    path.write_bytes(path.read_bytes() + tail)
    found = {name: packed_bytes(tensor) for name, tensor in qdequant.open(path).items()}
    assert found == {name: data.tobytes() for name, (data, _) in small_model().items()}


def test_padding_may_hold_anything(path):
    data = noise(64)
    path.write_bytes(raw(entries=[entry("a", (3,)), entry("b", (5,), offset=32)], data=data))
    assert [packed_bytes(tensor) for tensor in qdequant.open(path).values()] == [data[:12], data[32:52]]


def test_an_empty_tensor_after_one_that_is_not_padded(path):
    path.write_bytes(raw(entries=[entry("a", (3,)), entry("empty", (0,), offset=32)], data=noise(12)))
    assert [packed_bytes(tensor) for tensor in qdequant.load(path).values()] == [noise(12), b""]
