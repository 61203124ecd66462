"""A real symmetric array times a vector, from one triangle, which halves the bytes to read."""

from typing import Any

import numpy as np

from mfree.backends.cpu import jit
from mfree.backends.cpu.pointers import at
from mfree.backends.cpu.threads import workers_for


@jit.helper
def _add_rows(first: int, last: int, matrix: Any, x: Any, sums: Any) -> None:
    """Four rows at a time: their part left of the diagonal twice, and their diagonal block once."""
    n = len(matrix)
    for top in range(first, last, 4):
        i1, i2, i3 = min(top + 1, n - 1), min(top + 2, n - 1), min(top + 3, n - 1)
        r0, r1, r2, r3 = (
            at(matrix, top * n),
            at(matrix, i1 * n),
            at(matrix, i2 * n),
            at(matrix, i3 * n),
        )
        x0, x1, x2, x3 = x[top], x[top + 1], x[top + 2], x[top + 3]
        s0 = s1 = s2 = s3 = matrix.dtype.type(0)
        for j in range(top):
            s0 += r0[j] * x[j]
            s1 += r1[j] * x[j]
            s2 += r2[j] * x[j]
            s3 += r3[j] * x[j]
            sums[j] += r0[j] * x0 + r1[j] * x1 + r2[j] * x2 + r3[j] * x3
        for j in range(top, min(top + 4, n)):
            s0, s1, s2, s3 = (
                s0 + r0[j] * x[j],
                s1 + r1[j] * x[j],
                s2 + r2[j] * x[j],
                s3 + r3[j] * x[j],
            )
        sums[top] += s0
        sums[top + 1] += s1
        sums[top + 2] += s2
        sums[top + 3] += s3


@jit.parallel
def _multiply(worker: int, workers: int, matrix: Any, x: Any, sums: Any) -> None:
    groups = (len(matrix) + 3) // 4
    # Equal areas of the triangle.
    first = int(groups * (worker / workers) ** 0.5)
    last = int(groups * ((worker + 1) / workers) ** 0.5)
    _add_rows(4 * first, 4 * last, matrix, at(x, 0), at(sums[worker], 0))


def suits(matrix: np.ndarray, x: np.ndarray) -> bool:
    is_real_vector = x.shape[1] == 1 and x.dtype == matrix.dtype and x.dtype.kind == "f"
    return is_real_vector and len(x) >= 256 and matrix.flags.writeable


def multiply(matrix: np.ndarray, x: np.ndarray, out: np.ndarray) -> None:
    n, workers = len(x), workers_for(matrix.nbytes)
    work = np.zeros((workers + 1, n + 3), x.dtype)  # padded with zeros to a whole last group
    work[0, :n] = x[:, 0]
    _multiply(workers, matrix if matrix.flags.c_contiguous else matrix.T, work[0], work[1:])
    np.add.reduce(work[1:, :n], out=out[:, 0])
