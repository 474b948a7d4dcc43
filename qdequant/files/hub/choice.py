"""Which of a repository's files a name means. Files are given by their paths within the repository."""

import re
from collections.abc import Collection, Iterable

from qdequant.files.hub.names import HubName
from qdequant.files.shards import SHARD_NAME, shard_path

_DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")
"""llama.cpp's, in its order."""
_DRAFTER = r"(?:mtp|dflash\d?|eagle3|dspark|draft)"
_COMPANION = re.compile(rf"(?:(?i:mmproj|imatrix)|{_DRAFTER}-)[^/]*$|(?i:^{_DRAFTER}/)")
"""Files that go with a model. Case matters in a drafter's name, since `-MTP-` marks a whole model with that block."""


def shards_of(file: str) -> list[str]:
    """All the files that `file` is read with, in order."""
    if not (shard := SHARD_NAME.fullmatch(file)):
        return [file]
    return [shard_path(shard, number) for number in range(1, int(shard["count"]) + 1)] or [file]


def candidates(name: HubName, files: Collection[str]) -> list[str]:
    """One file of each model that the name may mean."""
    if name.file:
        return [name.file] if name.file in files else []
    models = [file for file in _models(files) if not name.folder or file.startswith(f"{name.folder}/")]
    if name.quant:
        return _with_quant(models, name.quant)
    return next(filter(None, (_with_quant(models, quant) for quant in _DEFAULT_QUANTS)), models)


def only_candidate(name: HubName, found: list[str], files: Collection[str]) -> str:
    """Raises unless exactly one model was `found` among the repository's `files`."""
    if len(found) > 1:
        advice = f"give one's quant or its file, as in hf.co/{name.repository}/{found[0]}"
        raise ValueError(f"{name.text} must mean one model, found {len(found)}: {', '.join(found)}; {advice}")
    if not found:
        raise FileNotFoundError(f"{name.text}: no such model; the repository has {listed(files)}")
    return found[0]


def listed(files: Collection[str]) -> str:
    return ", ".join(_models(files)) or "no GGUF model"


def _models(files: Iterable[str]) -> list[str]:
    """The first file of each model. One that is there both whole and split counts once, as the whole file."""
    by_stem: dict[str, str] = {}
    for file in sorted(files):
        if file.lower().endswith(".gguf") and not _COMPANION.search(file):
            if shard := SHARD_NAME.fullmatch(file):
                by_stem.setdefault(shard["stem"], file)
            else:
                by_stem[file[: -len(".gguf")]] = file
    return list(by_stem.values())


def _with_quant(models: list[str], quant: str) -> list[str]:
    """The quant must be a whole word of the path, so F16 is not BF16. Q4_K_M means UD-Q4_K_M only if it is alone."""

    def having(word: str) -> list[str]:
        return [file for file in models if re.search(rf"(?:^|[-./]){re.escape(word)}[-./]", file, re.I)]

    found, dynamic = having(quant), having(f"UD-{quant}")
    return [file for file in found if file not in dynamic] or found
