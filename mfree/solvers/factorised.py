"""SciPy's sparse LU factorisation as an operator, and a guess at its price."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from mfree.backends.space import Block, Space
from mfree.operators.base import Operator
from mfree.preconditioners.banded import Ordering

# How small a diagonal pivot may be beside its column, for each kind of matrix.
_PIVOTING = {"definite": 0.0, "hermitian": 0.01}


def as_sparse(A: Operator) -> Any:
    """A as a CSR array in double precision, if it is a sum of sparse and diagonal terms."""
    if A.domain.place is not None:  # its factors would be of no use to vectors elsewhere
        return None
    base, shift = A.split_shift()
    double = np.promote_types(A.dtype, np.float64)
    terms = (
        [shift * scipy.sparse.eye_array(A.shape[0], format="csr")] if shift or base is None else []
    )
    for factor, part in [] if base is None else base.linear_terms():
        if part.is_diagonal:
            terms.append(factor * scipy.sparse.diags_array(part.diagonal_entries().astype(double)))
        elif (local := part.local()) and local.is_sparse:
            terms.append(factor * local.matrix(1).astype(double))
        else:
            return None
    return sum(terms[1:], terms[0]).tocsr().astype(double, copy=False)


def sparse_entries(A: Operator) -> int:
    """About how many entries `as_sparse` would give, or 0 if it gives nothing."""
    if A.domain.place is not None:
        return 0
    base, total = A.split_shift()[0], A.shape[0]
    for _, part in [] if base is None else base.linear_terms():
        if not part.is_diagonal:
            if not ((local := part.local()) and local.is_sparse):
                return 0
            total += local.matrix(1).nnz
    return total


class Price(NamedTuple):
    cost: float  # of factorising
    entries: float  # in the factors
    diameter: float  # of the matrix's graph, roughly

    @classmethod
    def of(cls, matrix: Any, is_hermitian: bool) -> "Price":
        n, band = matrix.shape[0], Ordering(matrix, is_hermitian)
        offsets, envelope = np.abs(band.rows - band.columns), np.zeros(n, band.rows.dtype)
        np.maximum.at(envelope, np.maximum(band.rows, band.columns), offsets)
        # A good ordering beats elimination within the envelope. Its work goes as the cube of its
        # largest separator, which the band suggests.
        width = float(np.linalg.norm(offsets)) / max(matrix.nnz, 1) ** 0.5
        work = min(10 * float(np.linalg.norm(envelope)) ** 2, 2000 * width**3)
        entries = 2 * min(n * (band.width + 1), 8 * width**2 + 8 * matrix.nnz)
        return cls(work + 5000 * matrix.nnz, entries, n / max(band.width, 1))

    def fits(self, memory: float, dtype: np.dtype) -> bool:
        return self.entries * 2 * dtype.itemsize <= memory


class SparseLU(Operator):
    """The inverse of a matrix of the `kind` "definite", "hermitian" or "general"."""

    description = "a sparse LU factorisation"

    def __init__(self, space: Space, matrix: Any, kind: str) -> None:
        super().__init__(space, space, matrix.dtype)
        self.matrix, self._kind, self.hermitian = matrix.tocsc(), kind, kind != "general"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "factors"}

    @cached_property
    def factors(self) -> Any:
        options: dict[str, Any] = {}
        if self.hermitian:
            options = {"permc_spec": "MMD_AT_PLUS_A", "options": {"SymmetricMode": True}}
            options["diag_pivot_thresh"] = _PIVOTING[self._kind]
        try:
            return scipy.sparse.linalg.splu(self.matrix, **options)
        except RuntimeError as error:
            raise ValueError("A is singular, so it has no inverse") from error

    def is_definite(self) -> bool:
        """Whether a matrix that was taken to be positive definite is so."""
        try:
            factors = self.factors
        except ValueError:
            return False
        is_symmetric = np.array_equal(factors.perm_r, factors.perm_c)
        return is_symmetric and bool((factors.U.diagonal().real > 0).all())

    def _apply(self, x: Block, out: Block) -> None:
        out[...] = self.factors.solve(x)

    def _apply_adjoint(self, x: Block, out: Block) -> None:
        out[...] = self.factors.solve(x, "H")

    def cost(self, columns: float) -> float:
        return 100.0 * self.factors.nnz * columns
