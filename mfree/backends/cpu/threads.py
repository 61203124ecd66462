"""How many threads mfree uses, and how it shares the cores with BLAS.

NumPy's BLAS, SciPy's BLAS and mfree each keep threads that spin after a call, so alternating
between them is slow. While mfree works it holds BLAS to one thread and splits large BLAS calls over
its own; a user's callable gets BLAS's threads back.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import ContextDecorator, contextmanager
from functools import cache
from typing import Any

import threadpoolctl

from mfree.backends.cpu.pool import MOST_WORKERS
from mfree.core.checks import check_count

# Waking a thread takes a few microseconds: about this much work, in the unit of `core.costs`.
_COST_PER_WORKER = 2.5e5
# Between calls of a user's function our threads would spin against those of its BLAS.
_COST_BESIDE_BLAS = 1e7


def _default_count() -> int:
    requested = os.environ.get("OMP_NUM_THREADS", "").split(",")[0]
    if "NUMBA_NUM_THREADS" in os.environ or not requested.isdigit():
        return MOST_WORKERS
    return max(1, min(MOST_WORKERS, int(requested)))


@cache
def _blas_libraries() -> list[Any]:
    import scipy.linalg  # noqa: F401  (loads SciPy's BLAS, so that it is found)

    return threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers


class _ThreadSettings:
    """The process's thread limits. BLAS's setting is global, so overlapping scopes are counted."""

    def __init__(self) -> None:
        self.default = self.count = _default_count()
        self.lock = threading.RLock()
        self.limits: list[int] = []  # one for each open `threads` scope
        self.holds = 0  # threads inside `serial_blas`
        self.original: list[int] = []  # BLAS's own thread counts, while they are overridden

    def publish(self) -> None:
        """Make BLAS and `count` follow the open scopes. The caller holds the lock."""
        libraries = _blas_libraries()
        self.count = min(self.limits[-1], MOST_WORKERS) if self.limits else 0
        self.count = self.count or self.default
        self.original = self.original or [library.num_threads for library in libraries]
        override = 1 if self.holds else self.count if self.limits else None
        for library, original in zip(libraries, self.original, strict=True):
            library.set_num_threads(override or original)
        if override is None:
            self.original = []

    def hold(self, change: int) -> None:
        with self.lock:
            was_held = self.holds > 0
            self.holds += change
            if was_held != (self.holds > 0):
                self.publish()

    def forget_other_threads(self) -> None:
        """In a forked child, only the forking thread's scopes will ever close."""
        self.lock = threading.RLock()
        self.hold(_this_thread.is_holding - self.holds)


class _ThisThread(threading.local):
    depth = 0  # nested `serial_blas` scopes, which count as one hold
    is_holding = False


_settings = _ThreadSettings()
_this_thread = _ThisThread()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_settings.forget_other_threads)


@contextmanager
def threads(count: int) -> Iterator[None]:
    """Limit mfree and BLAS to `count` threads, for the whole process, inside a `with` block."""
    count = check_count(count, "the number of threads", minimum=1)
    with _settings.lock:
        _settings.limits.append(count)
        _settings.publish()
    try:
        yield
    finally:
        with _settings.lock:
            newest_first = _settings.limits[::-1]
            newest_first.remove(count)
            _settings.limits = newest_first[::-1]
            _settings.publish()


class _SerialBlas(ContextDecorator):
    """Holds BLAS to one thread, as a `with` block or a decorator."""

    def __enter__(self) -> None:
        _this_thread.depth += 1
        if not _this_thread.is_holding:
            _this_thread.is_holding = True
            _settings.hold(+1)

    def __exit__(self, *exception: object) -> None:
        _this_thread.depth -= 1
        if _this_thread.depth == 0:
            release_blas()


serial_blas = _SerialBlas()


def release_blas() -> None:
    """Lift this thread's hold for a user's code, until `serial_blas` is next entered."""
    if _this_thread.is_holding:
        _this_thread.is_holding = False
        _settings.hold(-1)


def release_blas_for(order: int) -> None:
    """Before LAPACK works on a matrix of that order, if its threads would repay waking."""
    if order >= 512:
        release_blas()


def workers_for(cost: float) -> int:
    """The number of threads that work of this cost repays."""
    if cost < 2 * _COST_PER_WORKER:
        return 1
    if cost < _COST_BESIDE_BLAS and _this_thread.depth and not _this_thread.is_holding:
        return 1
    return min(_settings.count, int(cost / _COST_PER_WORKER))
