"""The decorators for mfree's loops: `compiler`'s, and one that spreads a loop over threads."""

from collections.abc import Callable
from typing import Any

from mfree.backends.cpu.compiler import compiled, helper, inline, renamed, serial
from mfree.backends.cpu.pool import pool
from mfree.backends.cpu.workers import for_each_worker

__all__ = ["helper", "inline", "parallel", "serial", "share"]

# Each loop has a copy of `_enter` with its own `_loop`. A closure would never hit the disk cache.
_loop: Any = None


def _enter(board: int, workers: int, *arguments: Any) -> float:
    return for_each_worker(_loop, board, workers, arguments)


def parallel(function: Callable[..., Any], *, cache: bool = True) -> Callable[..., Any]:
    """Compile one worker's part, `function(worker, workers, ...)`, as a call `(workers, ...)`.

    That returns the sum of what the workers return. They run in turn while another thread holds
    the pool; the work is split in the same way, so it adds in the same order.
    """
    enter = compiled(renamed(_enter, function, _loop=helper(function)), cache=cache)

    def run(workers: int, *arguments: Any) -> float:
        if workers == 1 or not (lock := pool.lock).acquire(blocking=False):
            return enter(0, workers, *arguments)
        try:
            return enter(pool.board_for(workers), workers, *arguments)
        finally:
            lock.release()

    return run


@inline
def share(count: int, worker: int, workers: int) -> tuple[int, int]:
    """The range of `count` items that falls to one worker."""
    return count * worker // workers, count * (worker + 1) // workers
