"""How the model suite scores a text."""

from types import SimpleNamespace

import numpy as np
import pytest

import qdequant
from benchmarks import model as benchmark
from tests.models import samples


@pytest.mark.parametrize(
    ("start", "chunks"), [([], [[97, 98, 99], [100, 101, 102]]), ([1], [[1, 97, 98], [1, 100, 101]])]
)
def test_a_text_is_cut_into_chunks(start, chunks):
    tokenizer = SimpleNamespace(encode=lambda text: start + list(text.encode()))
    assert benchmark.cut_text(tokenizer, "abcdef", 3) == chunks
    with pytest.raises(ValueError, match="at least 8 tokens"):
        benchmark.cut_text(tokenizer, "abcdef", 4)


def test_the_second_half_of_each_chunk_is_scored(tmp_path):
    chunk, scorer = samples.TOKENS[:64], benchmark.Scorer(qdequant.open(samples.write("llama", tmp_path / "m.gguf")))
    odds = np.exp(samples.recorded_logits("llama")[32:63])
    chances = odds / odds.sum(axis=-1, keepdims=True)

    found = benchmark.log_probabilities(scorer, benchmark.REFERENCE, [chunk])
    assert benchmark.perplexity(found, [chunk]) == pytest.approx(
        np.exp(-np.log(chances[range(31), chunk[33:]]).mean()), rel=2e-3
    )
    uniform = benchmark.xp.full_like(found, -np.log(samples.VOCABULARY))
    from_uniform = np.log(samples.VOCABULARY) + (chances * np.log(chances)).sum(axis=-1).mean()
    assert benchmark.mean_kl(found, uniform) == pytest.approx(from_uniform, rel=5e-3)
