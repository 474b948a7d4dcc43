"""Checks a call's token ids and its options for sampling, and the adapter that a model is given."""

import math
import os
import secrets
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from qdequant.arguments import integer, real
from qdequant.files import GGUFFile
from qdequant.files.adapter import Adapter, read_adapter
from qdequant.files.gguf_file import model_of
from qdequant.files.model import StoredModel
from qdequant.models.checkpoint.adaptation import fitted
from qdequant.models.checkpoint.sampling_defaults import ALL_TOKENS
from qdequant.models.engine.request import SamplingParams
from qdequant.models.engine.samples import MAX_LOGPROBS
from qdequant.models.text.tokenizer import check_text

_MAX_TEMPERATURE, _MAX_PENALTY = 1e30, 100
_MAX_STOP_TEXTS, _MAX_STOP_CHARACTERS = 256, 4096
_MAX_ADAPTER_SCALE = 10**6
"""Far larger ones overflow a norm's sum of squares, which gives zeros and no error."""

_File = str | os.PathLike[str] | GGUFFile
AdapterOption = _File | tuple[_File, float]


class Options(TypedDict, total=False):
    """The options of `Model.submit` and `Model.complete`. None is the same as leaving one out."""

    max_tokens: int | None
    seed: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repeat_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    stop: Iterable[int | str] | str | int | None
    logprobs: int | None
    schema: Mapping[str, Any] | None
    grammar: str | None


class ChatPromptOptions(TypedDict, total=False):
    """The options of `Model.chat_prompt`."""

    tools: Sequence[Mapping[str, Any]] | None
    thinking: bool | str | None
    chat_template_kwargs: Mapping[str, Any] | None
    answer_start: str | None


class ChatOptions(Options, ChatPromptOptions, total=False):
    """The options of `Model.chat` and `Model.submit_chat`."""

    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None


def check_names(options: Mapping[str, Any], known: type) -> None:
    """`known` is one of the classes of options above."""
    if unknown := options.keys() - known.__annotations__.keys():
        raise TypeError(f"an option must be one of {', '.join(known.__annotations__)}, found {min(unknown)!r}")


def checked_adapter(adapter: object, as_written: StoredModel) -> Adapter | None:
    """Reads a file, or a pair of that and a scale, and fits it to the model. A list, as from JSON, is a pair too."""
    if adapter is None:
        return None
    file, scale = adapter if isinstance(adapter, tuple | list) and len(adapter) == 2 else (adapter, 1)
    if not isinstance(file, str | os.PathLike | GGUFFile):
        raise TypeError(f"adapter must be a path, or a pair of a path and a scale, found {adapter!r:.80}")
    if not isinstance(file, GGUFFile) and (Path(file) / "adapter_config.json").is_file():
        raise ValueError(
            f"the adapter must be a GGUF file, found PEFT's folder {os.fspath(file)}: "
            "write one with qdequant.torch.save_adapter, or with llama.cpp's convert_lora_to_gguf.py"
        )
    stored, scale = model_of(file), real(scale, "the adapter's scale", -_MAX_ADAPTER_SCALE, _MAX_ADAPTER_SCALE)
    return fitted(read_adapter(stored, scale), as_written)


def checked_ids(tokens: Any, name: str, vocab_size: int) -> list[int]:
    tokens = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    if isinstance(tokens, str | bytes) or not isinstance(tokens, Iterable):
        raise TypeError(f"{name} must be a list of token ids, found {type(tokens).__name__}")
    ids = list(tokens)
    if set(map(type, ids)) - {int} or min(ids, default=0) < 0 or max(ids, default=0) >= vocab_size:
        return [integer(token, f"a token id of {name}", 0, vocab_size - 1) for token in ids]
    return ids


def checked_params(
    options: Mapping[str, Any], stop_tokens: frozenset[int], vocab_size: int, suppressed: Sequence[int] = ()
) -> SamplingParams:
    """The `suppressed` tokens are banned, unless the options give them a bias."""
    given = {name: value for name, value in options.items() if value is not None}

    def number(name: str, default: float, low: float, high: float) -> float:
        return real(given.get(name, default), name, low, high)

    logprobs = given.get("logprobs")
    return SamplingParams(
        seed=integer(given["seed"], "seed", 0, 2**64 - 1) if "seed" in given else secrets.randbits(64),
        temperature=number("temperature", 0, 0, _MAX_TEMPERATURE),
        top_k=min(integer(given.get("top_k", ALL_TOKENS), "top_k", 1), ALL_TOKENS),
        top_p=number("top_p", 1, 0, 1),
        min_p=number("min_p", 0, 0, 1),
        repeat_penalty=number("repeat_penalty", 1, 1 / _MAX_TEMPERATURE, _MAX_TEMPERATURE),
        presence_penalty=number("presence_penalty", 0, -_MAX_PENALTY, _MAX_PENALTY),
        frequency_penalty=number("frequency_penalty", 0, -_MAX_PENALTY, _MAX_PENALTY),
        logit_bias=_checked_biases(given.get("logit_bias", {}), vocab_size, suppressed),
        logprobs=None if logprobs is None else min(integer(logprobs, "logprobs", 0, MAX_LOGPROBS), vocab_size),
        stop_tokens=stop_tokens,
    )


def checked_stops(stop: Any, usual: frozenset[int], vocab_size: int) -> tuple[frozenset[int], list[str]]:
    """The ids and the texts that end a reply. `stop` may also be just one. Ids alone replace the usual ones."""
    if stop is None:
        return usual, []
    stop = stop.tolist() if hasattr(stop, "tolist") else stop
    stops = [stop] if isinstance(stop, str | bytes) or not isinstance(stop, Iterable) else list(stop)
    texts = [check_text(each, "a stop text") for each in stops if isinstance(each, str)]
    integer(len(texts), "the number of stop texts", 0, _MAX_STOP_TEXTS)
    for text in texts:
        integer(len(text), "the length of a stop text", 1, _MAX_STOP_CHARACTERS)
    ids = checked_ids([each for each in stops if not isinstance(each, str)], "stop", vocab_size)
    return usual.union(ids) if texts else frozenset(ids), texts


def _checked_biases(biases: object, vocab_size: int, suppressed: Sequence[int]) -> dict[int, float]:
    """An id may be a text of digits, as in JSON. A bias of minus infinity bans its token."""
    if not isinstance(biases, Mapping):
        raise TypeError(f"logit_bias must map token ids to numbers, found {type(biases).__name__}")
    ids = [int(key) if isinstance(key, str) and key.isdecimal() else key for key in biases]
    checked = dict.fromkeys(suppressed, -math.inf) | {
        token: -math.inf if bias == -math.inf else real(bias, f"logit_bias[{token}]", -_MAX_PENALTY, _MAX_PENALTY)
        for token, bias in zip(checked_ids(ids, "logit_bias", vocab_size), biases.values(), strict=True)
    }
    if sum(bias == -math.inf for bias in checked.values()) == vocab_size:
        raise ValueError(f"logit_bias must leave a token to sample, found all {vocab_size} banned")
    return checked
