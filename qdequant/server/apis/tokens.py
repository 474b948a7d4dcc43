"""/tokenize, /detokenize and /tokenizer_info, with the fields of llama-server and of vLLM."""

from collections.abc import Mapping
from typing import Any

from qdequant.models.text.keys import stated_id, token_texts
from qdequant.server.errors import ApiError
from qdequant.server.exchange import Served
from qdequant.server.fields import Fields, ListOf


class _TokenizeBody(Fields):
    content: str | None = None
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False
    prompt: str | None = None
    add_special_tokens: bool = True


class _DetokenizeBody(Fields):
    tokens: ListOf[int]


def tokenize(given: Mapping[str, Any], served: Served) -> dict[str, Any]:
    """Each server's name for the text comes with that server's default for the start token."""
    body, model = _TokenizeBody.read(given), served.model
    if body.content is not None:
        ids = model.encode(body.content, add_special=body.add_special, parse_special=body.parse_special)
    elif body.prompt is not None:
        ids = model.encode(body.prompt, add_special=body.add_special_tokens, parse_special=body.parse_special)
    else:
        raise ApiError(400, "the body must have a text as 'content' or 'prompt', found neither", param="content")
    answer = {"tokens": ids, "count": len(ids), "max_model_len": served.context}
    if body.with_pieces:
        entries = {token: {"id": token, "piece": _piece(model.token_bytes(token))} for token in set(ids)}
        answer["tokens"] = [entries[token] for token in ids]
    return answer


def detokenize(given: Mapping[str, Any], served: Served) -> dict[str, Any]:
    text = served.model.decode(_DetokenizeBody.read(given).tokens)
    return {"content": text, "prompt": text}


def describe_tokenizer(served: Served) -> dict[str, str | None]:
    """With these, lm-evaluation-harness needs no tokenizer of its own."""
    ids = {role: stated_id(served.metadata, role) for role in ("bos", "eos")}
    return {
        f"{role}_token": None if token is None else token_texts(served.metadata)[token] for role, token in ids.items()
    }


def _piece(spelling: bytes) -> str | list[int]:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return list(spelling)
