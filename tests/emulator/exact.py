"""Floating point by rational arithmetic: an oracle that shares no method with the emulator."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np

DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
ROUNDINGS = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}


def rounded(number, name, rounding="rn"):
    """The float nearest to a rational number, in that direction."""
    number, limits = Fraction(number), ml_dtypes.finfo(DTYPES[name])
    exponent = number.numerator.bit_length() - number.denominator.bit_length()
    exponent -= abs(number) < Fraction(2) ** exponent
    quantum = Fraction(2) ** (max(exponent, int(limits.minexp)) - int(limits.nmant))
    result = abs(ROUNDINGS[rounding](number / quantum) * quantum)
    if result > float(limits.max):
        result = math.inf if rounding in ("rn", "rp" if number > 0 else "rm") else limits.max
    return -float(result) if number < 0 else float(result)


def apply(function, name, rounding, *inputs):
    rows = zip(*(array.astype(np.float64).tolist() for array in inputs), strict=True)
    return np.array([rounded(function(*map(Fraction, row)), name, rounding) for row in rows]).astype(DTYPES[name])


def random_floats(name, seed, count=300):
    """Finite and not zero: half of them of any magnitude, and half near one, where sums cancel and tie."""
    rng = np.random.default_rng(seed)
    dtype = np.dtype(DTYPES[name])
    infinity = np.array(np.inf, dtype).view(f"u{dtype.itemsize}")
    anywhere = rng.integers(1, infinity, count, infinity.dtype).view(dtype)
    magnitudes = np.where(rng.random(count) < 0.5, anywhere, rng.uniform(0.25, 4, count).astype(dtype))
    return np.where(rng.random(count) < 0.5, magnitudes, -magnitudes)
