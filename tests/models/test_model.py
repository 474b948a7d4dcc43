"""`generate` through the real decoder, and the checks of every call."""

import copy
import gc
import subprocess
import sys

import numpy as np
import pytest

import qdequant
from tests.models import samples
from tests.models.bigram import generated
from tests.models.samples import SAMPLES, TOKENS, VOCABULARY, recorded_logits
from tests.support import ON_GPU, ROOT, stall, to_device, to_host


def assert_greedy(model, prompt, tokens, slack=0.02):
    """By the logits of a prompt, which are held to llama.cpp's. Rounding may break a near tie either way."""
    logits = to_host(model.logits(prompt + tokens[:-1]))[len(prompt) - 1 :]
    shortfalls = logits.max(axis=1) - logits[range(len(tokens)), tokens]
    assert shortfalls.max() < slack * logits.std()


@pytest.mark.parametrize("name", SAMPLES if ON_GPU else ["qwen35"])
def test_a_batch_with_a_shared_prefix_takes_the_likeliest_tokens(name, open_sample):
    model, prompts, count = open_sample(name), [TOKENS[:36], TOKENS[:33], TOKENS[:3]], 300 if ON_GPU else 3
    for prompt, tokens in zip(prompts, generated(model, prompts, max_tokens=count), strict=True):
        assert (len(tokens), tokens[0]) == (count, recorded_logits(name)[len(prompt) - 1].argmax())
        if not SAMPLES[name].settings.get("expert_count"):  # where rounding may also change a pick
            assert_greedy(model, prompt, tokens)


def test_weights_that_are_not_finite_raise(open_sample):
    model = open_sample("llama", tensors={"blk.1.ffn_norm.weight": np.full(64, np.nan, np.float32)})
    with pytest.raises(FloatingPointError, match="prompt 0 are not finite"):
        generated(model, [[1]], max_tokens=2)


def test_a_model_outlives_its_file_and_takes_arrays_of_ids(tmp_path):
    with qdequant.open(path := samples.write("llama", tmp_path / "model.gguf")) as file:
        model = qdequant.Model(file)
    path.write_bytes(b"")
    assert generated(model, to_device([TOKENS[:2]]), max_tokens=1) == [[recorded_logits("llama")[1].argmax()]]
    assert model.logits([]).shape == (0, VOCABULARY)


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    with qdequant.Model(samples.write("llama", tmp_path_factory.mktemp("small") / "model.gguf"), capacity=300) as model:
        yield model


@pytest.mark.parametrize(
    ("prompts", "options", "error", "message"),
    [
        ("text", {}, TypeError, "a list of texts or of lists of ids, found str"),
        ([1, 2], {}, TypeError, "prompt 0 must be a list of token ids, found int"),
        (["text"], {}, ValueError, "no vocabulary"),
        (np.array([1, 2]), {}, TypeError, "prompt 0 must be a list of token ids, found int"),
        ([[1], []], {}, ValueError, "prompt 1 must have a token"),
        ([[1], [VOCABULARY]], {}, ValueError, "prompt 1 .* 95, found 96"),
        ([[-1]], {}, ValueError, "found -1"),
        ([[1.0]], {}, TypeError, "prompt 0"),
        ([[1] * 512], {}, ValueError, "at most 511 tokens for the model's context length of 512, found 512"),
        ([[1] * 300], {}, ValueError, "capacity of 300, found 300"),
        ([[1]], {"max_tokens": -1}, ValueError, "max_tokens"),
        ([[1]], {"temperature": -1}, ValueError, "temperature"),
        ([[1]], {"temperature": float("nan")}, ValueError, "temperature"),
        ([[1]], {"top_k": 0}, ValueError, "top_k"),
        ([[1]], {"top_p": 1.5}, ValueError, "top_p"),
        ([[1]], {"seed": "1"}, TypeError, "seed"),
        ([[1]], {"stop": "\n"}, TypeError, "stop must be a list of token ids"),
        ([[1]], {"stop": [VOCABULARY]}, ValueError, "stop .* found 96"),
    ],
)
def test_generate_checks_its_arguments_at_the_call(prompts, options, error, message, small_model):
    with pytest.raises(error, match=message):
        small_model.generate(prompts, **options)


def test_logits_checks_its_tokens(open_sample):
    model = open_sample("llama")
    with pytest.raises(ValueError, match="context length of 512, found 513"):
        model.logits([1] * 513)
    with pytest.raises(ValueError, match="found 96"):
        model.logits(np.array([VOCABULARY]))


