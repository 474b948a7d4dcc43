"""`qdequant serve`."""

import functools
import os
import sys
import warnings
from pathlib import Path
from typing import Any

from qdequant.cli.terminal import counted, printable, warn
from qdequant.files import GGUFFile
from qdequant.files.gguf_file import model_of
from qdequant.models.model import Model

try:
    from qdequant.server import lifecycle
    from qdequant.server.app import build_app
    from qdequant.server.exchange import Served
    from qdequant.server.fields import sampling_defaults
    from qdequant.server.guards import Access, host_name
    from qdequant.server.service import Service
except ModuleNotFoundError as error:
    raise ImportError(f"serve needs {error.name}: pip install 'qdequant[server]'", name=error.name) from error

_KEY_VARIABLE = "QDEQUANT_API_KEY"
_SAMPLING_FLAGS = "max_tokens", "temperature", "top_k", "top_p", "min_p", "seed"


def serve(
    path: str,
    *,
    host: str,
    port: int,
    api_key: str | None,
    no_api_key: bool,
    allowed_hosts: list[str],
    allowed_origins: list[str],
    alias: str | None,
    max_queue: int,
    drain_timeout: float,
    thinking: bool | None,
    capacity: int | None,
    max_sequences: int | None,
    adapter: tuple[str, float] | None,
    **model_options: Any,
) -> None:
    flags = {name: model_options.pop(name) for name in _SAMPLING_FLAGS}
    family, address, is_on_loopback = lifecycle.resolve(host, port)
    key = None if no_api_key else _checked_key(api_key, host, is_on_loopback)
    hosts = {host_name(name) for name in (host, *allowed_hosts)}
    access = Access(key, hosts, {origin.lower().removesuffix("/") for origin in allowed_origins}, is_on_loopback)
    with lifecycle.bind(family, address) as listener:
        with GGUFFile(path) as file:
            metadata = model_of(file).metadata
            defaults = sampling_defaults(flags, metadata)
            model = Model(
                file,
                capacity=capacity or "auto",
                max_sequences=max_sequences or "auto",
                adapter=adapter,
                **model_options,
                progress=sys.stderr.isatty(),
            )
        with model:
            _try_chat(model)
            served = Served(model, alias or _name_of(path), metadata, defaults, thinking)
            greeting = _greeting(served, adapter, lifecycle.url_of(listener), key is not None)
            service = Service(served, max_queue)
            greet = functools.partial(print, greeting, flush=True)
            lifecycle.run(build_app(service, access), service, listener, drain_timeout, greet)


def _checked_key(given: str | None, host: str, is_on_loopback: bool) -> str | None:
    key = os.environ.get(_KEY_VARIABLE) if given is None else given
    if key is None and not is_on_loopback:
        raise ValueError(
            f"other machines can reach {host}, so give a key with --api-key or {_KEY_VARIABLE}, or pass --no-api-key"
        )
    if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
        found = "another" if key else "an empty one"
        raise ValueError(f"the key must be printable ASCII, without a space at either end, found {found}")
    return key


def _try_chat(model: Model) -> None:
    """Also spares the first request the seconds in which the tokenizer is built and the template's process starts."""
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as doubts:
        try:
            model.prepare_text()
            model.chat_prompt([{"role": "user", "content": "Hi"}])
        except (ValueError, NotImplementedError) as error:
            warn(f"a chat was tried and refused: {error}")
    for doubt in doubts:
        warn(str(doubt.message))


def _name_of(path: str) -> str:
    """Clients do not learn where a file lies."""
    return printable(Path(path).name.removesuffix(".gguf") if Path(path).is_file() else path)


def _greeting(served: Served, adapter: tuple[str, float] | None, url: str, has_key: bool) -> str:
    model = served.model
    whole_context = f" of the model's {model.context_length:,}" if served.context < model.context_length else ""
    temperature, top_p, min_p = (served.defaults[name] for name in ("temperature", "top_p", "min_p"))
    top_k = min(served.defaults["top_k"], model.vocab_size)
    lines = [
        f"model: {printable(served.name)}, with a context of {served.context:,}{whole_context} tokens",
        *([f"adapter: {printable(adapter[0])}, at a scale of {adapter[1]:g}"] if adapter else []),
        f"cache: {counted(model.capacity, 'token')}, for up to {counted(model.max_sequences, 'sequence')} at once",
        f"sampling: temperature {temperature:g}, top-k {top_k}, top-p {top_p:g}, min-p {min_p:g}",
        f"listening {'with' if has_key else 'without'} a key on {url}",
    ]
    return "\n".join(lines)
