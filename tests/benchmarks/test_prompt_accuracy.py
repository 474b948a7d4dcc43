"""The simulation of int8 prompts, against integer arithmetic and transformers' llama."""

import gguf
import numpy as np
import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from benchmarks import int8_simulation, prompt_accuracy  # noqa: E402
from benchmarks.int8_simulation import Batch, Checkpoint, Linear, Rounding, compare, forward  # noqa: E402
from benchmarks.prompt_accuracy import measure, policy, save  # noqa: E402
from benchmarks.record import Record  # noqa: E402

HEADS, KV_HEADS, LAYERS, PROMPT = 4, 2, 2, 9
BATCH = Batch(np.random.default_rng(0).integers(0, 50, (3, 14)), PROMPT)


def integer_product(x, weight):
    """Of all rows but the first, which is zeros. By butterflies, with sums in int64."""

    def codes(matrix):
        blocks = np.pad(matrix.astype(np.float64), ((0, 0), (0, -matrix.shape[1] % 128))).reshape(-1, 128)
        blocks *= [(-1) ** f"{i & (i >> 1):b}".count("1") for i in range(128)]
        for bit in range(7):
            a, b = blocks.reshape(-1, 2, 1 << bit).swapaxes(0, 1)
            blocks = np.stack([a + b, a - b], axis=1)
        rows = blocks.reshape(len(matrix), -1)
        scales = abs(rows).max(axis=1, keepdims=True) / 127
        return np.rint(rows / scales).astype(np.int64), scales

    shares, sample = np.zeros(x.shape[1]), [x[(2 * i + 1) * ((len(x) + 1) // 2) // 128] for i in range(64)]
    for row in (sample := [row for row in sample if row.any()]):
        for step in (slice(at, at + 128) for at in range(0, len(row), 128)):
            shares[step] += abs(row[step]) / (abs(row[step]).sum() / 128) / len(sample)
    factors = np.sqrt(np.maximum(shares, 1))
    (a, a_scales), (b, b_scales) = codes(x[1:] / factors), codes(weight * factors)
    return a @ b.T * a_scales * b_scales.T / 128


def write_llama(path, quantized):
    """Writes a random model, and returns transformers' with the file's values."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": LAYERS}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=HEADS, num_key_value_heads=KV_HEADS)
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    writer, names = gguf.GGUFWriter(path, "llama"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, LAYERS)
    writer.add_block_count(LAYERS)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    for name, parameter in model.named_parameters():
        values = parameter.normal_(parameter.ndim == 1, 0.15).numpy()
        kind = "F32" if values.ndim == 1 or not quantized else "Q8_0" if "down" in name else "Q4_0"
        data = gguf.quantize(values, qtype := gguf.GGMLQuantizationType[kind])
        values[:] = gguf.dequantize(data, qtype)
        if "q_proj" in name or "k_proj" in name:  # GGUF interleaves the halves of a head
            data = data.reshape(-1, 2, config.head_dim // 2, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), data, raw_dtype=qtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return model


def logits_of(oracle):
    return oracle(torch.from_numpy(BATCH.tokens)).logits[:, PROMPT - 1 : -1]


@pytest.fixture
def models(tmp_path):
    oracle = write_llama(tmp_path / "model.gguf", quantized=True)
    return Checkpoint(tmp_path / "model.gguf"), oracle


def test_a_product_rounds_the_chosen_rows_alone():
    rng = np.random.default_rng(1)
    x, weight = rng.standard_normal((1, 5, 200), np.float32), rng.standard_normal((7, 200), np.float32)
    x[0, 0] = 0
    y = Linear(weight)(x, range(3))[0]
    assert not y[0].any()
    np.testing.assert_allclose(y[1:3], integer_product(x[0, :3], weight), atol=1e-4)
    np.testing.assert_allclose(y[3:], x[0, 3:].astype(np.float64) @ weight.T, atol=1e-4)


@pytest.mark.parametrize("outliers", [0, 4])
def test_the_exact_model_is_transformers(models, outliers, monkeypatch):
    model, oracle = models
    monkeypatch.setattr(int8_simulation, "_MAX_ROWS", 30)
    (hidden,) = forward(model, [(BATCH, Rounding(outliers=outliers))])
    np.testing.assert_allclose(hidden @ model.head().T, logits_of(oracle), atol=1e-4)


@pytest.mark.parametrize(("first", "last"), [(0, 0), (1, 2)])
def test_only_the_prompt_takes_int8(models, first, last):
    model, oracle = models

    def round_prompt(module, inputs, output):
        rows = slice(first, PROMPT - last)
        x = inputs[0].numpy()[:, rows]
        output.numpy()[:, rows] = Linear(module.weight.numpy())(x, range(x.shape[1]))

    def round_intermediate(module, inputs):
        inputs[0][:, first : PROMPT - last] = inputs[0][:, first : PROMPT - last].bfloat16()

    for name, module in oracle.named_modules():
        if name.endswith("down_proj"):
            module.register_forward_pre_hook(round_intermediate)
        if name.endswith("_proj") and "down" not in name and not name.endswith("1.self_attn.o_proj"):
            module.register_forward_hook(round_prompt)
    chosen = policy(f"bits=4 except=output@-1: first_rows={first} last_rows={last}")
    _, hidden = forward(model, [(BATCH, Rounding(outliers=4)), (BATCH, chosen.rounding(model))])
    # A value near a tie may round the other way in float32, and move the rest of its sequence.
    assert np.median(abs(hidden @ model.head().T - logits_of(oracle).numpy())) < 4e-4


def test_scores_are_those_of_torch_distributions():
    rng = np.random.default_rng(2)
    a, b, head = (rng.standard_normal(shape, np.float32) for shape in [(2, 9, 3), (2, 9, 3), (5, 3)])
    p, q = (torch.distributions.Categorical(logits=torch.from_numpy(hidden @ head.T)) for hidden in (a, b))
    kl, same_top = compare(a, head, b, head)
    np.testing.assert_allclose(kl, torch.distributions.kl_divergence(p, q), atol=1e-5)
    np.testing.assert_array_equal(same_top, p.mode == q.mode)


def test_a_row_has_the_files_own_kl_and_is_not_computed_twice(models, tmp_path, monkeypatch):
    model, oracle = models
    original = write_llama(tmp_path / "source.gguf", quantized=False)
    case = model, Checkpoint(tmp_path / "source.gguf"), {"short": BATCH}, [policy("all"), policy("bits=3")], tmp_path
    row, exact = measure(*case)
    assert (row["% of weights"], row["prompt tokens"], row["scored tokens"]) == (100, 27, 15)
    assert row["short: KL"] > 0
    assert (exact["% of weights"], exact["short: KL"], exact["met"]) == (0, 0, "yes")
    p, q = (torch.distributions.Categorical(logits=logits_of(side)) for side in (original, oracle))
    own = torch.distributions.kl_divergence(p, q).mean().item()
    assert row["short: file's KL"] == pytest.approx(own, rel=1e-3)
    monkeypatch.delattr(prompt_accuracy, "forward")
    for _ in range(2):
        save(measure(*case)[0], "caption", tmp_path / "record.json")
    near = {key: pytest.approx(cell, rel=1e-4) if isinstance(cell, float) else cell for key, cell in row.items()}
    assert Record.load(tmp_path / "record.json").row("accuracy") == near


@pytest.mark.parametrize("text", ["colour=red", "except=router", "except=down@3", "last_rows=-1", "bits"])
def test_a_bad_policy_is_refused(text):
    with pytest.raises(ValueError, match=r"unknown|expected|required"):
        policy(text)
