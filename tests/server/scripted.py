"""`qdequant`, with a model that says what its prompt tells it to. Only the kernels are left out.

The last of these in a prompt counts: `say(text)`, `FOREVER`, `FAIL_STEP` and `FAIL_DEVICE`. Without any, the reply is
`DEFAULT_REPLY`. The text of the newest prompt is kept beside the model's file. A step takes `STEP_SECONDS` from the
environment, in which the GIL is free, as it is while a GPU works.
"""

import os
import re
import sys
import time
from pathlib import Path

import numpy as np

from qdequant import cli
from qdequant.files import GGUFFile
from qdequant.models import loader
from qdequant.models.engine import engine
from qdequant.models.engine.runner import Hidden
from qdequant.models.engine.samples import MAX_LOGPROBS, SAMPLE
from qdequant.models.engine.shapes import StepShape
from qdequant.models.text import Text
from qdequant.server import answer, lifecycle

DEFAULT_REPLY = "Hello"
FOREVER, FAIL_STEP, FAIL_DEVICE = "@forever;", "@fail-step;", "@fail-device;"
_ORDER = re.compile(r"@(?:say ([0-9a-f]*)|forever|fail-step|fail-device);")


def say(text):
    return f"@say {text.encode().hex()};"


class ScriptedRunner:
    scheduled = ()

    def __init__(self, backend, decoder, sampler, state, shapes, drafter, experts):
        self._state, self._path = state, Path(sys.argv[2])
        self._text, self._scripts = Text(GGUFFile(self._path).metadata), {}
        self._step_seconds, self._busy_until = float(os.environ.get("STEP_SECONDS", 0)), 0

    def expert_lookups(self, waits):
        return 0, 0

    def record_ahead(self):
        return False

    def forward(self, batch):
        shape = StepShape(len(batch.tokens), batch.num_decodes, len(batch.entries) - batch.num_decodes)
        self._state.reserve({slot: rows for _, rows, slot, *_ in batch.entries.tolist()}, shape)
        return Hidden(
            [self._token(part) for part in self.scheduled for _ in range(part.num_outputs)], shape, None, None
        )

    def sample(self, hidden, batch, masks=()):
        tokens = hidden.states
        samples = np.zeros(len(tokens), SAMPLE)
        samples["token"], samples["top_tokens"] = tokens, np.arange(100, 100 + MAX_LOGPROBS)
        self._busy_until = end = max(self._busy_until, time.monotonic()) + self._step_seconds
        return lambda: time.sleep(max(end - time.monotonic(), 0)) or samples

    def _token(self, part):
        request = part.request
        owner, script = self._scripts.get(request.slot, (None, None))
        if owner is not request:
            script = self._script(self._text.decode(request.tokens[: request.num_prompt_tokens]))
            self._scripts[request.slot] = request, script
        return script[(part.start + part.num_rows - request.num_prompt_tokens) % len(script)]

    def _script(self, prompt):
        self._path.with_suffix(".prompt").write_text(prompt, encoding="utf-8")
        *_, order = _ORDER.finditer(say(DEFAULT_REPLY) + prompt)
        if order[0] == FAIL_DEVICE:
            self._state.free_all = _fail  # which the engine calls to start over
        if order[0] in (FAIL_STEP, FAIL_DEVICE):
            _fail()
        if order[0] == FOREVER:
            return self._text.encode("x", add_special=False)
        return self._text.encode(bytes.fromhex(order[1]).decode() + "<|im_end|>", add_special=False)


def _fail():
    raise RuntimeError("an illegal memory access was encountered")


def _batch_of(scheduled, batch_of=engine.batch_of):
    ScriptedRunner.scheduled = scheduled
    return batch_of(scheduled)


if __name__ == "__main__":
    loader.Runner, engine.batch_of = ScriptedRunner, _batch_of
    answer._KEEP_ALIVE_SECONDS = float(os.environ.get("KEEP_ALIVE_SECONDS", answer._KEEP_ALIVE_SECONDS))
    lifecycle._STALL_SECONDS = float(os.environ.get("STALL_SECONDS", lifecycle._STALL_SECONDS))
    sys.exit(cli.main())
