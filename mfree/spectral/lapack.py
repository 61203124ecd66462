"""Eigenpairs of a formed matrix: all, or one end of the spectrum at a third of the cost."""

from contextlib import suppress

import numpy as np
import scipy.linalg

from mfree.backends.cpu.threads import release_blas_for
from mfree.core.costs import decomposition_cost
from mfree.spectral.target import Target


def is_partial(target: Target, n: int) -> bool:
    return target.is_one_sided and target.cutoff is None and 12 * (target.k + 1) < n


def eigenpairs_cost(target: Target, n: int) -> float:
    return decomposition_cost(n) * (0.35 + 3 * target.k / n if is_partial(target, n) else 1)


def wanted_eigenpairs(
    target: Target, matrix: np.ndarray, mass: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Ascending: the wanted ones, and at least the next."""
    n, k = len(matrix), target.k
    release_blas_for(n)
    if is_partial(target, n):
        ends = (n - k - 1, n - 1) if target.which == "largest" else (0, k)
        with suppress(np.linalg.LinAlgError):  # bisection and inverse iteration fail on rare ties
            values, vectors = scipy.linalg.eigh(
                matrix, mass, subset_by_index=ends, check_finite=False
            )
            if len(values) > k:
                return values, vectors
    driver = "evd" if mass is None else "gvd"
    return scipy.linalg.eigh(matrix, mass, driver=driver, check_finite=False)
