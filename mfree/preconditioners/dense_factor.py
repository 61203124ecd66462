"""The Cholesky factor of a whole matrix, for one that is small or that resists all else.

It is kept as panels of columns from the diagonal down, which halves its memory and returns to
Python often. In float32 it takes half as long again, and CG makes up for the rounding.
"""

import math

import numpy as np
import scipy.linalg

from mfree.backends.cpu import blas
from mfree.backends.cpu.space import CpuSpace
from mfree.backends.space import Block
from mfree.core.costs import PER_BYTE, PER_CALL
from mfree.core.errors import NotDefiniteError
from mfree.operators.base import Operator, real_dtype, single_dtype
from mfree.operators.terms import Terms

_SINGLE_FROM = 1500


def _lift(n: int, dtype: np.dtype) -> float:
    """The share of each diagonal entry that outweighs the rounding errors."""
    return 4 * math.sqrt(n) * float(np.finfo(dtype).eps)


def factor_dtype(A: Operator, terms: Terms) -> np.dtype:
    """Single precision, where the shift is not far below its rounding errors."""
    n, double = A.shape[0], np.promote_types(A.dtype, np.float64)
    if n < _SINGLE_FROM or (diagonal := A.known_diagonal()) is None:
        return double
    largest, single = A.domain.extremes(diagonal)[1], single_dtype(double)
    is_safe = 1e-15 < largest < 1e15 and _lift(n, single) * largest < 10 * terms.least_shift()
    return single if is_safe else double


def _panel_width(n: int) -> int:
    return min(max(n // 12, 128), 512)


def factor_cost(A: Operator, dtype: np.dtype) -> float:
    n, width = A.shape[0], _panel_width(A.shape[0])
    flops = n * n * (0.36 * n + width) * dtype.itemsize / 8 * (2 if dtype.kind == "c" else 1)
    return flops + n * (A.column_cost() + 12 * dtype.itemsize * n) + 100 * PER_CALL * (n / width)


class DenseCholesky(Operator):
    """Applies `(L Lᴴ)⁻¹`, with `L Lᴴ` the matrix raised on its diagonal by a rounding error."""

    hermitian = semidefinite = True

    def __init__(self, A: Operator, stored: np.dtype, dtype: np.dtype) -> None:
        super().__init__(A.domain, A.domain, dtype)
        n, width = A.shape[0], _panel_width(A.shape[0])
        self.description = f"a dense Cholesky factor in {stored}"
        # Each panel: its first row, the inverse of its diagonal block, and the part below that.
        self._panels: list[tuple[int, np.ndarray, np.ndarray]] = []
        columns = A.domain.basis(width, np.promote_types(A.dtype, stored))
        diagonal = np.empty((n, 1))
        for top in range(0, n, width):
            count = min(width, n - top)
            A.read_columns(np.arange(top, top + count), columns[:, :count])
            diagonal[top : top + count, 0] = columns[top:, :count].diagonal().real
            self._append(top, columns[top:, :count].astype(stored, copy=False))
        if real_dtype(stored) == np.float64 and not self._least(diagonal) > 100 * _lift(n, stored):
            raise NotDefiniteError("A is singular, and the inverse would magnify its null space")

    def _least(self, diagonal: np.ndarray) -> float:
        """About the least eigenvalue at a unit diagonal, by a step of inverse iteration."""
        roots = np.sqrt(diagonal)
        x = np.random.default_rng(0).standard_normal(roots.shape)
        y = roots * self.times((roots * x).astype(np.result_type(self.dtype, x)))
        return np.vdot(x, y).real / np.vdot(y, y).real

    def _append(self, top: int, panel: np.ndarray) -> None:
        count, lift = panel.shape[1], _lift(self.shape[0], panel.dtype)
        np.fill_diagonal(panel, panel.diagonal().real * (1 + lift))
        for _, _, below in self._panels:
            rest = below[len(below) - len(panel) :]
            blas.matmul(rest, rest[:count].conj().T, panel, -1, 1)
        # Multiplying by an inverse loses digits that a substitution would keep, so not in float32.
        panel, stored = panel.astype(np.result_type(panel, np.float64), copy=False), panel.dtype
        potrf, trtri = scipy.linalg.get_lapack_funcs(["potrf", "trtri"], [panel])
        root, failed = potrf(panel[:count], lower=True)
        if failed or not np.isfinite(root).all():
            raise NotDefiniteError("A has no Cholesky factor")
        inverse = trtri(root, lower=True)[0]
        below = np.empty((len(panel) - count, count), panel.dtype, order="F")
        blas.matmul(panel[count:], inverse.conj().T, below)
        self._panels.append((top, inverse, below.astype(stored, copy=False)))

    def _apply(self, x: Block, out: Block) -> None:
        y = x.astype(np.promote_types(x.dtype, np.float64))
        for top, inverse, below in self._panels:
            own, rest = y[top : top + len(inverse)], y[top + len(inverse) :]
            own[...] = inverse @ own
            CpuSpace(len(rest)).combine(below, own, rest, -1, 1)
        for top, inverse, below in reversed(self._panels):
            own, rest = y[top : top + len(inverse)], y[top + len(inverse) :]
            own[...] = inverse.conj().T @ (own - CpuSpace(len(rest)).inner(below, rest))
        out[...] = y

    def cost(self, columns: float) -> float:
        traffic = 2 * PER_BYTE * sum(below.nbytes for _, _, below in self._panels)
        return max(traffic, 2 * self.shape[0] ** 2 * columns) + 20 * PER_CALL * len(self._panels)

    def logdet(self) -> float:
        return -2 * sum(np.log(inverse.diagonal().real).sum() for _, inverse, _ in self._panels)

    def sample(
        self, columns: int, dtype: np.dtype, rng: np.random.Generator, *, signs: bool = False
    ) -> Block:
        draws = self.domain.random(columns, dtype, rng, signs=signs)
        z = np.zeros(draws.shape, np.promote_types(dtype, np.float64))
        for top, inverse, below in self._panels:
            own = slice(top, top + len(inverse))
            z[own] += scipy.linalg.solve_triangular(inverse, draws[own], lower=True)
            z[own.stop :] += below @ draws[own].astype(z.dtype)
        return z.astype(dtype)

    def __repr__(self) -> str:
        return f"<preconditioner: {self.description}>"
