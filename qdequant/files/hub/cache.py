"""What huggingface_hub's cache holds of a repository, for when the hub does not answer."""

from pathlib import Path

from qdequant.files.hub.choice import shards_of
from qdequant.files.hub.names import DEFAULT_REVISION, HubName


def downloaded_files(cache: Path, name: HubName) -> dict[str, Path]:
    """Each file that is there with all its shards, and the latest snapshot that has it. Later snapshots come first."""
    downloaded: dict[str, Path] = {}
    for snapshot in _snapshots(cache / f"models--{name.repository.replace('/', '--')}", name.revision):
        files = _files_under(snapshot)
        downloaded |= {file: snapshot for file in files - downloaded.keys() if files.issuperset(shards_of(file))}
    return downloaded


def _snapshots(repository: Path, revision: str) -> list[Path]:
    """A revision's folders, the latest first.

    A snapshot has only the files that were asked for at its commit, and any download moves the branch on. So the
    default branch also gets the snapshots that no ref names any more.
    """
    refs = {ref: (repository / "refs" / ref).read_text().strip() for ref in _files_under(repository / "refs")}
    snapshots = sorted(repository.glob("snapshots/*"), key=lambda folder: -folder.stat().st_mtime_ns)
    current = [folder for folder in snapshots if folder.name == refs.get(revision, revision)]
    earlier = [folder for folder in snapshots if folder.name not in refs.values()]
    return current + earlier if revision == DEFAULT_REVISION else current


def _files_under(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
