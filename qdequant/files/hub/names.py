"""The spellings of a model on the hub: its short names, and the URLs of its pages and files."""

import re
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote

DEFAULT_REVISION = "main"

_HOST = r"(?:hf|(?:www\.)?huggingface)\.co/"
_START = re.compile(rf"(?:https?://)?{_HOST}", re.I | re.A)
_COLLAPSED_START = re.compile(rf"https?:/{_HOST}", re.I | re.A)
"""What pathlib makes of a URL."""
_PART = r"\w(?:[\w.-]*\w)?"
_PATH = re.compile(
    rf"""(?!(?:datasets|spaces)/) (?P<repository>{_PART}/{_PART})
    (?: :(?P<quant>[\w.-]+)
      | /tree/(?P<tree_revision>refs/pr/\d+|[^/]+) (?:/(?P<folder>.+?))?
      | (?:/(?:blob|resolve)/(?P<file_revision>refs/pr/\d+|[^/]+))? /(?P<file>.+\.(?i:gguf))
    )? /?""",
    re.X | re.A,
)


class HubName(NamedTuple):
    text: str
    """The name as it was given, without a URL's query, for messages."""
    repository: str
    revision: str = DEFAULT_REVISION
    quant: str | None = None
    file: str | None = None
    folder: str | None = None


def is_hub_name(text: str) -> bool:
    return bool(_START.match(text))


def resembles_hub_name(text: str) -> bool:
    return is_hub_name(text) or bool(_COLLAPSED_START.match(text))


def parse_name(text: str) -> HubName:
    text, _, query = text.partition("#")[0].partition("?")
    found = _PATH.fullmatch(_START.sub("", text, count=1))
    if not found:
        forms = "hf.co/OWNER/REPO[:QUANT], hf.co/OWNER/REPO/FILE.gguf, or the URL of a model's page or GGUF file"
        raise ValueError(f"a name on the hub must be {forms}, found {text!r}")
    parts = {key: unquote(part) for key, part in found.groupdict().items() if part}
    shown_file = dict(parse_qsl(query)).get("show_file_info")  # a model's page with one file's panel open
    return HubName(
        text,
        parts["repository"],
        revision=parts.get("tree_revision") or parts.get("file_revision") or DEFAULT_REVISION,
        quant=parts.get("quant"),
        file=parts.get("file", shown_file),
        folder=parts.get("folder"),
    )
