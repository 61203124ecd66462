"""Turning a strip of squared distances into kernel entries, in place.

A loop chooses the function by one integer: small ones number the built-in kernels, and any other is
the address of a C function that wraps a user's. So one cached tile loop serves them all.
"""

import ctypes
import math
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import numpy as np
from numba.core.registry import CPUDispatcher

import mfree.backends.cpu.elementary  # noqa: F401  (teaches packs `exp` and `sqrt`)
from mfree.backends.cpu import compiler, jit
from mfree.backends.cpu.pointers import at, call
from mfree.backends.cpu.simd import load, store, width, zero_registers
from mfree.backends.radial import RADIAL_FUNCTIONS

_gaussian, _matern12, _matern32, _matern52 = map(jit.inline, RADIAL_FUNCTIONS.values())
_SAMPLED_DISTANCES = np.array([0, 0.013, 0.17, 0.61, 1.3, 4.7, 29])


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


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(part) for part in code.co_consts if isinstance(part, types.CodeType))
    return set(code.co_names).union(*inner)


def _variables(function: types.FunctionType) -> dict[str, Any]:
    """The globals that a function may read, and what it closes over under names of their own."""
    scope = function.__globals__
    values = {name: scope[name] for name in _names(function.__code__) & scope.keys()}
    for place, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):  # not yet assigned
            values[f"cell {place}"] = cell.cell_contents
    return values


def _frozen(function: Any, known: dict[str, Any], callers: tuple[Any, ...] = ()) -> Any:
    """A copy of a plain function with its own variables: those `known`, or else today's."""
    if not isinstance(function, types.FunctionType):
        return function
    callers, values = (*callers, function), _variables(function) | known
    for name, value in values.items():
        if type(value) in (np.ndarray, list, dict):
            values[name] = value.copy()
        elif isinstance(value, CPUDispatcher) and value.py_func not in callers:
            # It would read its own globals anew for each type of argument.
            values[name] = compiler.user_function(_frozen(value.py_func, {}, callers))
    cells = tuple(
        types.CellType(values.pop(f"cell {place}")) if f"cell {place}" in values else cell
        for place, cell in enumerate(function.__closure__ or ())
    )
    module = {name: function.__globals__.get(name) for name in ("__name__", "__package__")}
    copy = types.FunctionType(
        function.__code__, module | values, function.__name__, function.__defaults__, cells
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class FrozenFunction:
    """A user's function of r as it is now, though it is compiled later, once for each dtype."""

    def __init__(self, given: Callable[..., Any]) -> None:
        self._given = given
        self.function = _frozen(getattr(given, "py_func", given), {})
        self._samples = self._sample()

    def __getstate__(self) -> tuple[Any, ...]:
        # A function pickles by its name, so the numbers that it read go beside it.
        is_plain = isinstance(self.function, types.FunctionType)
        values = _variables(self.function) if is_plain else {}
        numbers = {n: v for n, v in values.items() if np.isscalar(v) or type(v) is np.ndarray}
        return self._given, numbers, self._samples

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._given, numbers, self._samples = state
        self.function = _frozen(getattr(self._given, "py_func", self._given), numbers)

    def _sample(self) -> np.ndarray:
        samples = np.zeros((len(_SAMPLED_DISTANCES), 1))
        for r, sample in zip(_SAMPLED_DISTANCES, samples, strict=True):
            for argument in (r, np.array([r])):  # it may take only one of these, or not this r
                with suppress(Exception), np.errstate(all="ignore"):
                    sample[:] = self.function(argument)
                    break
        return samples

    def require_unchanged(self) -> None:
        """What it reaches through an object, a module or another function cannot be copied."""
        if not np.allclose(self._sample(), self._samples, rtol=1e-9, atol=1e-14, equal_nan=True):
            raise ValueError(
                "the kernel's function has changed its values since the Kernel was made. "
                "Make a new Kernel, or leave what the function reads as it was"
            )


def _compile(function: Callable[..., Any], dtype: np.dtype) -> Any:
    """The user's function of r as a C function, on packs if it can be; None if Numba cannot."""
    signature = numba.void(numba.types.CPointer(numba.from_dtype(dtype)), numba.intp)
    for loop in (_over_packs, _over_scalars):
        # A failure here only means a slower route, on which a real fault raises as itself.
        with suppress(Exception):
            of_distance = compiler.user_function(function)
            of_squared = compiler.user_function(lambda s: of_distance(math.sqrt(s)))  # noqa: B023
            return compiler.callback(loop(of_squared), signature)
    return None


class Profile:
    """A built-in kernel's name or a user's function of r, ready for the tile loops."""

    def __init__(self, kind: str | Callable[..., Any], dtype: np.dtype) -> None:
        self._kind, self._dtype = kind, dtype
        self._compiled = None if isinstance(kind, str) else _compile(kind, dtype)
        self.calls_python = callable(kind) and not self._compiled

    def run(self, loop: Callable[..., Any], *arguments: Any) -> None:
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
