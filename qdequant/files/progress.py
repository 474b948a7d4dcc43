"""The progress bar of long transfers."""

import contextlib
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(label: str, total_bytes: int | None, shown: bool) -> Iterator[Callable[[int], object]]:
    """Gives a function to call with each number of bytes done. The bar goes to stderr."""
    if not shown:
        yield lambda nbytes: None
        return
    from tqdm import tqdm

    with tqdm(desc=label, total=total_bytes, unit="B", unit_scale=True) as bar:
        yield bar.update
