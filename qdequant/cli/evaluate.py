"""`qdequant eval`."""

import sys

from qdequant.cli.chunks import chunks_for
from qdequant.cli.json_text import Members, json_pieces
from qdequant.cli.terminal import counted, table, warnings_on_one_line
from qdequant.device import get_backend
from qdequant.files.model import StoredModel, read_model
from qdequant.models.layers.precision import PromptPrecision
from qdequant.models.layerwise.model import LayerwiseModel
from qdequant.models.layerwise.settings import Settings
from qdequant.models.scoring.evaluation import Evaluation
from qdequant.models.scoring.statistics import Scores
from qdequant.models.text.keys import has_vocabulary
from qdequant.models.text.same_vocabulary import first_difference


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
    adapter: tuple[str, float] | None,
    as_json: bool,
) -> None:
    with warnings_on_one_line():
        stored = [read_model(own) for own in (path, base) if own is not None]
        if base is not None:
            _check_same_tokens(*stored)
        chunks, progress = chunks_for(stored, text, context, limit), sys.stderr.isatty()
        settings = Settings(k_bits, v_bits, prompt_precision, adapter)
        model = LayerwiseModel(get_backend(), stored[0], chunks, settings, progress)
        exact = None if base is None else LayerwiseModel(get_backend(), stored[1], chunks, Settings(), progress)
        scores = Evaluation(model, exact).run()
    if as_json:
        print(*json_pieces(Members({**scores._asdict(), "chunks": len(chunks), "context": context}.items())), sep="")
    else:
        print(_table(scores), end="\n\n")
        print(f"{counted(scores.tokens, 'token')} scored, in {counted(len(chunks), 'chunk')} of {context:,}")


def _check_same_tokens(model: StoredModel, base: StoredModel) -> None:
    refusal = f"the base {base.path} must have the vocabulary of {model.path}"
    for each in model, base:
        if not has_vocabulary(each.metadata):
            raise ValueError(f"{refusal}, found none in {each.path}")
    if difference := first_difference(model.metadata, base.metadata):
        token, *texts = difference
        expected, found = ("absent" if text is None else repr(text) for text in texts)
        raise ValueError(f"{refusal}, in which token {token} is {expected}, found {found}")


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
