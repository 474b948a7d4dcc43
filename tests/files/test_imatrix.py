import struct

import gguf
import numpy as np
import pytest

import qdequant
from qdequant.files.imatrix import read_imatrix
from tests.quantizer.calibrated import IMATRICES

ONES = np.ones((2, 4), np.float32)


def legacy(values, calls=2):
    return struct.pack("<ii1sii", 1, 1, b"w", calls, len(values)) + np.array(values, "<f4").tobytes()


@pytest.mark.parametrize("form", IMATRICES)
def test_both_forms_give_the_mean_squares(form, tmp_path):
    (path := tmp_path / "no suffix").write_bytes(IMATRICES[form].read_bytes())
    imatrix = read_imatrix(str(path))
    recorded = {tensor.name: tensor.data for tensor in gguf.GGUFReader(IMATRICES["gguf"]).tensors}
    assert (len(imatrix.entries), imatrix.dataset, imatrix.chunks) == (len(recorded) // 2, "text.txt", 3)
    assert 0 in recorded["blk.0.ffn_up_exps.weight.counts"]
    for name in imatrix.entries:
        sums, counts = recorded[f"{name}.in_sum2"], recorded[f"{name}.counts"]
        expected = np.where(counts > 0, sums / np.maximum(counts, 1), 1)
        np.testing.assert_allclose(imatrix.importance(name), expected.reshape(-1), rtol=1e-6)
        assert imatrix.experts_without_data(name, sums.shape[-1]) == np.count_nonzero(counts == 0)


@pytest.mark.parametrize(("calls", "expected"), [(2, [1, 0]), (0, [2, 0])])
def test_the_oldest_files_end_after_their_entries(tmp_path, calls, expected):
    (path := tmp_path / "old.dat").write_bytes(legacy([2, 0], calls))
    imatrix = read_imatrix(str(path))
    assert (imatrix.importance("w").tolist(), imatrix.dataset, imatrix.chunks) == (expected, None, 0)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "the file is empty"),
        (b"Some calibration text", "not an importance matrix: expected GGUF or a count of entries, found b'Some'"),
        (b"version https://git-lfs", "not an importance matrix: it is a Git LFS pointer"),
        (legacy([1, 2])[:-3], "at least 3 bytes are missing; .* inside entry 1 of 1"),
        (legacy([1]) + b"\1", "inside the name of the dataset"),
        (legacy([]), "entry 1 of 1 has no values"),
        (legacy([1, np.nan]), "'w' must be finite and not negative, found nan"),
        (legacy([1, -2]), "found -2"),
        ({"w": ONES}, r"expected tensors named \*.in_sum2, found none"),
        ({"w.in_sum2": ONES}, "lacks the tensor 'w.counts'"),
        ({"w.in_sum2": ONES, "w.counts": ONES[0]}, r"a count for each row of sums, found 4 for the shape \(2, 4\)"),
        ({"w.in_sum2": ONES.astype("f2"), "w.counts": ONES[:, 0]}, "must be F32, found F16"),
        ({"w.in_sum2": ONES, "w.counts": ONES[:, 0] * np.inf}, "found inf"),
    ],
)
def test_bad_files(tmp_path, content, message):
    path = tmp_path / "imatrix"
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        qdequant.save(path, content)
    with pytest.raises(qdequant.FormatError, match=message):
        read_imatrix(str(path)).importance("w")
