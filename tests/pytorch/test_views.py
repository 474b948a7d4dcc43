"""A view of a `Packed` has the values, the strides and the offset of the dense one, and the same storage around it."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import Parameter
from torch.nn.functional import linear

from tests.pytorch.twins import assert_same, error, random, twins

SHAPES = [(6, 64), (6, 40), (3, 2, 32), (2, 3, 40), (8, 12), (4, 4, 8)]
VIEWS = [
    "w",
    "w[2:5]",
    "w[-1]",
    "w[1::3]",
    "w[8:]",
    "w.chunk(2)[1].detach()",
    "Parameter(w[2:], requires_grad=False)",
    "w[2:].T",
    "w[1::2][1:, 3:].T[2:]",
    "w[2:].view(torch.int16)[1:]",
    "torch._neg_view(w[2:])",
    "torch.view_as_complex(w[2:].view(-1, 2)).conj()",
    "w.unflatten(0, (2, 4)).transpose(0, 1)",
    "w.unflatten(0, (2, 4)).transpose(0, 1).clone()",
    "w.unflatten(0, (2, 4)).transpose(0, 1).to(copy=True)[1:]",
    "w.unflatten(0, (2, 4)).transpose(0, 1) * 2",
    "w.unflatten(0, (2, 2, 2)).contiguous(memory_format=torch.channels_last)",
]
READS_OF_THE_STORAGE = [
    "view.as_strided((3, 5), (7, 2), 11)",
    "view.as_strided((2, 64), (128, 1), 0)",
    "view.as_strided((1, 64), (64, 1))",
    "view.as_strided((2, 64), (64, 1), 64)[1].as_strided((9,), (3,))",
    "view.as_strided(view.shape, view.stride(), view.storage_offset())",
    "view.as_strided((2, 64), (64, 1), 1024)",
    "torch.as_strided_copy(view, (3, 5), (7, 2), 11)",
    "torch.as_strided_scatter(view, view.new_ones(2, 3), (2, 3), (64, 2), 130)",
    "view.view(-1)",
]


def geometry(tensor):
    """Strides that lead to no second value mean nothing."""
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return (tensor.storage_offset(), strides, tensor.is_contiguous()) if tensor.numel() else None


def assert_alike(found, expected):
    assert geometry(found) == geometry(expected)
    assert_same(found, expected)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("width", [64, 50], ids=["whole", "padded"])
@pytest.mark.parametrize("expression", VIEWS)
def test_what_reads_the_storage(expression, width, mode):
    pair = twins((8, width))
    with mode():
        found, expected = (eval(expression, globals(), {"w": w}) for w in pair)
        assert_alike(found, expected)
        for read in READS_OF_THE_STORAGE:
            try:
                result = eval(read, globals(), {"view": expected})
            except RuntimeError:
                with pytest.raises(RuntimeError):
                    eval(read, globals(), {"view": found})
            else:
                assert_alike(eval(read, globals(), {"view": found}), result)


@settings(max_examples=100)
@given(st.data(), st.sampled_from(SHAPES), st.booleans())
def test_any_chain_of_views(data, shape, flat):
    pair = twins(shape, flat=flat and math.prod(shape) % 32 == 0)
    for _ in range(data.draw(st.integers(1, 3))):
        sizes = pair[1].shape
        axis, other = (data.draw(st.integers(0, len(sizes) - 1)) for _ in range(2))
        start, step = data.draw(st.integers(0, sizes[axis])), data.draw(st.integers(1, 3))
        cut = (*[slice(None)] * axis, slice(start, None, step))
        views = [
            lambda w, cut=cut: w[cut],
            lambda w, axis=axis, other=other: w.transpose(axis, other),
            lambda w, axis=axis: w.flatten(axis),
            lambda w, axis=axis: w.unsqueeze(axis),
            lambda w, axis=axis: torch.cat([w, w], axis),
            torch.clone,
        ]
        pair = list(map(data.draw(st.sampled_from(views)), pair))
    assert_alike(*pair)
    stored = pair[1].untyped_storage().nbytes() // pair[1].itemsize
    assert_same(*(w.as_strided((stored,), (1,), 0) for w in pair))


def test_another_tensor_may_be_set_within_the_storage():
    assert_alike(*(w.new_empty(0).set_(w[2:4], 3, (4,), (50,)) for w in twins((8, 64))))


def test_an_empty_view_may_start_past_the_end():
    assert_same(*(w[::3][1::3] for w in twins((3, 64))))


def test_a_view_decodes_only_its_own_values(decodings):
    assert_same(*(w[2][::2].T[3:] for w in twins((4, 6, 64))))
    assert decodings == [(3, 64)]


def test_a_view_keeps_its_storage_when_the_weight_is_given_other_values():
    (weight, dense), (other, _) = twins((8, 64)), twins((8, 64), seed=1)
    view = weight[2:4]
    weight.data = other
    assert_same(view.as_strided((5,), (3,), 0), dense.as_strided((5,), (3,), 0))


def test_compiled_code_reads_the_storage_of_its_own_views_only():
    weight, dense = twins((8, 64))

    def read(view):
        return view.as_strided((3, 5), (64, 2), 7) + view.T.as_strided((3, 5), (64, 2))

    assert_same(torch.compile(lambda w: read(w[2:5]), backend="aot_eager", fullgraph=True)(weight), read(dense[2:5]))
    for cut in lambda w: w[2:5], lambda w: w[2:5].T:
        assert_alike(view := torch.compile(cut, backend="aot_eager", fullgraph=True)(weight), cut(dense))
        with pytest.raises(RuntimeError, match="as_strided needs the whole packed weight"):
            read(view)


@pytest.mark.parametrize("step", [1, 2])
def test_parameters_cut_from_one_weight_share_a_compilation(step):
    (weight, dense), x = twins((3, 8, 64)), random(3, 64)
    compiled = torch.compile(lambda w: linear(x, w) + x @ w.T, backend="aot_eager", fullgraph=True)
    for index, stance in (1, "default"), (0, "fail_on_recompile"), (2, "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            assert error(compiled(Parameter(weight[index, ::step])), 2 * linear(x, dense[index, ::step])) < 2e-3
