"""Where variables lie. Addresses depend on the text alone, so all copies of a module share their decoded kernels."""

from collections.abc import Iterable

from qdequant.sizes import round_up

from .errors import EmulatorError
from .parser import Declaration, ParsedEntry

# The top byte of a generic address names its space. Host addresses, which are global, have a zero there.
WINDOW_SHIFT = 56
WINDOWS = {space: tag << WINDOW_SHIFT for tag, space in enumerate(("global", "shared", "local", "const", "param"))}

_CONSTANT_BANK_BYTES = 64 * 1024
_STATIC_SHARED_BYTES = 48 * 1024
ABOVE_HOST_ADDRESSES = 1 << 52
_SPACING = 1 << 20


def _spread(variables: Iterable[Declaration], address: int) -> dict[Declaration, int]:
    """Gives the variables addresses with wide gaps, so that running off one variable does not land in the next."""
    addresses = {}
    for variable in variables:
        addresses[variable] = address
        address += round_up(variable.size, _SPACING) + _SPACING
    return addresses


def pack(variables: Iterable[Declaration]) -> tuple[dict[Declaration, int], int]:
    """The variables' offsets when each follows the last, aligned, and where the last one ends."""
    addresses = {}
    end = 0
    for variable in variables:
        addresses[variable] = round_up(end, variable.alignment)
        end = addresses[variable] + variable.size
    return addresses, end


def _in_space(variables: Iterable[Declaration], space: str) -> list[Declaration]:
    return [variable for variable in variables if variable.space == space]


def place_module_variables(variables: list[Declaration]) -> dict[Declaration, int]:
    constants = _in_space(variables, "const")
    _, constant_bytes = pack(constants)
    if constant_bytes > _CONSTANT_BANK_BYTES:
        raise EmulatorError(f"the constant bank holds {_CONSTANT_BANK_BYTES} bytes, found {constant_bytes}")
    return _spread(constants, _SPACING) | _spread(_in_space(variables, "global"), ABOVE_HOST_ADDRESSES)


class AddressMap:
    """The addresses of all that one kernel can name."""

    def __init__(self, entry: ParsedEntry, module_addresses: dict[Declaration, int]) -> None:
        shared = _in_space(entry.variables, "shared")
        static = [variable for variable in shared if variable.size]
        # All dynamic arrays start at one address, behind the static ones, that suits the strictest of them.
        dynamic = sorted((v for v in shared if not v.size), key=lambda variable: -variable.alignment)
        shared_addresses, self.static_shared_bytes = pack(static + dynamic)
        if self.static_shared_bytes > _STATIC_SHARED_BYTES:
            raise EmulatorError(
                f"static shared memory is at most {_STATIC_SHARED_BYTES} bytes, found {self.static_shared_bytes}"
            )
        local_addresses, self.local_bytes = pack(_in_space(entry.variables, "local"))
        self.addresses = module_addresses | shared_addresses | local_addresses | _spread(entry.parameters, _SPACING)
