"""Which of a model's products take 8 bits, and what that does to its results. Few rows count as many here."""

import re
import uuid

import gguf
import numpy as np
import pytest

from qdequant.formats import FORMATS
from qdequant.models import precompile
from qdequant.models.engine.runner import Runner
from qdequant.models.layers.linear import Linear
from qdequant.models.layers.precision import allows_int8
from qdequant.models.layers.products import Product
from qdequant.ops.linear.int8 import plan as int8_plan
from tests.models.poison import poisoned_scratch
from tests.models.samples import SAMPLES, TOKENS
from tests.support import ON_GPU, assert_same_bits, relative_error, to_host

FEWEST_ROWS = 12
PROMPT = TOKENS[:40]
FLOAT16_ERROR, INT8_ERROR = 5e-3, 5e-2


@pytest.fixture(autouse=True)
def few_rows_are_many(monkeypatch):
    for name in "_FEWEST_ROWS_WITH_WGMMA", "_FEWEST_ROWS_WITH_MMA":
        monkeypatch.setattr(int8_plan, name, FEWEST_ROWS)
    monkeypatch.setattr(int8_plan, "_FEWEST_WEIGHTS", 0)


def packed(values, name="Q4_0"):
    qtype = gguf.GGMLQuantizationType[name]
    return gguf.quants.quantize(values, qtype), qtype


@pytest.fixture
def open_packed(open_sample):
    """With its matrices in Q4_0, but for those in `types`. Without a precision, it has their values in float32."""

    def open_packed(name, precision=None, types=None, **options):
        tensors = {}
        for key, values in SAMPLES[name].tensors().items():
            if key.endswith(".weight") and values.ndim > 1 and values.shape[-1] % 32 == 0:
                own = packed(values, (types or {}).get(key.split(".")[-2], "Q4_0"))
                tensors[key] = own if precision else gguf.quants.dequantize(*own)
        return open_sample(name, tensors=tensors, prompt_precision=precision or "float16", speculate=None, **options)

    return open_packed


@pytest.fixture
def rounded(monkeypatch):
    """The weight's layout and the rows, for each product that has been launched in 8 bits."""
    found, usual = [], Product.__call__

    def watched(product, rows, *arguments):
        for part in product._plan(rows)[0]:
            if part.product.slabs:
                first, count = part.problem.first_row, part.problem.rows
                found.append((part.problem.layout, range(first, first + count)))
        usual(product, rows, *arguments)

    monkeypatch.setattr(Product, "__call__", watched)
    monkeypatch.setattr(Runner, "record_ahead", lambda runner: False)
    return found


def reply(model, prompt=PROMPT):
    return model.submit(prompt, max_tokens=2, temperature=0, logprobs=5).result()


def first_logprobs(model):
    return np.array(sorted(reply(model).top_logprobs[0].values()))


@pytest.mark.parametrize("name", ["llama", "gemma3", *ON_GPU * ["llama-biases", "qwen2", "qwen3", "qwen35"]])
def test_logits_in_int8_are_near_those_of_the_values(name, open_packed):
    expected = to_host(open_packed(name).logits(PROMPT))
    with poisoned_scratch():
        assert FLOAT16_ERROR < relative_error(to_host(open_packed(name, "int8").logits(PROMPT)), expected) < INT8_ERROR


@pytest.mark.parametrize("name", ["llama-experts", *ON_GPU * ["qwen3moe", "qwen35moe", "gpt-oss"]])
def test_so_are_most_rows_with_experts(name, open_packed, rounded):
    """In the others, a router's near tie has gone the other way."""
    found, expected = (to_host(open_packed(name, precision).logits(PROMPT)) for precision in ("int8", None))
    assert FLOAT16_ERROR < np.quantile(list(map(relative_error, found, expected)), 0.7) < INT8_ERROR
    experts = {layout.shape[0] for layout, _ in rounded if len(layout.shape) == 3}
    assert len(experts) == 1


@pytest.mark.parametrize(("precision", "types"), [("auto", {"Q4_0"}), ("int8", {"Q4_0", "Q4_1"})])
def test_auto_leaves_out_experts_and_nothing_rounds_a_router(precision, types, open_packed, rounded):
    experts = dict.fromkeys(("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"), "Q4_1")
    reply(open_packed("llama-experts", precision, experts | {"ffn_gate_inp": "Q5_0"}))
    assert {layout.format.name for layout, _ in rounded} == types


@pytest.mark.parametrize(("precision", "dtypes"), [("auto", {"bfloat16"}), ("float16", {"float32"})])
def test_experts_of_a_fine_type_also_pass_on_bfloat16(precision, dtypes, open_packed, monkeypatch):
    found, usual = set(), Product.__call__

    def watched(product, rows, *arguments):
        found.update(part.picks_dtype for part in product._plan(rows)[0] if part.combine and rows.tokens >= len(PROMPT))
        usual(product, rows, *arguments)

    monkeypatch.setattr(Product, "__call__", watched)
    monkeypatch.setattr(Runner, "record_ahead", lambda runner: False)
    open_packed("llama-experts", precision, {"ffn_down_exps": "Q8_0"}).complete([PROMPT], max_tokens=1)
    assert found == dtypes


