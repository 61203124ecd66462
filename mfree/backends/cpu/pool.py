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

from mfree.backends.cpu import compiler
from mfree.backends.cpu.pointers import as_words, at, call

# A board is words that all threads see: these, and then a slot for each worker.
_LAUNCHER, _ACQUIRE, _RELEASE, _TASK, _FRAME, _SLOTS = range(6)
# In a slot. The first lock is free while the worker's part is on offer, the second once it is done.
_BOARD, _WORKER, _OFFERED, _DONE, _SLOT_SIZE = range(5)
# Before it sleeps, a thread tries a lock for about as long as Python takes between two loops.
_TRIES = 10_000
MOST_WORKERS = numba.config.NUMBA_NUM_THREADS  # follows the CPU affinity unless it is set


@compiler.inline
def _slot(board: Any, worker: int) -> Any:
    return at(board, _SLOTS + _SLOT_SIZE * worker)


@compiler.inline
def _wait(board: Any, lock: int) -> None:
    acquire = board[_ACQUIRE]
    for _ in range(_TRIES):
        if call(acquire, (lock, 0)):
            return
    call(acquire, (lock, 1))


def _serve(address: int) -> None:
    slot = as_words(address)
    board = as_words(slot[_BOARD])
    while True:
        _wait(board, slot[_OFFERED])
        call(board[_TASK], (board[_FRAME], slot[_WORKER]))
        call(board[_RELEASE], (slot[_DONE],))


def _launch(address: int, task: int, frame: int, workers: int) -> None:
    board = as_words(address)
    board[_TASK], board[_FRAME] = task, frame
    for worker in range(1, workers):
        call(board[_RELEASE], (_slot(board, worker)[_OFFERED],))
    call(task, (frame, 0))
    for worker in range(1, workers):
        if call(board[_ACQUIRE], (_slot(board, worker)[_OFFERED], 0)):
            call(task, (frame, worker))
            call(board[_RELEASE], (_slot(board, worker)[_DONE],))
    for worker in range(1, workers):
        _wait(board, _slot(board, worker)[_DONE])


@cache
def _compiled(function: Any) -> Any:
    words = [numba.intp] * function.__code__.co_argcount
    return compiler.c_function(function, numba.void(*words))


def _address(name: str) -> int:
    return ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0


def _call_python(name: str, *words: int) -> int:
    """A function of Python's C interface."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_ssize_t, *[ctypes.c_ssize_t] * len(words))
    return prototype(_address(name))(*words)


def _held_lock() -> int:
    lock = _call_python("PyThread_allocate_lock")
    _call_python("PyThread_acquire_lock", lock, 0)
    return lock


def _start_thread(slot: int) -> None:
    """One that `gevent` cannot make a greenlet of. If it fails to start, callers do its parts."""
    _call_python("PyThread_start_new_thread", _compiled(_serve).address, slot)


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Also for a forked child, which has none of its parent's threads."""
        self.lock = threading.Lock()  # held by whoever is using the helpers
        self._board, self._workers = 0, 1

    def board_for(self, workers: int) -> int:
        """The address that `workers.for_each_worker` takes. Helpers start when first needed."""
        while self._workers < workers:
            self._add_helper()
        return self._board

    def _add_helper(self) -> None:
        word, worker = ctypes.sizeof(ctypes.c_ssize_t), self._workers
        size, first = _SLOTS + _SLOT_SIZE * MOST_WORKERS, _SLOTS + _SLOT_SIZE * worker
        # It is never freed, since the helpers outlive the interpreter's objects.
        self._board = self._board or _call_python("PyMem_RawCalloc", size, word)
        board = (ctypes.c_ssize_t * size).from_address(self._board)
        board[_LAUNCHER] = _compiled(_launch).address
        board[_ACQUIRE] = _address("PyThread_acquire_lock")
        board[_RELEASE] = _address("PyThread_release_lock")
        board[first : first + _SLOT_SIZE] = [self._board, worker, _held_lock(), _held_lock()]
        self._workers += 1
        _start_thread(self._board + word * first)


pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.reset)
