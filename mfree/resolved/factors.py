"""Searching again on the inverse, through a sparse factorisation."""

from typing import Any

import numpy as np
import scipy.sparse

from mfree.core.errors import NotDefiniteError
from mfree.core.memory import allowance
from mfree.operators.convert import asoperator
from mfree.operators.stored import Dense
from mfree.resolved.found import Found, Options, Scale
from mfree.solvers.factorised import Price, SparseLU, as_sparse
from mfree.spectral.eigh import eigh


def entries_of(A: Any) -> Any:
    """A CSR array in double precision, or None."""
    operator = asoperator(A)
    if isinstance(operator, Dense):
        operator = asoperator(scipy.sparse.csr_array(operator.array))
    return as_sparse(operator)


def factors_of(A: Any, M: Any, sigma: float, kind: str) -> SparseLU:
    matrix = entries_of(A)
    if matrix is not None and sigma:
        mass = scipy.sparse.eye_array(matrix.shape[0]) if M is None else entries_of(M)
        matrix = None if mass is None else matrix - sigma * mass
    if matrix is None or matrix.shape[0] != matrix.shape[1]:
        raise ValueError("only a square matrix with entries has factors")
    if not Price.of(matrix, kind != "general").fits(allowance(None), matrix.dtype):
        raise ValueError("the factors would not fit in memory")
    return SparseLU(asoperator(A).domain, matrix, kind)


def inverted(found: Found, sigma: float) -> Found:
    """From the inverse's values. The errors are small beside the distance to sigma, not ‖A‖."""
    sizes = np.abs(found.values)
    with np.errstate(all="ignore"):
        errors = 1 / np.maximum(sizes - found.errors, 0) - 1 / sizes
        return found._replace(values=sigma + 1 / found.values, errors=errors)


def by_inverse(inverse: Any, k: int, M: Any, sigma: float, options: Options) -> Found:
    inverse = asoperator(inverse)
    A = inverse if M is None else asoperator(M) @ inverse @ asoperator(M)
    return inverted(Found.of(eigh(A, k, B=M, which="magnitude", **options)), sigma)


def lowest_by_factors(A: Any, M: Any, found: Found, scale: Scale, options: Options) -> Found:
    """The nearest to a shift that is below them all, as definite factors show."""
    start = max((found.values - 2 * found.errors).min(), 0)
    for sigma in start - scale.typical * 10.0 ** np.array([-6, -2, 0, 1, 2, 4]):
        if (factors := factors_of(A, M, sigma, "definite")).is_definite():
            return by_inverse(factors, len(found.values), M, sigma, options)
    raise NotDefiniteError("no shift below the spectrum was found")


def nearest_by_factors(A: Any, k: int, M: Any, sigma: float, options: Options) -> Found:
    return by_inverse(factors_of(A, M, sigma, "hermitian"), k, M, sigma, options)