def test_auto_rounds_prompts_but_not_logits_or_scores(open_packed, rounded):
    auto, exact = open_packed("llama", "auto"), open_packed("llama", "float16")
    scores = exact.score([(PROMPT[:-3], PROMPT[-3:])])[0]  # first, while no state is kept
    expected = first_logprobs(exact), to_host(exact.logits(PROMPT)), scores
    assert not rounded
    assert 0 < np.abs(first_logprobs(auto) - expected[0]).max() < 0.2
    assert rounded
    rounded.clear()
    assert_same_bits(to_host(auto.logits(PROMPT)), expected[1])
    assert_same_bits(auto.score([(PROMPT[:-3], PROMPT[-3:])])[0], expected[2])  # though the prompt's state is kept
    assert not rounded


def test_a_steps_padding_changes_no_bit(open_packed):
    model = open_packed("llama", "int8")
    with poisoned_scratch():
        poisoned = to_host(model.logits(TOKENS[:17]))
    model.logits(TOKENS[20:52])
    assert_same_bits(to_host(model.logits(TOKENS[:17])), poisoned)


def test_a_short_prompt_keeps_float16(open_packed, rounded):
    reply(open_packed("llama", "int8"), PROMPT[: FEWEST_ROWS - 1])
    assert not rounded


@pytest.mark.parametrize(("precision", "types"), [("auto", {"Q4_0"}), ("int8", {"Q4_0", "Q8_0"})])
def test_auto_leaves_out_fine_types_and_nothing_rounds_the_head(precision, types, open_packed, rounded):
    reply(open_packed("qwen2", precision, {"attn_v": "Q8_0", "attn_output": "F16", "output": "Q4_1"}))
    assert {layout.format.name for layout, _ in rounded} == types


def test_auto_takes_the_types_of_4_and_5_bits():
    taken = {format.name for format in FORMATS if allows_int8("auto", format)}
    assert taken == {format.name for format in FORMATS if re.search(r"(Q|FP)[45]", format.name)}


@pytest.mark.parametrize(("precision", "kept"), [("auto", {"blk.0.ffn_down.weight"}), ("int8", set())])
def test_auto_leaves_out_the_down_projections_of_the_first_eighth(precision, kept, open_sample, monkeypatch):
    own, linears, usual = SAMPLES["llama"].tensors(), [], Linear.__init__
    monkeypatch.setattr(
        Linear, "__init__", lambda self, *args, **options: usual(self, *args, **options) or linears.append(self)
    )
    monkeypatch.setattr(precompile, "_product_texts", lambda kernels, shapes: [])
    monkeypatch.setattr(precompile, "writers_digest", uuid.uuid4)  # so that its note misleads no other load
    first = {name: packed(values) if values.ndim > 1 else values for name, values in own.items() if "blk.0." in name}
    tensors = {name.replace("0", str(number)): values for number in range(8) for name, values in first.items()}
    open_sample("llama", metadata={"llama.block_count": 8}, tensors=tensors, prompt_precision=precision)
    assert {linear.names[0] for linear in linears if not linear._spec.allows_int8} == {"output.weight", *kept}


@pytest.mark.parametrize(("precision", "is_rounded"), [("auto", False), ("int8", True)])
def test_auto_leaves_out_recurrent_layers(precision, is_rounded, open_packed, rounded):
    reply(open_packed("qwen35", precision, {"attn_gate": "Q4_1", "ssm_out": "Q4_1"}))
    assert {layout.format.name for layout, _ in rounded} == {"Q4_0", *["Q4_1"] * is_rounded}


def test_a_row_that_decodes_beside_a_prompt_keeps_float16(open_packed, rounded, monkeypatch):
    planned, texts = set(), Product.texts
    monkeypatch.setattr(Product, "texts", lambda product, rows: planned.add(rows) or texts(product, rows))
    monkeypatch.setattr(precompile, "writers_digest", uuid.uuid4)  # so that no earlier load has left its note
    model, options = open_packed("llama", "int8"), {"max_tokens": 300 if ON_GPU else 6, "temperature": 0, "logprobs": 0}
    at_load, alone = set(planned), model.submit(TOKENS[:3], **options).result()
    deltas = iter(request := model.submit(TOKENS[:3], **options))
    next(deltas)
    model.complete([TOKENS[10:70]], max_tokens=1)
    assert {rows.start for _, rows in rounded} - {0}, "a step had both"
    assert planned <= at_load, "no request waits for a compiler"
    np.testing.assert_allclose(request.result().logprobs[:30], alone.logprobs[:30], atol=5e-3)


@pytest.mark.parametrize("precision", ["INT8", "bfloat16", None])
def test_another_precision_is_refused(precision, open_sample):
    with pytest.raises(ValueError, match=f"prompt_precision must be one of 'auto', 'int8', .*found {precision!r}"):
        open_sample("llama", prompt_precision=precision)
