"""llama-server drafting with a file's MTP block, by its own counts and clock."""

import functools
from pathlib import Path

from benchmarks import servers
from benchmarks.servers import Server, ServerError
from benchmarks.shaped_models import fresh_prompt
from benchmarks.speculation_work import MTP_DRAFTS, Timing, Work

_SPECULATION = f"--spec-type draft-mtp --spec-draft-n-max {MTP_DRAFTS} --spec-draft-p-min 0"
"""With a least probability of 0, no cycle stops drafting early. Drafts are picked on the GPU by default."""
_SETTINGS = {"sampling on the GPU": {"backend_sampling": True}, "sampling on the host": {"backend_sampling": False}}
"""What a request can choose, so that one load serves all trials."""
_TRIALS = 2
"""Of each setting. The first may bear first uses."""


def time_cycles(folder: Path, model: Path, work: Work) -> tuple[Timing, str]:
    """At the setting that was the fastest in short trials, and that setting's name."""
    # No prompt comes twice, so keeping old ones in host memory would only cost time.
    flags = f"--parallel 1 --ctx-size {work.positions} --flash-attn on --cache-ram 0 --backend-sampling {_SPECULATION}"
    with servers.llama_server(folder, model, flags.split()) as server:

        def trial_ms(setting: str) -> float:
            return min(_reply(server, work, setting, work.first_reply_tokens).cycle_ms for _ in range(_TRIALS))

        best = min(_SETTINGS, key=trial_ms)
        return work.median(functools.partial(_reply, server, work, best), MTP_DRAFTS), best


def _reply(server: Server, work: Work, setting: str, length: int) -> Timing:
    options = {"n_predict": length, "cache_prompt": False, **work.sampling, **_SETTINGS[setting]}
    timings = server.post("/completion", prompt=fresh_prompt(work.prompt_tokens), **options)["timings"]
    if timings["predicted_n"] != length:
        raise ServerError(f"the reply must have {length} tokens, found {timings['predicted_n']}")
    drafts = timings.get("draft_n", 0), timings.get("draft_n_accepted", 0)  # both are left out if it drafted nothing
    return Timing(timings["predicted_ms"] / 1e3, length - 1, *drafts)  # its clock starts at the first token
