"""Whole evaluations on chunks of ids, against the logits that transformers and llama.cpp gave."""

import math
import weakref
from unittest import mock

import numpy as np
import pytest

import qdequant
from benchmarks import model as model_benchmark
from qdequant.device import get_backend
from qdequant.files.model import read_model
from qdequant.kvcache.model_cache import ModelCache
from qdequant.models.layers.products import Product
from qdequant.models.layerwise import matrices, settings, steps
from qdequant.models.layerwise import model as layerwise
from qdequant.models.layerwise.inputs import ChunkInputs
from qdequant.models.layerwise.model import LayerwiseModel
from qdequant.models.layerwise.settings import Settings
from qdequant.models.scoring.evaluation import Evaluation
from qdequant.ops.linear.int8 import plan as int8_plan
from tests.kvcache.variants import HOPPER
from tests.models import adapters, converted, samples
from tests.models.poison import poisoned_scratch
from tests.models.samples import SAMPLES, TOKENS, VOCABULARY
from tests.models.test_prompt_precision import packed
from tests.scoring import oracle
from tests.support import ON_GPU, pretending, to_host

FAMILIES = (*SAMPLES, *converted.NAMES) if ON_GPU else ("qwen35", "gemma4-sparse")


def load(path, chunks, **options):
    return LayerwiseModel(get_backend(), read_model(path), np.array(chunks, np.int32), Settings(**options), False)


def evaluate(path, chunks, base=None, **options):
    return Evaluation(load(path, chunks, **options), base and load(base, chunks)).run()


def random_chunks(count, context):
    return np.random.default_rng(0).integers(VOCABULARY, size=(count, context))


