"""Running a user's Numba-jitted matvec over many columns, with no Python in between."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from numba.extending import is_jitted

from mfree.backends.cpu import jit
from mfree.backends.cpu.pointers import at


def runs_in_parallel_loops(function: Callable[..., Any]) -> bool:
    """Whether a function is compiled, and neither it nor what it calls starts threads itself."""
    seen, pending = set(), [function]
    while pending:
        current: Any = pending.pop()
        options = current.targetoptions if is_jitted(current) else {"forceobj": True}
        if options.get("parallel") or options.get("forceobj"):
            return False
        seen.add(current)
        source = current.py_func
        names = source.__code__.co_names
        used = [source.__globals__.get(name) for name in names]
        used += [cell.cell_contents for cell in source.__closure__ or ()]
        used += [vars(m).get(name) for m in used if isinstance(m, type(np)) for name in names]
        pending += [value for value in used if is_jitted(value) and value not in seen]
    return True


@jit.helper
def _copied(source: Any, buffer: Any) -> Any:
    """The function may overwrite its argument, so it gets a copy."""
    values, target = at(source, 0), at(buffer, 0)
    for i in range(buffer.size):
        target[i] = values[i]
    return buffer


@lru_cache(maxsize=64)
def _loop_over(function: Any, writes_out: bool) -> Callable[..., Any]:
    def returning(worker: int, workers: int, args: Any, xs: Any, outs: Any, done: Any) -> None:
        first, last = jit.share(len(xs), worker, workers)
        size, vector = outs[0].size, np.empty(xs.shape[1:], xs.dtype)
        for j in range(first, last):
            result = np.asarray(function(_copied(xs[j], vector), *args)).ravel()
            if result.size == size:
                target = at(outs, j * size)
                for i in range(size):
                    target[i] = result[i]
                done[j] = True

    def writing(worker: int, workers: int, args: Any, xs: Any, outs: Any, done: Any) -> None:
        first, last = jit.share(len(xs), worker, workers)
        vector = np.empty(xs.shape[1:], xs.dtype)
        for j in range(first, last):
            outs[j].fill(0)
            function(_copied(xs[j], vector), outs[j], *args)
            done[j] = True

    # A loop around a user's function can never hit the disk cache.
    return jit.parallel(writing if writes_out else returning, cache=False)


def call_on_rows(
    workers: int, function: Any, args: tuple[Any, ...], xs: np.ndarray, outs: np.ndarray, out: bool
) -> np.ndarray:
    """outs[j] = function(xs[j], *args), or function(xs[j], outs[j], *args) if `out`.

    Returns the rows left unfinished. An exception in a worker surfaces as another,
    so the caller repeats those rows from Python, where it raises as itself.
    """
    done = np.zeros(len(xs), bool)
    try:
        _loop_over(function, out)(workers, args, xs, outs, done)
    except Exception:
        if done.all():
            raise
    return np.flatnonzero(~done)
