"""OpenAI's /v1/completions, with the log-probabilities of an echoed prompt, by which harnesses score."""

import codecs
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

from qdequant.models.completion import Completion, Delta
from qdequant.models.request import Request
from qdequant.server.apis.choices import ChoicesBody, ChoicesExchange, Speller, finite
from qdequant.server.errors import ApiError, unsupported
from qdequant.server.exchange import Served

_MAX_ECHOED_LOGPROBS = 2**22
"""Each choice repeats those of its prompt, so a small body could ask for an answer of many gigabytes."""


class _Body(ChoicesBody):
    LACKING: ClassVar[Mapping[str, object]] = {**ChoicesBody.LACKING, "suffix": "", "add_special_tokens": True}

    prompt: Any
    echo: bool = False
    logprobs: int | None = None
    best_of: int = 1


class _Scored(NamedTuple):
    token: int
    logprob: float | None
    top: Mapping[int, float] | None


class _Logprobs:
    """Writes one choice's log-probabilities, with the place at which each token begins in the choice's text."""

    def __init__(self, spell: Speller) -> None:
        self._spell, self._decoder, self._offset = spell, codecs.getincrementaldecoder("utf-8")("replace"), 0

    def of_prompt(self, scored: Iterable[_Scored], text: str) -> dict[str, list[Any]]:
        """The tokens may spell a space before the text, which its encoding has added."""
        table = self.of(scored)
        added, self._offset = self._offset - len(text), len(text)
        return table | {"text_offset": [max(offset - added, 0) for offset in table["text_offset"]]}

    def of(self, scored: Iterable[_Scored]) -> dict[str, list[Any]]:
        table: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprob, top in scored:
            name, spelling = self._spell(token)
            table["tokens"].append(name)
            table["token_logprobs"].append(None if logprob is None else finite(logprob))
            table["top_logprobs"].append(None if logprob is None else self._by_name({**(top or {}), token: logprob}))
            table["text_offset"].append(self._offset)
            self._offset += len(self._decoder.decode(spelling))
        return table

    def _by_name(self, likeliest_first: Mapping[int, float]) -> dict[str, float]:
        by_name: dict[str, float] = {}
        for token, logprob in likeliest_first.items():  # of tokens that are spelled alike, the likelier stays
            by_name.setdefault(self._spell(token)[0], finite(logprob))
        return by_name


class Completions(ChoicesExchange):
    def __init__(self, body: Mapping[str, Any], served: Served) -> None:
        self._body = fields = _Body.read(body)
        if fields.best_of not in (1, fields.n):
            raise unsupported("best_of", fields.best_of, "left out or equal to n")
        self._prompts = _read_prompts(fields.prompt)
        self._set_up(fields, served, "cmpl-", "text_completion")
        self._scores_prompts = fields.echo and fields.logprobs is not None
        self.num_sequences = len(self._prompts) * (fields.n + self._scores_prompts)
        self._begun: dict[int, _Logprobs] = {}
        self._shown_stops: frozenset[int] = frozenset()

    def submit(self) -> list[Request]:
        body, model = self._body, self._served.model
        options = body.options(self._served.defaults, model.stop_tokens, body.response_format)
        options["logprobs"] = body.logprobs
        if self._scores_prompts and body.max_tokens == 1 and not body.has_stop_text:
            # Harnesses ask for one token and drop the last score unseen, so even a stop token must have its own.
            self._shown_stops, options["stop"] = frozenset(options["stop"]), ()
        encoded = self._encode_prompts() if body.n > 1 or self._scores_prompts else []  # once, not for each use
        if self._scores_prompts:
            _check_echo(sum(map(len, encoded)) * body.n, body.logprobs or 0)
        requests = model.submit_all([prompt for prompt in encoded or self._prompts for _ in range(body.n)], **options)
        if self._scores_prompts:
            self._first_tokens = [ids[0] for ids in encoded]
            self.scores = [model.submit_score(ids[:1], ids[1:], logprobs=body.logprobs or 0) for ids in encoded]
        body.prompt, self._prompts = None, self._prompts if body.echo else []
        return requests

    def whole(self, requests: list[Request]) -> dict[str, Any]:
        completions = [request.result() for request in requests]
        choices = [self._choice(index, [each], self._finish_reason(each)) for index, each in enumerate(completions)]
        return self._head | {"object": "text_completion", "choices": choices, "usage": self._usage(completions)}

    def more(self, index: int, deltas: list[Delta]) -> str:
        return self._chunk(self._choice(index, deltas, None))

    def end(self, index: int, completion: Completion) -> str:
        return self._chunk(self._choice(index, [], self._finish_reason(completion)))

    def _encode_prompts(self) -> list[list[int]]:
        model = self._served.model
        model.submit_all(self._prompts, max_tokens=0)  # only checks them, and refuses a huge text without encoding it
        return [model.encode(prompt) if isinstance(prompt, str) else prompt for prompt in self._prompts]

    def _finish_reason(self, completion: Completion) -> str:
        return "stop" if self._shown_stops.intersection(completion.tokens) else completion.finish_reason

    def _choice(self, index: int, parts: Iterable[Delta | Completion], finish_reason: str | None) -> dict[str, Any]:
        """The first one for an index begins with the echo."""
        text, logprobs = self._begin(index) if index not in self._begun else ("", None)
        text += "".join([part.text or "" for part in parts if self._shown_stops.isdisjoint(part.tokens)])
        if self._body.logprobs is not None:
            own = self._begun[index].of(scored for part in parts for scored in _scored(part))
            logprobs = {key: logprobs[key] + column for key, column in own.items()} if logprobs else own
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish_reason}

    def _begin(self, index: int) -> tuple[str, dict[str, list[Any]] | None]:
        model, which = self._served.model, index // self._body.n
        self._begun[index] = logprobs = _Logprobs(self._spell)
        if not self._body.echo:
            return "", None
        text = prompt if isinstance(prompt := self._prompts[which], str) else model.decode(prompt)
        if not self._scores_prompts:
            return text, None
        first = _Scored(self._first_tokens[which], None, None)
        return text, logprobs.of_prompt([first, *_scored(self.scores[which].result())], text)


def _check_echo(num_tokens: int, num_likeliest: int) -> None:
    if (count := num_tokens * (num_likeliest + 1)) > _MAX_ECHOED_LOGPROBS:
        message = f"echo must give at most {_MAX_ECHOED_LOGPROBS:,} log-probabilities over all choices, found {count:,}"
        raise ApiError(400, message, param="echo")


def _scored(part: Delta | Completion) -> Iterable[_Scored]:
    return map(_Scored, part.tokens, part.logprobs or (), part.top_logprobs or ())


def _read_prompts(prompt: Any) -> list[str | list[int]]:
    prompts = prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]
    if not all(isinstance(each, str | list) for each in prompts):
        message = f"prompt must be a text, a list of ids, or a list of either, found {prompt!r:.80}"
        raise ApiError(400, message, param="prompt")
    return prompts
