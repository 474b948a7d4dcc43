"""A model under load: no step waits for a compiler, and memory stays flat."""

import functools
import gc
import mmap
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from qdequant import emulator
from qdequant.device import get_backend, sources
from qdequant.models import precompile
from qdequant.models.engine.request import EngineRequest
from qdequant.models.engine.runner import Runner
from qdequant.models.engine.shapes import MAX_HEAD_ROWS, MAX_STEP_ROWS, sizes_up_to
from tests.models.test_state import ROUNDING, ask, random_tokens
from tests.support import ON_GPU, planning_anew, to_device

THREADS = 8


@pytest.fixture
def kernel_texts(backend, monkeypatch):
    """All the PTX and CUDA C++ that the driver is given from now on, even if an earlier test has loaded it."""

    def spy(real, text):
        texts.add(text)
        return real(text)

    texts = set()
    for name in [name for name in dir(backend.driver) if name.startswith(("load_", "compile_"))]:
        monkeypatch.setattr(backend.driver, name, functools.partial(spy, getattr(backend.driver, name)))
    sources._shared_modules.clear()
    with planning_anew():
        yield texts


@pytest.mark.parametrize("name", ["qwen35moe_mtp", *ON_GPU * ["gemma3", "gpt-oss", "llama"]])
def test_every_kernel_of_every_step_is_compiled_at_load(name, open_sample, kernel_texts, backend, monkeypatch):
    if not ON_GPU:  # only the launches matter, and without them every sample is token 0
        monkeypatch.setattr(emulator.Module, "launch", lambda *arguments: None)
        monkeypatch.setattr(backend.memory, "allocate", np.zeros)
    monkeypatch.setattr(precompile, "writers_digest", uuid.uuid4)  # so that no earlier load has left its note
    slots, metadata = 20, {f"{name.removesuffix('_mtp')}.context_length": 2 * MAX_STEP_ROWS}
    speculate = "mtp" if name.endswith("_mtp") else "ngram"
    model = open_sample(name, metadata=metadata, max_sequences=slots, k_bits=8, v_bits=8, speculate=speculate)
    at_load = set(kernel_texts)
    for length in [*sizes_up_to(MAX_STEP_ROWS), MAX_STEP_ROWS + 100]:
        model.logits(random_tokens(length))
    for most in range(1, slots + 1):
        model.complete([random_tokens(n % 3 + 1) for n in range(most)], max_tokens=3, temperature=1, repeat_penalty=2)
    model.complete([random_tokens(90) + random_tokens(n * n) for n in range(2 * slots)], max_tokens=9, logprobs=5)
    for length in 3, 50, MAX_HEAD_ROWS + 9, 1500:
        model.score([([1], random_tokens(length))])
    assert at_load
    assert [text[:300] for text in kernel_texts - at_load] == []


def test_only_a_load_that_has_compiled_all_products_spares_the_next_one_listing_them(open_sample, monkeypatch):
    def texts(kernels, shapes):
        listed.append(shapes.head_sizes)
        return ["broken"] if len(listed) == 1 else []

    def compile_ptx(text):
        assert text != "broken"

    listed, digest = [], uuid.uuid4()
    monkeypatch.setattr(precompile, "writers_digest", lambda: digest)
    monkeypatch.setattr(precompile, "_product_texts", texts)
    monkeypatch.setattr(get_backend().driver, "compile_ptx", compile_ptx)
    with pytest.raises(AssertionError):
        open_sample("llama", max_sequences=1, speculate=None)
    for slots in 1, 1, 2:
        open_sample("llama", max_sequences=slots, speculate=None)
    assert [2 in sizes for sizes in listed] == [False, False, True]


def test_an_idle_model_records_the_graphs_that_requests_will_need(open_sample, monkeypatch):
    def record_ahead(runner, real=Runner.record_ahead):
        return real(runner) or finished.set()

    finished = threading.Event()
    monkeypatch.setattr(Runner, "record_ahead", record_ahead)
    model = open_sample("llama", capacity=16, max_sequences=2)
    assert finished.wait(120)
    monkeypatch.setattr(Runner, "_launch", None)
    assert [len(reply.tokens) for reply in model.complete([[1], [2, 3]], max_tokens=2)] == [2, 2]


class Traffic:
    """Requests of many lengths and options. Most share a prefix, and some are cancelled or dropped."""

    def __init__(self, model, num_prompts, longest_reply):
        self.model, self.longest_reply = model, longest_reply
        self.prompts = [random_tokens(n % 4 * 50) + random_tokens(n * 5 + 1) for n in range(num_prompts)]
        self.lone = [ask(model, prompt, longest_reply) for prompt in self.prompts]

    def run(self, count, seed):
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(self._run_thread, [count // THREADS] * THREADS, np.random.default_rng(seed).spawn(THREADS)))
        ask(self.model, [1])  # after which the engine has seen every cancel

    def _run_thread(self, count, random):
        for first in range(0, count, 5):
            for finish in [self._start(random) for _ in range(first, min(first + 5, count))]:
                finish()

    def _start(self, random):
        """Submits a request, and gives what checks it."""
        index, most, kind = random.integers([0, 1, 0], [len(self.prompts), self.longest_reply + 1, 8]).tolist()
        if kind < 3:
            request = self.model.submit(self.prompts[index], max_tokens=most)
            return lambda: self._check_greedy(request, most, self.lone[index])
        prompt = self.prompts[index][: random.integers(1, 300)] + random.integers(90, size=index).tolist()
        options = [
            {"top_k": 9, "min_p": 0.1},
            {"repeat_penalty": 1.2, "logprobs": 3},
            {"logit_bias": {3: 4}, "stop": [3]},
        ]
        request = self.model.submit(prompt, max_tokens=most, temperature=1, **options[kind % 3])
        if kind == 3:
            return lambda: next(request)

        def finish():
            if kind == 4:
                request.cancel()
            tokens, result = [token for delta in request for token in delta.tokens], request.result()
            assert tokens == result.tokens
            assert (result.finish_reason == "length") == (len(tokens) == most)

        return finish

    @staticmethod
    def _check_greedy(request, most, lone):
        tokens = request.result().tokens
        assert len(tokens) == most
        for token, alone, logprobs in zip(tokens, lone.tokens, lone.top_logprobs, strict=False):
            if token != alone:
                assert logprobs[alone] - logprobs[token] < 4 * ROUNDING
                return


def host_memory():
    """Python's objects, and the resident bytes."""
    gc.collect()
    return sys.getallocatedblocks(), int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


@pytest.mark.gpu
@pytest.mark.skipif(sys.platform != "linux", reason="reads the resident size from /proc")
def test_ten_thousand_mixed_requests_from_eight_threads_leave_memory_flat(open_sample, backend):
    def device_memory():
        backend.xp.cuda.Device().synchronize()
        to_device([0])  # which lets go of what earlier copies held
        return backend.xp.get_default_memory_pool().used_bytes()

    model = open_sample("qwen35", capacity=2000, max_sequences=32, k_bits=8, v_bits=8)
    traffic, sizes, count = Traffic(model, num_prompts=24, longest_reply=8), [], 1000
    for seed in range(10):
        traffic.run(count, seed)
        sizes.append([device_memory(), *host_memory()])
    # A leak shows in every round, and the graph for a rare shape of step only in one.
    device_bytes, objects, host_bytes = np.median(np.diff(sizes, axis=0), axis=0)
    assert (device_bytes <= 0, objects < count / 2, host_bytes < 2**21) == (True,) * 3, sizes
    assert sum(type(each) is EngineRequest for each in gc.get_objects()) < 100
