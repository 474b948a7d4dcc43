"""Models by name, from the Hugging Face hub. Nothing else in the package reaches the network."""

import errno
import os

from qdequant.files.hub.download import download
from qdequant.files.hub.names import is_hub_name, parse_name, resembles_hub_name

__all__ = ["local_path"]


def local_path(source: str | os.PathLike[str]) -> str:
    """The path of a model's file, which is downloaded first if `source` is a name on the hub.

    A file that exists wins over a name. A path object is never a name, since pathlib drops the `./` that marks a path
    as local.
    """
    path = os.fsdecode(source)
    if not resembles_hub_name(path) or os.path.isfile(path):  # noqa: PTH113 (a Path raises if the name is too long)
        return path
    if isinstance(source, str) and is_hub_name(source):
        return download(parse_name(source))
    advice = "a name on the hub must be a str that has not been through pathlib"
    raise FileNotFoundError(errno.ENOENT, f"{os.strerror(errno.ENOENT)}, and {advice}", path)
