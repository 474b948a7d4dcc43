"""The core's calls on torch tensors mislead neither autograd nor the compiler."""

import warnings

import pytest
import torch

import qdequant
from tests.kvcache.model import Mirror
from tests.kvcache.variants import USUAL
from tests.pytorch.twins import DEVICE, error, random, twins


@pytest.fixture
def weight():
    packed, dense = twins((8, 64))
    return qdequant.Tensor(packed.packed_bytes, packed.qtype, packed.shape), dense


def test_a_lost_gradient_gets_a_warning(weight):
    tensor, _ = weight
    x, bias = random(3, 64, requires_grad=True), random(8, requires_grad=True)
    for name, call in [
        ("x", lambda: qdequant.linear(x, tensor)),
        ("bias", lambda: qdequant.linear(x.detach(), tensor, bias=bias)),
        ("out", lambda: qdequant.linear(x.detach(), tensor, out=bias.repeat(3, 1))),
        ("the packed data", lambda: qdequant.dequantize(x, "F32")),
        ("x", lambda: qdequant.quantize(x, "Q8_0")),
        ("x", lambda: qdequant.quantize(x.cpu(), "Q8_0")),
    ]:
        with pytest.warns(UserWarning, match=f"^{name} requires a gradient.*qdequant.torch") as caught:
            call()
        assert [warning.filename for warning in caught] == [__file__]
        with torch.no_grad(), warnings.catch_warnings(action="error"):
            call()


def test_out_bumps_the_version(weight):
    tensor, dense = weight
    parameter = torch.nn.Parameter(random(8, 64))
    loss = parameter.square().sum()
    with warnings.catch_warnings(action="error"):
        qdequant.dequantize(tensor, out=parameter)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert torch.equal(qdequant.dequantize(tensor, out=random(8, 64)), dense)


def test_compiled_code_breaks_its_graph_at_each_call(weight):
    (tensor, dense), mirror, graphs = weight, Mirror(**USUAL), []
    mirror.new(3)

    def function(x, q):
        y = qdequant.linear(x.sin(), tensor[2:], out=x.new_empty(len(x), 6))
        values = qdequant.dequantize(qdequant.quantize(qdequant.Tensor(y.cos(), "F32"), "F16"), out=torch.empty_like(y))
        return values.exp(), mirror.cache.attend(0, q, out=torch.empty_like(q))

    compiled = torch.compile(function, backend=lambda graph, inputs: graphs.append(graph) or graph)
    for rows in 3, 4:
        x, q = random(rows, 64) / 16, mirror.queries(2)
        found, attended = compiled(x, torch.from_numpy(q).to(DEVICE))
        assert error(found, (x.sin() @ dense[2:].T).cos().exp()) < 2e-3
        mirror.check_output(q, attended.cpu().numpy())
    targets = {str(node.target) for graph in graphs for node in graph.graph.nodes if node.op.startswith("call")}
    assert {"sin", "cos", "exp"} <= targets
    assert not any("numpy" in target for target in targets)


def test_compiled_code_makes_and_frees_sequences():
    mirror = Mirror(**USUAL)
    cache, parent = mirror.cache, mirror.new(70)
    free_pages = cache.free_pages

    @torch.compile(backend="eager")
    def function(x):
        made = [cache.new_sequence(), cache.fork(parent, 5), cache.restore(cache.export(parent))]
        lengths = [cache.length(seq) for seq in made]
        for seq in made:
            cache.free(seq)
        return x.sin(), lengths

    for _ in range(2):
        assert function(random(3))[1] == [0, 5, 70]
        assert cache.free_pages == free_pages
