"""Matrix products by SciPy's BLAS, split over mfree's threads. `threads` says why."""

from functools import cache
from typing import Any

import numpy as np
from numba.extending import get_cython_function_address

from mfree.backends.cpu import jit
from mfree.backends.cpu.pointers import call
from mfree.backends.cpu.threads import serial_blas, workers_for
from mfree.core.costs import matmul_cost

_PLAIN, _TRANSPOSED, _ADJOINT, _UPPER = map(ord, "NTCU")
# Fortran takes every argument by reference. These mark the ones that are pointers already.
_GEMM_POINTERS = np.isin(np.arange(13), (5, 6, 8, 10, 11))
_SYRK_POINTERS = np.isin(np.arange(11), (4, 5, 7, 8))  # it ignores an eleventh
_GEMV_POINTERS = np.isin(np.arange(11), (3, 4, 6, 8, 9))


@cache
def routine(name: str, dtype: np.dtype, library: str = "blas") -> int:
    """The address of one of SciPy's BLAS or LAPACK routines."""
    prefix = {"f": "s", "d": "d", "F": "c", "D": "z"}[dtype.char]
    return get_cython_function_address(f"scipy.linalg.cython_{library}", prefix + name)


@jit.parallel
def _call_each(worker: int, workers: int, address: int, calls: Any, is_pointer: Any) -> None:
    a = calls[worker].copy()
    for i in range(a.size):
        if not is_pointer[i]:
            a[i] = calls[worker, i:].ctypes.data
    first_eleven = (a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10])
    if a.size == 11:
        call(address, first_eleven)
    else:
        call(address, first_eleven + (a[11], a[12]))  # noqa: RUF005  (Numba cannot unpack)


def _is_column_major(matrix: np.ndarray) -> bool:
    rows, columns = matrix.shape
    down, across = matrix.strides
    return (rows == 1 or down == matrix.itemsize) and (columns == 1 or across >= rows * down > 0)


def _fortran_view(matrix: np.ndarray, conjugate: bool = False) -> tuple[int, int]:
    """How BLAS is to read a matrix: its transposition flag and its leading dimension."""
    if _is_column_major(matrix) and not conjugate:
        flag, stored = _PLAIN, matrix
    else:
        flag, stored = _ADJOINT if conjugate else _TRANSPOSED, matrix.T
    rows, columns = stored.shape
    return flag, rows if columns == 1 else stored.strides[1] // stored.itemsize


def _in_parallel(
    workers: int,
    a: np.ndarray,
    b: np.ndarray,
    out: np.ndarray,
    alpha: float,
    beta: float,
    conjugate: tuple[bool, bool],
) -> None:
    """out = alpha · a @ b + beta · out, for a column-major `out`, split along its longest side."""
    sizes = m, n, k = *out.shape, a.shape[1]
    side = 2 if 4 * workers * m * n <= (m + n) * k and k > max(m, n) else int(n > m)
    workers = min(workers, sizes[side])
    # When the sum itself is split, each worker fills a matrix of its own.
    target = np.empty((workers, n, m), out.dtype) if side == 2 else out
    scalars = np.array([alpha, 0 if side == 2 else beta], out.dtype)
    p_alpha, p_a, p_b, p_c = (array.ctypes.data for array in (scalars, a, b, target))
    p_beta = p_alpha + out.itemsize
    (flag_a, lda), (flag_b, ldb) = _fortran_view(a, conjugate[0]), _fortran_view(b, conjugate[1])
    ldc = m if side == 2 else _fortran_view(out)[1]
    by_vector = n == 1 and not conjugate[1]
    steps = [
        (a.strides[0], 0, out.strides[0]),
        (0, b.strides[1], out.strides[1]),
        (a.strides[1], b.strides[0], 0),
    ][side]

    calls: list[tuple[int, ...]] = []
    for worker in range(workers):
        first, part = sizes[side] * worker // workers, list(sizes)
        part[side] = sizes[side] * (worker + 1) // workers - first
        at_a, at_b = p_a + first * steps[0], p_b + first * steps[1]
        at_c = p_c + (worker * out.nbytes if side == 2 else first * steps[2])
        if by_vector:
            shape = (part[0], part[2]) if flag_a == _PLAIN else (part[2], part[0])
            step = 1 if flag_b == _PLAIN else ldb
            calls.append((flag_a, *shape, p_alpha, at_a, lda, at_b, step, p_beta, at_c, 1))
        else:
            calls.append((flag_a, flag_b, *part, p_alpha, at_a, lda, at_b, ldb, p_beta, at_c, ldc))

    name, is_pointer = ("gemv", _GEMV_POINTERS) if by_vector else ("gemm", _GEMM_POINTERS)
    with serial_blas:
        _call_each(workers, routine(name, out.dtype), np.array(calls, np.int64), is_pointer)
    if side == 2:
        out[...] = target.sum(axis=0).T + (beta * out if beta else 0)


