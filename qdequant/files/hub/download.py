"""From a name to a file in huggingface_hub's cache. That library has the transfers, their bars, locks and tokens."""

from pathlib import Path, PurePosixPath
from typing import Any

from qdequant.files.hub.cache import downloaded_files
from qdequant.files.hub.choice import candidates, listed, only_candidate, shards_of
from qdequant.files.hub.names import HubName

_LOG_IN = "give a token by `hf auth login` or HF_TOKEN"


def download(name: HubName) -> str:
    """The path of the model's first file, which has its other shards beside it."""
    hub = _import_hub()
    hub.utils.validate_repo_id(name.repository)
    try:
        about = hub.model_info(name.repository, revision=name.revision, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:  # the library lets its HTTP client's own errors through
        return _from_cache(hub, name, error)
    files = {sibling.rfilename for sibling in about.siblings or ()}
    first, *others = shards = shards_of(only_candidate(name, candidates(name, files), files))
    if missing := [shard for shard in shards if shard not in files]:
        raise FileNotFoundError(f"{name.text}: a shard is missing: the repository has no {missing[0]}")
    try:
        # Asking by the revision records it for offline use. The other shards must then come from the same commit.
        path: str = hub.hf_hub_download(name.repository, first, revision=name.revision)
        snapshot = Path(path).parents[len(PurePosixPath(first).parents) - 1]
        for shard in others:
            hub.hf_hub_download(name.repository, shard, revision=snapshot.name)
    except Exception as error:
        raise _explained(hub, name, error) from error
    return path


def _from_cache(hub: Any, name: HubName, error: Exception) -> str:
    """The downloaded model that the name means, where the hub has answered with `error` or not at all."""
    snapshots = downloaded_files(Path(hub.constants.HF_HUB_CACHE), name)
    if not (found := candidates(name, snapshots)):
        note = f"; the cache has only {listed(snapshots)}" if snapshots else ""
        raise _explained(hub, name, error, note) from error
    latest = next(snapshot for file, snapshot in snapshots.items() if file in found)  # a file may have been renamed
    return str(latest / only_candidate(name, [file for file in found if snapshots[file] == latest], snapshots))


def _explained(hub: Any, name: HubName, error: Exception, note: str = "") -> OSError:
    """An error of one line, in place of the library's page."""

    def line(cause: str) -> str:
        return f"{name.text}: {cause}{note}"

    if isinstance(error, hub.errors.GatedRepoError):
        return PermissionError(line(f"the repository is gated: ask for access on its page, and {_LOG_IN}"))
    if isinstance(error, hub.errors.RepositoryNotFoundError):
        return FileNotFoundError(line(f"no such repository; if it is private, {_LOG_IN}"))
    if isinstance(error, hub.errors.RevisionNotFoundError):
        return FileNotFoundError(line(f"the repository has no revision {name.revision!r}"))
    if isinstance(error, hub.errors.OfflineModeIsEnabled):
        return FileNotFoundError(line("not downloaded, and HF_HUB_OFFLINE is set"))
    cause = " ".join(str(error).split()) or type(error).__name__
    return OSError(line(f"not downloaded from {hub.constants.ENDPOINT}: {cause}"))


def _import_hub() -> Any:
    try:
        import huggingface_hub.constants
        import huggingface_hub.errors
        import huggingface_hub.utils
    except ImportError as error:
        message = "a model by name needs huggingface_hub: pip install 'qdequant[text]'"
        raise ImportError(message, name="huggingface_hub") from error
    return huggingface_hub
