"""The fields that the APIs' bodies share, and how a body is checked."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    FailFast,
    Field,
    ValidationError,
    model_validator,
)

from qdequant.models.checkpoint.sampling_defaults import ALL_TOKENS, with_file_defaults
from qdequant.server.errors import ApiError, unsupported

MAX_CHOICES = 128
_LLAMA_SERVER_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
_USUAL_SAMPLERS = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]
_NO_LIMIT = _NO_SEED = -1
_ANY_OBJECT = {"type": "object"}

_Item = TypeVar("_Item")
ListOf = Annotated[list[_Item], FailFast()]
"""A list that is checked up to its first bad item, since an error takes far more memory than the item."""
Count = Annotated[int, Field(ge=1, le=MAX_CHOICES)]


def text_as(kind: str) -> BeforeValidator:
    """Takes a bare text for a list with one part of this type."""
    return BeforeValidator(lambda value: [{"type": kind, "text": value}] if isinstance(value, str) else value)


class Fields(BaseModel):
    """A JSON object. Unknown fields are ignored, and null is the same as leaving a field out."""

    model_config = ConfigDict(strict=True)

    LACKING: ClassVar[Mapping[str, object]] = {}
    """Known fields that would change the result, each with the value at which it would not, or None."""

    @classmethod
    def read(cls, body: Mapping[str, Any]) -> Self:
        for name, neutral in cls.LACKING.items():
            if (value := body.get(name)) not in (None, neutral):
                raise unsupported(name, value, "left out" if neutral is None else f"left out or {neutral!r}")
        try:
            return cls.model_validate(body)
        except ValidationError as errors:
            error = errors.errors(include_url=False)[0]
        param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"])[1:]
        found = "" if isinstance(error["input"], dict | list) else f", found {error['input']!r:.80}"
        raise ApiError(400, f"{param}: {error['msg']}{found}", param=param)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


class Format(Fields):
    """The form that a reply must have. Only chat completions wrap the schema, and llama-server takes it either way."""

    type: Literal["text", "json_object", "json_schema"]
    given: dict[str, Any] | None = Field(
        default=None, validation_alias=AliasChoices(AliasPath("json_schema", "schema"), "schema")
    )

    def reply_schema(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        if self.given is None and self.type == "json_schema":
            raise ApiError(400, "a format of the type 'json_schema' must have a 'schema', found none")
        return _ANY_OBJECT if self.given is None else self.given


PLAIN_TEXT = Format(type="text")


class Sampling(Fields):
    """What every API that generates takes. Some of these are llama-server's or vLLM's additions."""

    LACKING: ClassVar[Mapping[str, object]] = {
        **{"typical_p": 1, "tfs_z": 1, "top_n_sigma": -1, "mirostat": 0, "dynatemp_range": 0, "xtc_probability": 0},
        **{"dry_multiplier": 0, "repeat_last_n": 64, "min_tokens": 0, "use_beam_search": False, "lora": []},
        **{"adaptive_target": -1, "min_keep": 0, "n_indent": 0, "grammar_lazy": False, "allowed_token_ids": None},
        **{"n_probs": 0, "post_sampling_probs": False, "prompt_logprobs": None, "samplers": _USUAL_SAMPLERS},
        **{"reasoning_budget_tokens": -1, "thinking_budget_tokens": -1},
        **{"bad_words": [], "include_stop_str_in_output": False, "truncate_prompt_tokens": None, "chat_template": None},
        **dict.fromkeys(["structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"]),
    }

    model: str | None = Field(None, max_length=1024)
    stream: bool = False
    max_tokens: int | None = Field(
        None, ge=_NO_LIMIT, validation_alias=AliasChoices("max_completion_tokens", "max_tokens", "n_predict")
    )
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = Field(None, ge=-(2**63))
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = Field(None, validation_alias=AliasChoices("repeat_penalty", "repetition_penalty"))
    logit_bias: dict[str, Any] | None = None
    stop: Annotated[list[Any], BeforeValidator(lambda stop: stop if isinstance(stop, list) else [stop])] = []
    stop_token_ids: ListOf[int] = []
    ignore_eos: bool = False
    json_schema: dict[str, Any] | None = None
    grammar: str | None = None

    @property
    def has_stop_text(self) -> bool:
        return any(isinstance(stop, str) and stop for stop in self.stop)

    def options(self, defaults: Mapping[str, Any], stop_tokens: frozenset[int], form: Format) -> dict[str, Any]:
        """The options of `Model.submit`."""
        same = "temperature", "top_p", "min_p", "repeat_penalty", "presence_penalty", "frequency_penalty", "logit_bias"
        given = {name: getattr(self, name) for name in same} | {
            "max_tokens": None if self.max_tokens == _NO_LIMIT else self.max_tokens,
            "top_k": ALL_TOKENS if self.top_k in (0, -1) else self.top_k,
            "seed": self.seed % 2**64 if self.seed is not None and self.seed < _NO_SEED else self.seed,
            "schema": self._only_schema(form.reply_schema()),
            "grammar": self.grammar or None,
        }
        options = {**defaults, **without_none(given)}
        if self.seed == _NO_SEED:
            del options["seed"]
        stops = [stop for stop in self.stop if stop != ""]
        options["stop"] = [*stops, *self.stop_token_ids, *(() if self.ignore_eos else stop_tokens)]
        if self.ignore_eos and self.has_stop_text:  # beside a text the file's stop ids always count, so ban them
            options["logit_bias"] = options.get("logit_bias", {}) | dict.fromkeys(stop_tokens, -math.inf)
        return options

    def _only_schema(self, of_format: dict[str, Any] | None) -> dict[str, Any] | None:
        if self.json_schema is None:
            return of_format
        if of_format not in (None, _ANY_OBJECT, self.json_schema):
            raise ApiError(400, "a reply can have one schema, found another in json_schema", param="json_schema")
        return self.json_schema


def sampling_defaults(flags: Mapping[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    """What a request leaves out follows the flags, then the file, and then llama-server."""
    cuts = with_file_defaults({"temperature": 1}, metadata)  # a request may sample even if the file would not
    of_file = cuts | {"temperature": with_file_defaults({}, metadata)["temperature"]}
    return _LLAMA_SERVER_DEFAULTS | without_none(of_file) | without_none(flags)


def without_none(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
