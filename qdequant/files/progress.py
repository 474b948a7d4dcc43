"""The progress bar of long jobs."""

import contextlib
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(label: str, total: int | None, shown: bool, unit: str = "B") -> Iterator[Callable[[int], object]]:
    """Gives a function to call with each number of units done. The bar goes to stderr."""
    if not shown:
        yield lambda count: None
        return
    from tqdm import tqdm

    with tqdm(desc=label, total=total, unit=unit, unit_scale=unit == "B") as bar:
        yield bar.update
