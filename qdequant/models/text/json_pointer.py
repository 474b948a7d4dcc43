"""Follows the `$ref` of a JSON schema."""

import urllib.parse
from typing import Any


def target_of(reference: object, root: Any) -> object:
    """What the reference points to within `root`, or None if it is broken or leads elsewhere."""
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    try:
        for step in urllib.parse.unquote(reference).split("/")[1:]:
            root = root[int(step) if isinstance(root, list | tuple) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return root
