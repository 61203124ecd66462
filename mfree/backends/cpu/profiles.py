"""Turning a strip of squared distances into kernel entries, in place.

A loop chooses the function by one integer: small ones number the built-in kernels, and any other is
the address of a C function that wraps a user's. So one cached tile loop serves them all.
"""

import ctypes
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import numpy as np

import mfree.backends.cpu.elementary  # noqa: F401  (teaches packs `exp` and `sqrt`)
from mfree.backends.cpu import compiler, jit
from mfree.backends.cpu.pointers import at, call
from mfree.backends.cpu.simd import load, store, width, zero_registers
from mfree.backends.radial import RADIAL_FUNCTIONS

_gaussian, _matern12, _matern32, _matern52 = map(jit.inline, RADIAL_FUNCTIONS.values())


def _over_packs(function: Any) -> Callable[[Any, int], None]:
    def evaluate(values: Any, count: int) -> None:
        like = zero_registers(values, 6)  # independent chains hide the polynomial's latency
        for start in range(0, count, width(like)):
            store(function(load(like, at(values, start))), at(values, start))

    # Cached loops from different processes share the helpers that have the same name.
    evaluate.__qualname__ += f"_{function.py_func.__name__}"
    return evaluate


def _over_scalars(function: Any) -> Callable[[Any, int], None]:
    def evaluate(values: Any, count: int) -> None:
        for i in range(count):
            values[i] = function(values[i])

    return evaluate


_GAUSSIAN, _MATERN12, _MATERN32, _MATERN52 = (
    jit.helper(_over_packs(function)) for function in (_gaussian, _matern12, _matern32, _matern52)
)


@jit.helper
def apply_profile(profile: int, values: Any, count: int) -> None:
    """Replace `count` squared distances, rounded up to whole packs, by the kernel's values."""
    if profile == 0:
        _GAUSSIAN(values, count)
    elif profile == 1:
        _MATERN12(values, count)
    elif profile == 2:
        _MATERN32(values, count)
    elif profile == 3:
        _MATERN52(values, count)
    else:
        call(profile, (values, count))


def _compile(function: Callable[..., Any], dtype: np.dtype) -> Any:
    """The user's function of r as a C function, on packs if it can be; None if Numba cannot."""
    signature = numba.void(numba.types.CPointer(numba.from_dtype(dtype)), numba.intp)
    for loop in (_over_packs, _over_scalars):
        # A failure here only means a slower route, on which a real fault raises as itself.
        with suppress(Exception):
            of_distance = compiler.user_function(getattr(function, "py_func", function))
            of_squared = compiler.user_function(lambda s: of_distance(math.sqrt(s)))  # noqa: B023
            return compiler.callback(loop(of_squared), signature)
    return None


class Profile:
    """A built-in kernel's name or a user's function of r, ready for the tile loops."""

    def __init__(self, kind: str | Callable[..., Any], dtype: np.dtype) -> None:
        self._kind, self._dtype = kind, dtype
        # Compiled anew for each kernel, since compiling freezes the globals that it reads.
        self._compiled = None if isinstance(kind, str) else _compile(kind, dtype)

    def run(self, loop: Callable[..., None], *arguments: Any) -> None:
        """Call `loop(*arguments, profile)` with the integer for `apply_profile`."""
        kind = self._kind
        if isinstance(kind, str):
            return loop(*arguments, list(RADIAL_FUNCTIONS).index(kind))
        if self._compiled:
            return loop(*arguments, self._compiled.address)

        failures: list[BaseException] = []
        pointer_type = ctypes.POINTER(np.ctypeslib.as_ctypes_type(self._dtype))

        @ctypes.CFUNCTYPE(None, pointer_type, ctypes.c_ssize_t)
        def through_numpy(pointer: Any, count: int) -> None:
            try:
                if not failures:
                    values = np.ctypeslib.as_array(pointer, (count,))
                    values[:] = kind(np.sqrt(values))
            except BaseException as failure:  # nothing may unwind through compiled code
                failures.append(failure)

        loop(*arguments, ctypes.cast(through_numpy, ctypes.c_void_p).value or 0)
        if failures:
            raise failures[0]
