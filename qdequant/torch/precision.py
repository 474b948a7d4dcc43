"""The precision of `F.linear` on packed weights, which is one setting for the process, as torch's own are."""

from qdequant.arguments import check_choice
from qdequant.ops.linear.call import PRECISIONS

current = "float16"


class set_precision:
    """Takes "float16", or "int8" to allow 8-bit products wherever they are faster. A `with` undoes it at its end."""

    def __init__(self, precision: str) -> None:
        global current
        check_choice(precision, "precision", PRECISIONS)
        self._earlier, current = current, precision

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        set_precision(self._earlier)
