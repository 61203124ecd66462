"""The JIT policy: every compiled function in mfree is made by a decorator from this module."""

import hashlib
import os
import re
import threading
import types
from collections.abc import Callable
from contextlib import suppress
from functools import cache as memoize
from pathlib import Path
from typing import Any

import numba

from mfree.backends.cpu.pointers import call
from mfree.backends.cpu.workers import for_each_worker

# Without "nnan" and "ninf", so that NaN is still seen.
_OPTIONS = {
    "fastmath": {"contract", "reassoc", "nsz"},
    "error_model": "numpy",
    "nogil": True,
}
_SOURCES = sorted(Path(__file__).parents[1].rglob("*.py"))

# Held by whoever is using Numba's threads, which some threading layers cannot share.
_pool = threading.Lock()


def _retire_inherited_pool() -> None:
    """GNU OpenMP kills a forked child that uses its parent's threads, so the child stays serial."""
    with suppress(ValueError):  # raised if the parent never started them
        numba.threading_layer()
        _pool.acquire(blocking=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_retire_inherited_pool)


@memoize
def _digest(path: Path) -> str:
    """Numba's cache key ignores compile options and helpers in other files. This covers both."""
    source = path.read_text("utf-8") if path in _SOURCES else ""
    imports = " ".join(re.findall(r"^\w+ mfree\.backends\..*", source, re.MULTILINE))
    names = set(re.findall(r"\w+", imports)) - {path.stem}
    helpers = [_digest(other) for other in _SOURCES if other.stem in names]
    return hashlib.sha256("".join([source, *helpers]).encode()).hexdigest()[:8]


def _renamed(function: Any, like: Any, variant: str, **names: Any) -> Any:
    """A copy with further global names, and a cache entry that follows the source of `like`."""
    scope = function.__globals__ | names if names else function.__globals__
    copy = types.FunctionType(
        function.__code__, scope, None, function.__defaults__, function.__closure__
    )
    path = Path(like.__code__.co_filename)
    copy.__qualname__ = f"{path.stem}_{like.__qualname__}_{variant}_{_digest(path)}"
    return copy


def _compile(function: Any, *, cache: bool = False, **options: Any) -> Any:
    dispatcher = numba.njit(**_OPTIONS, no_cfunc_wrapper=True, **options)(function)
    if cache:
        with suppress(RuntimeError):  # raised where no folder is writable
            dispatcher.enable_caching()
    return dispatcher


def serial(function: Callable[..., Any]) -> Any:
    """Compile a loop that Python calls, and that runs on the calling thread."""
    return _compile(_renamed(function, function, "serial"), cache=True)


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only compiled code calls."""
    return _compile(_renamed(function, function, "helper"), no_cpython_wrapper=True)


def inline(function: Callable[..., Any]) -> Any:
    """Compile a helper that must dissolve into its caller, to keep its values in registers."""
    return _compile(
        _renamed(function, function, "inline"), no_cpython_wrapper=True, forceinline=True
    )


def _launch(task: int, frame: int, workers: int) -> None:
    for worker in numba.prange(workers):
        call(task, (frame, numba.intp(worker)))


@memoize
def _launcher() -> Any:
    """mfree's only `prange`. Each would take a second to compile, and need a serial twin."""
    function, signature = _renamed(_launch, _launch, "C"), numba.void(*[numba.intp] * 3)
    with suppress(RuntimeError):  # raised where no folder is writable
        return numba.cfunc(signature, parallel=True, cache=True)(function)
    return numba.cfunc(signature, parallel=True)(function)


# Each loop has a copy of `_enter` with its own `_loop`. A closure would never hit the disk cache.
_loop: Any = None


def _enter(launcher: int, workers: int, *arguments: Any) -> float:
    return for_each_worker(_loop, launcher, workers, arguments)


def parallel(function: Callable[..., Any], *, cache: bool = True) -> Callable[..., float]:
    """Compile one worker's part, `function(worker, workers, ...)`, as a call `(workers, ...)`.

    That returns the sum of what the workers return. They run in turn in a forked child, and while
    another thread holds the pool; the work is split in the same way, so it adds in the same order.
    """
    enter = _compile(_renamed(_enter, function, "parallel", _loop=helper(function)), cache=cache)

    def run(workers: int, *arguments: Any) -> float:
        if workers == 1 or not _pool.acquire(blocking=False):
            return enter(0, workers, *arguments)
        try:
            return enter(_launcher().address, workers, *arguments)
        finally:
            _pool.release()

    return run


def parallel_uncached(function: Callable[..., Any]) -> Callable[..., Any]:
    """`parallel` for a loop that takes a user's function, which can never hit the disk cache."""
    return parallel(function, cache=False)


def user_function(function: Callable[..., Any]) -> Any:
    """Compile a user's function, with its arithmetic in the order that it was written."""
    return numba.njit(error_model="numpy", forceinline=True)(function)


def callback(function: Callable[..., Any], signature: Any) -> Any:
    """Compile `function` now, as a C function whose `.address` a cached loop can call."""
    return numba.cfunc(signature, error_model="numpy")(function)


@inline
def share(count: int, worker: int, workers: int) -> tuple[int, int]:
    """The range of `count` items that falls to one worker."""
    return count * worker // workers, count * (worker + 1) // workers
