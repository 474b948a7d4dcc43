"""The example in docs/examples, on a tiny random model, against a forward pass in NumPy."""

import itertools
import subprocess
import sys
from unittest.mock import Mock

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import llama
import qdequant
from benchmarks import model as benchmark
from generate import Tokenizer, main
from tests.files.builders import expected_values, write
from tests.support import ROOT, relative_error, to_host

WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD_DIM, LAYERS = 64, 96, 4, 2, 32, 2
ROPE_BASE, EPSILON = 500.0, 0.01

# Byte-level BPE spells a byte as itself if it is printable, and as a code point from 256 on if not.
PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
OTHERS = [byte for byte in range(256) if byte not in PRINTABLE]
BYTES = [chr(byte if byte in PRINTABLE else 256 + OTHERS.index(byte)) for byte in range(256)]
MERGES = ["h e", "Ġ t", "Ġt he", "1 2", "3 4", "12 34", "! Ã"]
TOKENS = [*BYTES, *(merge.replace(" ", "") for merge in MERGES), "cat", "<s>", "</s>", "<tool>"]
START, STOP = TOKENS.index("<s>"), TOKENS.index("</s>")
METADATA = {
    "llama.block_count": LAYERS,
    "llama.context_length": 64,
    "llama.embedding_length": WIDTH,
    "llama.attention.head_count": HEADS,
    "llama.attention.head_count_kv": KV_HEADS,
    "llama.attention.key_length": HEAD_DIM,
    "llama.attention.layer_norm_rms_epsilon": EPSILON,
    "llama.rope.freq_base": ROPE_BASE,
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "smollm",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.token_type": [*[1] * START, 3, 3, 4],  # normal, control and user-defined
    "tokenizer.ggml.merges": MERGES,
    "tokenizer.ggml.bos_token_id": START,
    "tokenizer.ggml.eos_token_id": STOP,
}
LAYER_SHAPES = {
    "attn_norm": (WIDTH,),
    "attn_q": (HEADS * HEAD_DIM, WIDTH),
    "attn_k": (KV_HEADS * HEAD_DIM, WIDTH),
    "attn_v": (KV_HEADS * HEAD_DIM, WIDTH),
    "attn_output": (WIDTH, HEADS * HEAD_DIM),
    "ffn_norm": (WIDTH,),
    "ffn_gate": (HIDDEN, WIDTH),
    "ffn_up": (HIDDEN, WIDTH),
    "ffn_down": (WIDTH, HIDDEN),
}
SHAPES = {
    "token_embd.weight": (len(TOKENS), WIDTH),
    "output_norm.weight": (WIDTH,),
    **{f"blk.{i}.{part}.weight": shape for i in range(LAYERS) for part, shape in LAYER_SHAPES.items()},
}
LLAMA3_SHAPES = {**SHAPES, "output.weight": (len(TOKENS), WIDTH), "rope_freqs.weight": (HEAD_DIM // 2,)}


def write_model(path, shapes=LLAMA3_SHAPES, metadata=None, architecture="llama"):
    """Returns the values that the file's tensors stand for."""
    rng, tensors = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        is_vector = len(shape) == 1
        drawn = rng.uniform(0.5, 1.5, shape) if is_vector else rng.normal(0, shape[-1] ** -0.5, shape)
        qtype = Type.F32 if is_vector else Type.Q4_0
        tensors[name] = gguf.quants.quantize(drawn.astype(np.float32), qtype), qtype
    stated = {key: value for key, value in (METADATA | (metadata or {})).items() if value is not None}
    keys = [(key, value, gguf.GGUFValueType.get_type(value)) for key, value in stated.items()]
    write(path, tensors, keys, architecture=architecture)
    return {name.removesuffix(".weight"): expected_values(*packed).astype(float) for name, packed in tensors.items()}


def expected_logits(weights, tokens):
    """The whole sequence at once, with no cache."""
    count = len(tokens)
    angles = np.outer(range(count), ROPE_BASE ** np.linspace(0, -1, HEAD_DIM // 2, endpoint=False))
    angles /= weights.get("rope_freqs", 1)

    def norm(x, name):
        return x * (np.mean(x**2, axis=1, keepdims=True) + EPSILON) ** -0.5 * weights[name]

    def heads(x, name):
        split = (x @ weights[name].T).reshape(count, -1, HEAD_DIM).swapaxes(0, 1)
        return split.repeat(HEADS // len(split), axis=0)

    def rope(x):
        even, odd, cos, sin = x[..., ::2], x[..., 1::2], np.cos(angles), np.sin(angles)
        return np.concatenate([even * cos - odd * sin, even * sin + odd * cos], axis=-1)

    x = weights["token_embd"][tokens]
    for block in (f"blk.{i}" for i in range(LAYERS)):
        q, k, v = (heads(norm(x, f"{block}.attn_norm"), f"{block}.attn_{side}") for side in "qkv")
        attention = np.tril(np.exp(rope(q) @ rope(k).swapaxes(1, 2) / np.sqrt(HEAD_DIM)))
        attended = attention / attention.sum(axis=-1, keepdims=True) @ v
        x = x + np.hstack(list(attended)) @ weights[f"{block}.attn_output"].T
        gate, up = (norm(x, f"{block}.ffn_norm") @ weights[f"{block}.ffn_{side}"].T for side in ("gate", "up"))
        x = x + (gate * (1 + np.tanh(gate / 2)) / 2 * up) @ weights[f"{block}.ffn_down"].T
    return norm(x, "output_norm") @ weights.get("output", weights["token_embd"]).T


def expected_continuation(weights, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(expected_logits(weights, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, len(TOKENS), count).tolist()


def ids(*tokens):
    return [TOKENS.index(token) for token in tokens]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("shapes", [SHAPES, LLAMA3_SHAPES], ids=["tied output", "own output and RoPE factors"])
def test_prompts_then_decode_steps_match_numpy(path, shapes):
    weights, model = write_model(path, shapes), llama.Llama(qdequant.open(path))
    cache = model.new_cache(capacity=512, k_bits=16, v_bits=16)
    long, short = cache.new_sequence(), cache.new_sequence()
    texts = {long: random_tokens(14), short: random_tokens(5, seed=1)}
    expected = {seq: expected_logits(weights, tokens) for seq, tokens in texts.items()}

    found = model.forward(cache, llama.plan(cache, {seq: tokens[:-3] for seq, tokens in texts.items()}))
    assert relative_error(to_host(found), np.vstack([logits[:-3] for logits in expected.values()])) < 5e-3
    graph = llama.Graph(model, cache)
    for i in range(-3, 0):
        found = graph.forward(llama.plan(cache, {seq: [tokens[i]] for seq, tokens in texts.items()}))
        assert relative_error(to_host(found), [logits[i] for logits in expected.values()]) < 5e-3


def test_generate_is_greedy_and_frees_its_sequence(path, monkeypatch):
    monkeypatch.setattr(llama, "PROMPT_STEP", 4)
    weights, model, prompt = write_model(path), llama.Llama(qdequant.open(path)), random_tokens(7)
    cache = model.new_cache(capacity=256, k_bits=16, v_bits=16)
    graph = llama.Graph(model, cache)
    for text in prompt, prompt[:2]:
        tokens = llama.generate(graph, text)
        assert list(itertools.islice(tokens, 3)) == expected_continuation(weights, text, 3)
        tokens.close()
        assert cache.free_pages == 1


def test_a_4_bit_cache_whose_ring_holds_the_text_stays_close_to_numpy(path):
    weights, model, tokens = write_model(path), llama.Llama(qdequant.open(path)), random_tokens(20)

    def error(recent):
        cache = model.new_cache(capacity=256, k_bits=4, v_bits=4, recent=recent)
        logits = model.forward(cache, llama.plan(cache, {cache.new_sequence(): tokens}))
        return relative_error(to_host(logits), expected_logits(weights, tokens))

    assert error(recent=32) < 0.02 < error(recent=0) < 0.25


@pytest.mark.parametrize(("bits", "steps"), [(8, [7, 1]), (4, [3, 3, 1, 1])])
def test_a_prompt_goes_in_steps_of_half_the_ring(path, monkeypatch, bits, steps):
    write_model(path)
    model, planner = llama.Llama(qdequant.open(path)), Mock(wraps=llama.plan)
    monkeypatch.setattr(llama, "plan", planner)
    cache = model.new_cache(capacity=256, k_bits=bits, v_bits=bits, recent=6)
    next(llama.generate(llama.Graph(model, cache), random_tokens(8)))
    assert [len(new) for call in planner.call_args_list for new in call.args[1].values()] == steps


def test_the_benchmark_cuts_a_text_into_chunks():
    plain, with_start = (Tokenizer(METADATA | {"tokenizer.ggml.add_bos_token": adds}) for adds in (False, True))
    assert benchmark.cut_text(plain, "abcdefg", 3) == [ids(*"abc"), ids(*"def")]
    assert benchmark.cut_text(with_start, "abcdefg", 3) == [ids("<s>", *"ab"), ids("<s>", *"de")]
    with pytest.raises(ValueError, match="at least 8 tokens, found 7"):
        benchmark.cut_text(plain, "abcdefg", 4)


def test_the_benchmark_scores_the_second_half_of_each_chunk(path):
    weights, model = write_model(path), llama.Llama(qdequant.open(path))
    chunks = [random_tokens(32), random_tokens(32, seed=1)]
    odds = np.exp([expected_logits(weights, chunk)[16:31] for chunk in chunks])
    chances = odds / odds.sum(axis=-1, keepdims=True)
    of_the_text = [chances[i, at, token] for i, chunk in enumerate(chunks) for at, token in enumerate(chunk[17:])]

    found = benchmark.log_probabilities(model, benchmark.REFERENCE, chunks)
    assert benchmark.perplexity(found, chunks) == pytest.approx(np.prod(of_the_text) ** (-1 / 30), rel=2e-3)
    from_uniform = np.log(len(TOKENS)) + (chances * np.log(chances)).sum(axis=-1).mean()
    uniform = llama.xp.full_like(found, -np.log(len(TOKENS)))
    assert benchmark.mean_kl(found, uniform) == pytest.approx(from_uniform, rel=5e-3)


@pytest.mark.gpu
def test_a_replay_leaves_later_arrays_alone(path):
    write_model(path)
    model = llama.Llama(qdequant.open(path))
    tokens = llama.generate(llama.Graph(model, model.new_cache(capacity=256, k_bits=16, v_bits=16)), [1])
    next(tokens)
    llama.xp.get_default_memory_pool().free_all_blocks()
    later = [llama.xp.zeros(WIDTH, np.float32) for _ in range(200)]
    next(tokens)
    assert not any(to_host(array).any() for array in later)


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("smollm", ids("c", "a", "t", "Ġthe", "Ġ", "1", "2", "3", "4", "</s>", "<tool>")),
        ("gpt-2", ids("c", "a", "t", "Ġthe", "Ġ", "1234", "</s>", "<tool>")),
        ("llama-bpe", ids("<s>", "cat", "Ġthe", "Ġ", "12", "3", "4", "</s>", "<tool>")),
    ],
)
def test_each_pre_tokenizer_cuts_in_its_own_way(pre, expected):
    assert Tokenizer(METADATA | {"tokenizer.ggml.pre": pre}).encode("cat the 1234</s><tool>") == expected


def test_the_file_decides_on_the_start_token():
    assert Tokenizer(METADATA | {"tokenizer.ggml.add_bos_token": True}).encode("he") == ids("<s>", "he")


def test_a_byte_without_a_token_is_refused():
    tokens = ["<unused>" if token == "~" else token for token in TOKENS]
    with pytest.raises(ValueError, match="cannot spell"):
        Tokenizer(METADATA | {"tokenizer.ggml.tokens": tokens}).encode("a~b")


@pytest.mark.parametrize(
    ("tokens", "pieces"),
    [
        (list("aé€🙂".encode()), ["a", "é", "€", "🙂"]),
        (ids("!Ã", "©"), ["!é"]),
        (ids("he", "!Ã"), ["he", "!"]),
        (ids("he", "</s>", "he"), ["he"]),
    ],
    ids=["split characters", "token across characters", "cut short", "stop token"],
)
def test_text_comes_in_whole_characters(tokens, pieces):
    assert list(Tokenizer(METADATA).stream(tokens)) == pieces


def test_the_script_prints_the_continuation_up_to_the_end_of_the_context(path):
    weights, tokenizer = write_model(path, metadata={"llama.context_length": 6}), Tokenizer(METADATA)
    expected = "".join(tokenizer.stream(expected_continuation(weights, ids("he", "Ġthe"), 4)))
    script = ROOT / "docs" / "examples" / "generate.py"
    command = [sys.executable, "-X", "utf8", script, path, "he the", "--k-bits", "16", "--v-bits", "16"]
    assert expected
    assert subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.decode() == expected + "\n"


def test_options_reach_the_cache_and_limit_the_text(path, monkeypatch, capsys):
    caches = []

    def repeat(graph, prompt):
        caches.append(graph.cache)
        return itertools.cycle(prompt)

    monkeypatch.setattr("llama.generate", repeat)
    write_model(path)
    main([str(path), "ab", "-n", "5", "--k-bits", "6", "--v-bits", "3", "--recent", "7", "--no-rotate"])
    assert capsys.readouterr().out == "ababa\n"
    assert [(cache.k_bits, cache.v_bits, cache.recent, cache.rotate) for cache in caches] == [(6, 3, 7, False)]


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        ({"architecture": "gemma"}, ["a"], "must be 'llama', found 'gemma'"),
        ({"metadata": {"tokenizer.ggml.model": "llama"}}, ["a"], "tokenizer must be 'gpt2'.*found 'llama'"),
        ({"metadata": {"tokenizer.ggml.pre": "tekken"}}, ["a"], "pre-tokenizer .* found 'tekken'"),
        ({"metadata": {"llama.rope.scaling.type": "yarn"}}, ["a"], "RoPE .* found 'yarn'"),
        ({"metadata": {"llama.rope.scaling.factor": 4.0}}, ["a"], "RoPE .* found 4.0"),
        ({"metadata": {"llama.rope.dimension_count": 16}}, ["a"], "RoPE .* must be 32, found 16"),
        ({"shapes": SHAPES | {"blk.0.attn_q.bias": (WIDTH,)}}, ["a"], "has no blk.0.attn_q.bias"),
        ({"metadata": {"llama.block_count": 3}}, ["a"], "lacks blk.2"),
        ({"metadata": {"llama.block_count": None}}, ["a"], "metadata lacks 'llama.block_count'"),
        ({}, [""], "1 to 63 tokens, found 0"),
        ({}, ["a" * 64], "1 to 63 tokens, found 64"),
        ({}, ["a", "--k-bits", "9"], "k_bits must be from 2 to 8"),
    ],
)
def test_refusals(path, capsys, model, arguments, message):
    write_model(path, **model)
    with pytest.raises(SystemExit, match=message):
        main([str(path), *arguments])
    assert capsys.readouterr().out == ""
