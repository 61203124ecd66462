"""The JIT policy: the options and the disk cache of every compiled function in mfree."""

import hashlib
import re
import types
from collections.abc import Callable
from contextlib import suppress
from functools import cache as memoize
from pathlib import Path
from typing import Any

import numba

# Without "nnan" and "ninf", so that NaN is still seen.
_OPTIONS = {
    "fastmath": {"contract", "reassoc", "nsz"},
    "error_model": "numpy",
    "nogil": True,
}
_SOURCES = sorted(Path(__file__).parents[1].rglob("*.py"))


@memoize
def _digest(path: Path) -> str:
    """Numba's cache key ignores compile options and helpers in other files. This covers both."""
    source = path.read_text("utf-8") if path in _SOURCES else ""
    imports = " ".join(re.findall(r"^\w+ mfree\.backends\..*", source, re.MULTILINE))
    names = set(re.findall(r"\w+", imports)) - {path.stem}
    helpers = [_digest(other) for other in _SOURCES if other.stem in names]
    return hashlib.sha256("".join([source, *helpers]).encode()).hexdigest()[:8]


def renamed(function: Any, like: Any, **names: Any) -> Any:
    """A copy with further global names, and a cache entry that follows the source of `like`."""
    scope = function.__globals__ | names if names else function.__globals__
    copy = types.FunctionType(
        function.__code__, scope, None, function.__defaults__, function.__closure__
    )
    path = Path(like.__code__.co_filename)
    copy.__qualname__ = f"{path.stem}_{like.__qualname__}_{_digest(path)}"
    return copy


def compiled(function: Any, *, cache: bool = False, **options: Any) -> Any:
    dispatcher = numba.njit(**_OPTIONS, no_cfunc_wrapper=True, **options)(function)
    if cache:
        with suppress(RuntimeError):  # raised where no folder is writable
            dispatcher.enable_caching()
    return dispatcher


def serial(function: Callable[..., Any]) -> Any:
    """Compile a loop that Python calls, and that runs on the calling thread."""
    return compiled(renamed(function, function), cache=True)


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only compiled code calls."""
    return compiled(renamed(function, function), no_cpython_wrapper=True)


def inline(function: Callable[..., Any]) -> Any:
    """Compile a helper that must dissolve into its caller, to keep its values in registers."""
    return compiled(renamed(function, function), no_cpython_wrapper=True, forceinline=True)


def c_function(function: Callable[..., Any], signature: Any) -> Any:
    """Compile one of mfree's own functions now, for loops to call by its `.address`."""
    with suppress(RuntimeError):  # raised where no folder is writable
        return numba.cfunc(signature, cache=True)(renamed(function, function))
    return numba.cfunc(signature)(function)


def user_function(function: Callable[..., Any]) -> Any:
    """Compile a user's function, with its arithmetic in the order that it was written."""
    return numba.njit(error_model="numpy", forceinline=True)(function)


def callback(function: Callable[..., Any], signature: Any) -> Any:
    """`c_function` for one that calls a user's, and so cannot be cached."""
    return numba.cfunc(signature, error_model="numpy")(function)