def _has_blas_layout(matrix: np.ndarray) -> bool:
    return _is_column_major(matrix) or _is_column_major(matrix.T)


def matmul(
    a: np.ndarray,
    b: np.ndarray,
    out: np.ndarray,
    alpha: float = 1,
    beta: float = 0,
    *,
    adjoint: bool = False,
) -> None:
    """out = alpha · a @ b + beta · out, or with aᴴ; all of one dtype, `out` a block or a basis."""
    conjugate = adjoint and a.dtype.kind == "c"
    a = a.T if adjoint else a
    # Laying out the split call costs more than launching a compiled loop does.
    small = a.size * b.shape[1] < 16384
    cost = 0 if small else matmul_cost(len(a), len(b), b.shape[1], a.itemsize) / 4
    workers = workers_for(cost) if out.size else 1
    # BLAS conjugates only what it also transposes.
    column_major = _is_column_major(out) if workers > 1 else True
    if workers > 1 and not (conjugate and not _is_column_major(a.T if column_major else a)):
        a, b = (m if _has_blas_layout(m) else np.ascontiguousarray(m) for m in (a, b))
        if column_major:
            _in_parallel(workers, a, b, out, alpha, beta, (conjugate, False))
        else:
            _in_parallel(workers, b.T, a.T, out.T, alpha, beta, (False, conjugate))
    elif conjugate:
        out[...] = alpha * product(a, b.conj()).conj() + (beta * out if beta else 0)
    elif alpha == 1 and beta == 0:
        np.matmul(a, b, out=out)
    elif alpha == -1 and beta == 1:
        out -= a @ b
    else:
        out[...] = alpha * (a @ b) + (beta * out if beta else 0)


def gram(basis: np.ndarray) -> np.ndarray:
    """basisᴴ basis in double precision, for a column-major basis, at half the cost of a product."""
    (rows, count), is_complex = basis.shape, basis.dtype.kind == "c"
    workers = max(1, min(workers_for(rows * count**2 / 4), rows // count))
    parts = np.zeros((workers, count, count), basis.dtype)
    scalars, step = np.array([1, 0], basis.dtype), _fortran_view(basis)[1]
    one, zero, calls = scalars.ctypes.data, scalars[1:].ctypes.data, []
    for part, panel in zip(parts, np.array_split(basis, workers), strict=True):
        shape = _UPPER, _ADJOINT if is_complex else _TRANSPOSED, count, len(panel)
        calls.append((*shape, one, panel.ctypes.data, step, zero, part.ctypes.data, count, 0))
    address = routine("herk" if is_complex else "syrk", basis.dtype)
    with serial_blas:
        _call_each(workers, address, np.array(calls, np.int64), _SYRK_POINTERS)
    upper = parts.sum(axis=0, dtype=np.promote_types(basis.dtype, np.float64)).T
    return upper + np.triu(upper, 1).conj().T


def product(a: np.ndarray, b: np.ndarray, *, adjoint: bool = False) -> np.ndarray:
    """a @ b, or aᴴ @ b, as a new array."""
    order: Any = "F" if a.flags.f_contiguous else "C"
    out = np.empty((a.shape[adjoint], b.shape[1]), b.dtype, order)
    matmul(a, b, out, adjoint=adjoint)
    return out
