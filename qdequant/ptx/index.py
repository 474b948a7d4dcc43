"""Small integers that are partly known while the kernel is being written."""

from __future__ import annotations

from qdequant.ptx.values import Int, R

_ANY_ALIGNMENT = 1 << 31


class Index:
    """`register + constant`, where `mask` has every bit that the register may have set.

    The same arithmetic then serves any kernel: what it knows beforehand folds into immediates and address offsets,
    and the rest becomes instructions that neighbouring indices share. Only powers of two divide for free.
    """

    __slots__ = ("constant", "mask", "register")

    def __init__(self, register: Int | None = None, mask: int = 0, constant: int = 0) -> None:
        self.register = register if mask else None
        self.mask = mask
        self.constant = constant

    @property
    def value(self) -> Int | int:
        return self.constant if self.register is None else self.register + self.constant

    @property
    def alignment(self) -> int:
        """A power of two that divides the register."""
        return self.mask & -self.mask or _ANY_ALIGNMENT

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.register, self.mask, self.constant + other)
        if other.register is None:
            return self + other.constant
        if self.register is None:
            return other + self.constant
        carries = self.mask & other.mask
        mask = (
            _span(self.mask + other.mask, min(self.alignment, other.alignment)) if carries else self.mask | other.mask
        )
        return Index(self.register + other.register, mask, self.constant + other.constant)

    def __mul__(self, factor: int) -> Index:
        if self.register is None:
            return Index(constant=self.constant * factor)
        mask = self.mask * factor
        if factor.bit_count() > 1:
            mask = _span(mask, self.alignment * (factor & -factor))
        return Index(self.register * factor, mask, self.constant * factor)

    def __floordiv__(self, divisor: int) -> Index:
        if self.register is not None and divisor.bit_count() != 1:
            return Index((self.register + self.constant) // divisor, _span((self.mask + self.constant) // divisor, 1))
        this = self._without_carries()
        mask = this.mask // divisor
        register = this.register // divisor if mask and this.register is not None else None
        return Index(register, mask, this.constant // divisor)

    def __mod__(self, divisor: int) -> Index:
        if self.register is not None and divisor.bit_count() != 1:
            return Index((self.register + self.constant) % divisor, _span(divisor - 1, 1))
        this = self._without_carries()
        mask, register = this.mask % divisor, this.register
        if register is not None and 0 != mask != this.mask:
            register &= mask
        return Index(register, mask, this.constant % divisor)

    def choose(self, if_zero: R, otherwise: R) -> R:
        value = self.value
        if isinstance(value, int):
            return otherwise if value else if_zero
        return value.equals(0).select(if_zero, otherwise)

    def _without_carries(self) -> Index:
        """The same number, with no bit common to the register and the constant, so that each divides alone."""
        if self.register is None or not self.mask & self.constant:
            return self
        alignment = min(self.alignment, self.constant & -self.constant)
        return Index(self.register + self.constant, _span(self.mask + self.constant, alignment))


def _span(largest: int, alignment: int) -> int:
    """The bits that multiples of `alignment` up to `largest` may have."""
    return (1 << largest.bit_length()) - alignment
