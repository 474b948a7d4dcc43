"""`qdequant eval`."""

import sys
from concurrent.futures import ThreadPoolExecutor

from qdequant.cli.chunks import read_chunks
from qdequant.cli.json_text import Members, json_pieces
from qdequant.cli.terminal import counted, table, warnings_on_one_line
from qdequant.device import get_backend
from qdequant.files.model import read_model
from qdequant.models.layers.precision import PromptPrecision
from qdequant.models.scoring.chunk_model import ChunkModel, Settings
from qdequant.models.scoring.evaluation import Evaluation, check_same_vocabulary
from qdequant.models.scoring.statistics import Scores
from qdequant.models.text.tokenizer import Tokenizer


def evaluate(
    path: str,
    *,
    text: str,
    base: str | None,
    context: int,
    limit: int | None,
    k_bits: int,
    v_bits: int,
    prompt_precision: PromptPrecision,
    expert_cache: int | None,
    adapter: tuple[str, float] | None,
    as_json: bool,
) -> None:
    with ThreadPoolExecutor() as pool, warnings_on_one_line():
        pool.submit(lambda: get_backend().memory.free_bytes())  # CUDA starts while the text is encoded
        settings = Settings(k_bits, v_bits, prompt_precision, expert_cache, adapter)
        model = ChunkModel(read_model(path), context, settings)
        base_model = (
            None if base is None else ChunkModel(read_model(base), context, Settings(expert_cache=expert_cache))
        )
        if base_model:
            check_same_vocabulary(model, base_model)
        chunks = read_chunks(text, Tokenizer(model.metadata), context, limit)
        pool.shutdown()
        scores = Evaluation(get_backend(), model, base_model, chunks, progress=sys.stderr.isatty()).run()
    if as_json:
        print(*json_pieces(Members({**scores._asdict(), "chunks": len(chunks), "context": context}.items())), sep="")
    else:
        print(_table(scores), end="\n\n")
        print(f"{counted(scores.tokens, 'token')} scored, in {counted(len(chunks), 'chunk')} of {context:,}")


def _table(scores: Scores) -> str:
    rows = [("perplexity", f"{scores.perplexity:.4f}", f"± {scores.perplexity_error:.4f}")]
    if scores.kl is not None:
        rows += [
            ("base's perplexity", f"{scores.base_perplexity:.4f}", f"± {scores.base_perplexity_error:.4f}"),
            ("mean KL", f"{scores.kl:.4g}", f"± {scores.kl_error:.2g}"),
            ("median KL", f"{scores.kl_median:.3g}", ""),
            ("99th percentile of KL", f"{scores.kl_p99:.3g}", ""),
            ("same top token", f"{scores.same_top:.2%}", f"± {scores.same_top_error:.2%}"),
        ]
    return table("<><", rows)
