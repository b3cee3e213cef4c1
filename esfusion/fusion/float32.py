"""The engines compute in IEEE single precision."""

import functools
import math
from ctypes import c_float

# The least positive float32, as Java prints it.
SMALLEST = 1.4e-45


def f32(value: float) -> float:
    return c_float(value).value


def above(value: float) -> float:
    """Returns the next float32 after one that is not negative."""
    return f32(value + max(math.ulp(value) * 2**29, SMALLEST))


@functools.lru_cache(maxsize=4096)  # RRF gives the same few scores again and again
def printed(value: float) -> float:
    """Returns a float32 with the fewest digits that identify it, which is how the engines print one."""
    exact = f32(value)
    if exact == f32(SMALLEST):
        return SMALLEST
    return next((short for digits in (6, 7, 8, 9) if f32(short := float(f"{exact:.{digits}g}")) == exact), exact)