def test_yarn_lengthens_the_context_for_a_caller_who_gives_the_capacity(open_sample):
    with pytest.raises(ValueError, match="capacity of 512, found 600"):
        open_sample("qwen3").generate([[1] * 600])
    with pytest.raises(ValueError, match="context length of 1536, found 1600"):
        open_sample("qwen3", capacity=2000).generate([[1] * 1600])


def test_a_model_that_does_not_fit_says_what_to_change(open_sample, backend, monkeypatch):
    def fail(*arguments):
        raise MemoryError("out of memory")

    monkeypatch.setattr(backend.memory, "upload_all", fail)
    with pytest.raises(MemoryError, match=r"\.gguf: out of memory.*smaller capacity"):
        open_sample("llama")
    monkeypatch.setattr("qdequant.models.loader.StateStore", lambda *arguments, **widths: fail())
    with pytest.raises(MemoryError, match="does not fit with capacity=512 and max_sequences=16"):
        open_sample("llama")


@pytest.mark.parametrize("side", ["k_bits", "v_bits"])
def test_each_width_reaches_its_own_side_of_the_cache(side, open_sample):
    with pytest.raises(ValueError, match=f"^{side}.* found 9"):
        open_sample("llama", **{side: 9})


@pytest.mark.parametrize("name", ["torch", "torch._dynamo"])
def test_a_model_runs_while_another_thread_is_importing_torch(name, tmp_path):
    (package := tmp_path / name.replace(".", "/")).mkdir(parents=True)
    (tmp_path / "torch/__init__.py").write_text("class cuda: is_initialized = bool")
    (package / "__init__.py").write_text("import __main__; __main__.half_way()")
    script = f"""
import sys, qdequant
model = qdequant.Model(sys.argv[1], max_sequences=1)
half_way = lambda: print(model.complete([[{TOKENS[0]}]], max_tokens=1)[0].tokens)
sys.path.insert(0, sys.argv[2])
import {name}
"""
    command = [sys.executable, "-c", script, samples.write("llama", tmp_path / "model.gguf"), tmp_path]
    assert subprocess.check_output(command, cwd=ROOT, text=True) == f"[{recorded_logits('llama')[0].argmax()}]\n"


def test_a_model_cannot_be_copied(open_sample):
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(open_sample("llama"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen35", "gemma3"])
def test_prompts_that_wait_or_are_evicted_continue_rightly(name, open_sample):
    model, rng = open_sample(name, capacity=500, max_sequences=5), np.random.default_rng(0)
    prompts = [TOKENS * int(rng.integers(3)) + rng.integers(VOCABULARY, size=n).tolist() for n in range(1, 120, 9)]
    for prompt, tokens in zip(prompts, generated(model, prompts, max_tokens=200), strict=True):
        assert len(tokens) == 200
        assert_greedy(model, prompt, tokens)


@pytest.mark.gpu
def test_an_iterator_may_move_between_streams(open_sample, backend):
    model, found = open_sample("llama", prefix_cache=False), []
    expected, tokens = list(model.generate([TOKENS], max_tokens=6)), model.generate([TOKENS], max_tokens=6)
    for turn in range(6):
        with backend.xp.cuda.Stream(non_blocking=True):
            if turn == 2:
                stall()
            found.append(next(tokens))
    assert found == expected


@pytest.mark.gpu
def test_short_steps_launch_no_layer_but_by_their_graphs(open_sample, monkeypatch):
    model = open_sample("qwen35moe", prefix_cache=False)
    expected = list(model.generate([TOKENS], max_tokens=9))
    monkeypatch.setattr("qdequant.models.engine.runner.Runner._launch", None)
    assert list(model.generate([TOKENS], max_tokens=9)) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen35moe", "gemma3"])
def test_memory_does_not_grow_from_call_to_call_and_returns_with_the_model(name, open_sample, backend):
    def used_bytes():
        backend.xp.cuda.Device().synchronize()
        to_device([0])  # which lets go of what earlier copies held
        return backend.xp.get_default_memory_pool().used_bytes()

    def work(model, shift):
        generated(model, [TOKENS[shift:] * count for count in (1, 2, 5)], max_tokens=20)
        model.logits(TOKENS[shift:])
        return used_bytes()

    gc.collect()
    before, model = used_bytes(), open_sample(name)
    sizes = list(map(work, [model] * 24, [*range(8)] * 3))
    assert max(sizes[16:]) <= max(sizes[:16])
    del model
    assert used_bytes() <= before