def scored(logits):
    return logits[..., logits.shape[-2] // 2 : -1, :]


def perplexity(logits, chunks):
    return math.exp(oracle.nll(scored(logits), np.array(chunks)[..., logits.shape[-2] // 2 + 1 :]).mean())


def model_logits(path, chunks):
    with qdequant.Model(path, k_bits=16, v_bits=16, speculate=None) as model:
        return np.stack([to_host(model.logits(chunk)) for chunk in chunks])


@pytest.fixture
def sample(tmp_path):
    return lambda name="llama", **changes: samples.write(name, tmp_path / f"{len([*tmp_path.iterdir()])}", **changes)


@pytest.fixture
def step_rows(monkeypatch):
    return lambda rows: monkeypatch.setattr(layerwise, "MAX_STEP_ROWS", rows)


@pytest.fixture
def planned(monkeypatch):
    """Gets a list for each step, with each sequence's rows, its length after them, and where its ring starts."""
    found, usual = [], ModelCache.plan_padded

    def watched(cache, counts, *arguments):
        usual(cache, counts, *arguments)
        found.append([(rows, cache.length(seq), cache.recent_start(seq)) for seq, rows in counts.items()])

    monkeypatch.setattr(ModelCache, "plan_padded", watched)
    return found


@pytest.mark.parametrize("name", FAMILIES)
@poisoned_scratch()
def test_chunks_longer_than_a_step_have_the_recorded_perplexity(name, sample, step_rows):
    """The second chunk takes over the first one's slot."""
    step_rows(16)
    path = sample(name) if name in SAMPLES else converted.FOLDER / f"{name}.gguf"
    logits = samples.recorded_logits(name) if name in SAMPLES else converted.transformers_logits(name)
    context = len(TOKENS) if ON_GPU else 21
    scores = evaluate(path, [TOKENS[:context]] * 2)
    assert scores.perplexity == pytest.approx(perplexity(logits[:context], TOKENS[:context]), 3e-3)
    assert scores.tokens == 2 * (context - 1 - context // 2)


@poisoned_scratch()
def test_one_model_beside_another_has_the_recorded_divergence(sample):
    logits, base = (samples.recorded_logits(name) for name in ("llama", "qwen2"))  # which differ in their hidden size
    scores, kl = evaluate(sample(), [TOKENS], sample("qwen2")), oracle.kl(scored(logits), scored(base))
    expected = kl.mean(), np.median(kl), np.quantile(kl, 0.99), perplexity(logits, TOKENS), perplexity(base, TOKENS)
    found = scores.kl, scores.kl_median, scores.kl_p99, scores.perplexity, scores.base_perplexity
    assert found == pytest.approx(expected, 3e-3)
    assert scores.same_top == np.mean(scored(logits).argmax(1) == scored(base).argmax(1))


class TestManyChunks:
    """Each has other tokens, so a row that strays from its chunk shows."""

    COUNT, CONTEXT = (100, 512) if ON_GPU else (5, 10)

    @pytest.fixture(scope="class")
    @classmethod
    def case(cls, tmp_path_factory):
        folder, chunks = tmp_path_factory.mktemp("pair"), random_chunks(cls.COUNT, cls.CONTEXT)
        paths = [samples.write(name, folder / name) for name in ("llama", "llama-biases")]
        logits, base = (model_logits(path, chunks) for path in paths)
        expected = perplexity(logits, chunks), perplexity(base, chunks), oracle.kl(scored(logits), scored(base)).mean()

        def check():
            with poisoned_scratch():
                scores = evaluate(paths[0], chunks, paths[1])
            assert (scores.perplexity, scores.base_perplexity, scores.kl) == pytest.approx(expected, 1e-3)

        return check

    @pytest.fixture(autouse=True)
    def small_steps(self, monkeypatch, step_rows):
        if not ON_GPU:
            step_rows(3 * self.CONTEXT)
            monkeypatch.setattr(steps, "MAX_HEAD_ROWS", 8)

    def test_chunks_share_full_steps(self, case, planned):
        case()
        assert set(map(len, planned)) == ({7, 8} if ON_GPU else {2, 3})

    def test_a_long_text_takes_passes_with_one_cache_and_the_steps_that_were_compiled(self, case, monkeypatch):
        caches, steps_run, usual = weakref.WeakSet(), [], ChunkInputs.begin

        def begin(inputs, chunks, step):
            caches.add(inputs.state.kv_cache)
            assert len(caches) == 1
            assert inputs._steps.shape_of(step) in inputs._steps.shapes
            steps_run.append(step.num_chunks)
            return usual(inputs, chunks, step)

        monkeypatch.setattr(ChunkInputs, "begin", begin)
        monkeypatch.setattr(layerwise, "PASS_BYTES", (4 if ON_GPU else 2) * self.CONTEXT * 2 * 64 * 4)
        case()
        assert set(steps_run) == ({4} if ON_GPU else {1, 2})

    def test_a_tight_gpu_takes_fewer_chunks_in_a_step(self, case, planned, monkeypatch):
        monkeypatch.setattr(layerwise, "step_bytes", lambda *sizes: 2**50 if sizes[-1] > 2 * self.CONTEXT else 0)
        case()
        assert max(map(len, planned)) == 2


def test_a_base_with_more_logits_is_refused_before_anything_is_compiled(sample, backend, monkeypatch):
    monkeypatch.setattr(backend.driver, "compile_cuda", None)
    longer = {"token_embd.weight": np.ones((VOCABULARY + 1, 64), np.float32), "output.weight": None}
    with pytest.raises(ValueError, match="which has 96 tokens, found 97"):
        evaluate(sample(), random_chunks(1, 8), sample(tensors=longer))


@pytest.mark.gpu
@pytest.mark.parametrize(("owner", "slow"), [(LayerwiseModel, "advance"), (matrices, "upload")])
def test_uploads_and_kernels_wait_for_each_other(sample, backend, monkeypatch, owner, slow):
    """Either stream's work is queued behind long kernels, while the host goes on."""
    path, chunks, usual = sample(), random_chunks(2, 64), getattr(owner, slow)
    expected, ballast = evaluate(path, chunks), backend.xp.ones(2**28, np.float32)

    def delayed(*arguments, **options):
        for _ in range(50):
            backend.xp.sqrt(ballast, out=ballast)
        return usual(*arguments, **options)

    monkeypatch.setattr(owner, slow, delayed)
    assert evaluate(path, chunks) == expected


def test_just_the_attention_that_runs_is_compiled_ahead_and_no_graph_is_recorded(sample, backend):
    driver, path = backend.driver, sample()
    with (
        pretending(**{} if ON_GPU else HOPPER),
        mock.patch.object(driver, "compile_cuda", wraps=driver.compile_cuda) as compiled,
        mock.patch.object(driver, "load_cuda", wraps=driver.load_cuda) as loaded,
        mock.patch.object(driver, "recorder", side_effect=AssertionError),
    ):
        scores = evaluate(path, [TOKENS[:12]], k_bits=8, v_bits=8)
    assert scores.perplexity == pytest.approx(perplexity(samples.recorded_logits("llama")[:12], TOKENS[:12]), 1e-2)
    ahead, run = ([own for (own,), _ in spy.call_args_list if 'attend.cu"' in own] for spy in (compiled, loaded))
    assert len(ahead) == 1
    assert ahead == run
    assert not any('sample.cu"' in source for (source,), _ in compiled.call_args_list)


def test_every_row_sees_the_cache_as_it_is_stored(sample):
    """A prefill that saw its own rows would have no divergence here."""
    path = sample()
    assert 1e-7 < evaluate(path, [TOKENS[:24]], path, k_bits=8, v_bits=8).kl < 1e-3


def test_the_average_row_sees_as_much_of_the_ring_as_in_decoding(sample, planned, monkeypatch):
    recent, context = qdequant.KVCache(1, 1, 32, capacity=256, k_bits=4).recent, 512
    if not ON_GPU:
        recent, context = 10, 30
        monkeypatch.setattr(settings, "DEFAULT_RECENT", recent)
        monkeypatch.setattr(settings, "_RING_STRIDE", 10)
    evaluate(sample(), random_chunks(1, context), k_bits=3, v_bits=3)
    late = [(rows, end, ring) for ((rows, end, ring),) in planned if ring and end > context // 2]
    in_ring = [position + 1 - ring for rows, end, ring in late for position in range(end - rows, end)]
    assert np.mean(in_ring) == pytest.approx(recent, abs=0.5)
    assert min(in_ring) >= recent // 2


@pytest.mark.gpu
def test_a_narrow_cache_costs_what_it_costs_a_token_at_a_time(sample, monkeypatch):
    monkeypatch.setattr(model_benchmark, "STEP", 1)
    path, chunks = sample(), random_chunks(16, 512)
    scorer = model_benchmark.Scorer(qdequant.open(path))
    narrow, exact = (to_host(scorer.logits(model_benchmark.Setting(bits, bits), chunks.tolist())) for bits in (3, 16))
    expected = oracle.kl(scored(narrow), scored(exact)).mean()
    assert evaluate(path, chunks, path, k_bits=3, v_bits=3).kl == pytest.approx(expected, 0.08)


def test_an_adapter_that_would_be_applied_only_in_part_is_refused(sample, tmp_path):
    factors = {"blk.0.ssm_conv1d.weight": (np.ones((256, 2)), np.ones((2, 4)))}
    adapter = adapters.write(tmp_path / "adapter.gguf", "qwen35moe", factors)
    with pytest.raises(NotImplementedError, match=r"that are multiplied, found blk\.0\.ssm_conv1d"):
        load(sample("qwen35moe"), random_chunks(1, 8), adapter=adapter)


def test_a_context_within_the_ring_gets_a_warning():
    with pytest.warns(UserWarning, match="newest 128 positions at 8 bits, so a context of 128 does not show"):
        Settings(v_bits=4).stride_and_cache_options(128)


class TestInt8:
    @pytest.fixture
    def path(self, sample):
        own = SAMPLES["llama"].tensors()
        return sample(tensors={key: packed(own[key]) for key in own if key.startswith("blk") and own[key].ndim > 1})

    @pytest.mark.filterwarnings("error")
    @pytest.mark.parametrize("precision", ["int8", "auto"])
    def test_it_is_used_in_the_model_and_not_in_the_base(self, path, monkeypatch, precision):
        for name in () if ON_GPU else ("_FEWEST_ROWS_WITH_WGMMA", "_FEWEST_ROWS_WITH_MMA"):
            monkeypatch.setattr(int8_plan, name, 12)
        monkeypatch.setattr(int8_plan, "_FEWEST_WEIGHTS", 0)
        chunks = random_chunks(*(8, 512) if ON_GPU else (2, 9))
        with mock.patch.object(Product, "__call__", autospec=True, side_effect=Product.__call__) as products:
            scores = evaluate(path, chunks, path, prompt_precision=precision)
        rounded = [
            any(part.product.slabs for part in own._plan(rows)[0]) for (own, rows, *_), _ in products.call_args_list
        ]
        assert rounded[:16] == [True] * 8 + [False] * 8
        assert 1e-5 < scores.kl < 1e-2

    def test_steps_in_which_it_would_not_pay_get_a_warning(self, path):
        with pytest.warns(UserWarning, match="'int8' multiplies nothing in 8 bits in steps of 8 rows"):
            evaluate(path, [TOKENS[:8]], prompt_precision="int8")

    def test_a_file_of_floats_gets_a_warning(self, sample):
        with pytest.warns(UserWarning, match="has no matrix that it applies to"):
            evaluate(sample(), [TOKENS[:8]], prompt_precision="int8")


@pytest.mark.parametrize("is_base", [False, True])
def test_logits_that_are_not_finite_are_an_error_with_their_place(sample, is_base, step_rows):
    step_rows(8)
    embedding = SAMPLES["llama"].tensors()["token_embd.weight"]
    embedding[50] = np.nan
    sound, broken = sample(), sample(tensors={"token_embd.weight": embedding})
    with pytest.raises(
        FloatingPointError, match=f"{broken} must be finite, found NaN or Inf in chunk 2, at position 4"
    ):
        evaluate(sound if is_base else broken, [range(8), range(48, 56)], broken if is_base else None)


def test_a_token_without_an_embedding_is_refused(sample):
    with pytest.raises(ValueError, match="must embed the text's token 96, found 96 embeddings"):
        evaluate(sample(), [range(89, 97)])
