"""The threads that share a compiled loop with the calling one.

`prange` waits for all of its threads, so one that has lost its core to another process, or to a
spinning BLAS, stalls every loop for milliseconds. Here the caller does any part that no helper has
begun. Helpers stay in compiled code, and are handed their parts through Python's own C locks,
which work on every platform and without the GIL.
"""

import ctypes
import os
import threading
from functools import cache
from typing import Any

import numba
import numpy as np

from mfree.backends.cpu import compiler
from mfree.backends.cpu.pointers import as_words, at, call

# A board is words that all threads see: these, and then two locks for each worker.
_LAUNCHER, _ACQUIRE, _RELEASE, _TASK, _FRAME, _LOCKS = range(6)
# Before it sleeps, a thread tries a lock for about as long as Python takes between two loops.
_TRIES = 10_000
_MOST_WORKERS = numba.config.NUMBA_NUM_THREADS


@compiler.inline
def _locks(board: Any, worker: int) -> tuple[int, int]:
    """The first is free while the worker's part is on offer, and the second once it is done."""
    return board[_LOCKS + 2 * worker], board[_LOCKS + 2 * worker + 1]


@compiler.inline
def _wait(board: Any, lock: int) -> None:
    acquire = board[_ACQUIRE]
    for _ in range(_TRIES):
        if call(acquire, (lock, 0)):
            return
    call(acquire, (lock, 1))


@compiler.serial
def _serve(words: Any, worker: int) -> None:
    board = at(words, 0)  # the array outlives the interpreter, since this call holds it
    offered, done = _locks(board, worker)
    while True:
        _wait(board, offered)
        call(board[_TASK], (board[_FRAME], worker))
        call(board[_RELEASE], (done,))


def _launch(address: int, task: int, frame: int, workers: int) -> None:
    board = as_words(address)
    board[_TASK], board[_FRAME] = task, frame
    for worker in range(1, workers):
        call(board[_RELEASE], (_locks(board, worker)[0],))
    call(task, (frame, 0))
    for worker in range(1, workers):
        offered, done = _locks(board, worker)
        if call(board[_ACQUIRE], (offered, 0)):
            call(task, (frame, worker))
            call(board[_RELEASE], (done,))
    for worker in range(1, workers):
        _wait(board, _locks(board, worker)[1])


@cache
def _launcher() -> Any:
    return compiler.c_function(_launch, numba.void(*[numba.intp] * 4))


def _address(name: str) -> int:
    return ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0


def _held_lock() -> int:
    lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(_address("PyThread_allocate_lock"))()
    acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
    acquire(_address("PyThread_acquire_lock"))(lock, 0)
    return lock


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Also for a forked child, which has none of its parent's threads."""
        self.lock = threading.Lock()  # held by whoever is using the helpers
        self._board = np.zeros(_LOCKS + 2 * _MOST_WORKERS, np.intp)
        self._address, self._workers = self._board.ctypes.data, 1

    def board_for(self, workers: int) -> int:
        """The address that `workers.for_each_worker` takes. Helpers start when first needed."""
        while self._workers < workers:
            self._add_helper()
        return self._address

    def _add_helper(self) -> None:
        board, worker = self._board, self._workers
        board[_LAUNCHER] = _launcher().address
        board[_ACQUIRE] = _address("PyThread_acquire_lock")
        board[_RELEASE] = _address("PyThread_release_lock")
        board[_LOCKS + 2 * worker :][:2] = _held_lock(), _held_lock()
        _serve.compile((numba.intp[::1], numba.intp))  # here, where a failure can be seen
        self._workers += 1
        threading.Thread(None, _serve, f"mfree-{worker}", (board, worker), daemon=True).start()


pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.reset)
