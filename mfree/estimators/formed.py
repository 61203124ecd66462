"""The exact route: reading every column of an operator, and factorising it on the host."""

import math

import numpy as np
import scipy.linalg

from mfree.backends.cpu.threads import release_blas_for, serial_blas
from mfree.core.monitor import Monitor
from mfree.estimators.interval import Interval, products_left
from mfree.estimators.quadrature import indefinite, singular
from mfree.operators.base import Operator
from mfree.operators.spectrum import Spectrum

_COPIES = 3  # the columns, their copy on the host, and a factor or the eigenvectors


class FormingIsCheaper(Exception):
    """Probing has turned out to cost more than the exact route."""


def may_form(A: Operator, monitor: Monitor) -> bool:
    """Whether what is left of the budget allows reading every column."""
    return A.column_cost() < math.inf or A.shape[0] <= products_left(monitor)


def columns_rival(A: Operator, monitor: Monitor) -> float:
    """The products that reading A's diagonal takes; infinite if the budget forbids them."""
    return A.shape[0] if A.shape[0] <= products_left(monitor) else math.inf


def forming_cost(A: Operator, cubes: float, monitor: Monitor, memory: float) -> float:
    """Of reading A and then spending `cubes · n³` flops; infinite if a limit forbids it."""
    n, parts = A.shape[0], 2 if A.dtype.kind == "c" else 1
    if _COPIES * 8 * parts * n * n > memory or not may_form(A, monitor):
        return math.inf
    return A.forming_cost() + 400.0 * n * n + cubes * parts**2 * n**3


def logdet_of_spectrum(spectrum: Spectrum, dtype: np.dtype) -> Interval:
    values, noise = spectrum
    if (values < -noise * max(math.sqrt(len(values)), 16)).any():
        raise indefinite()
    if (values <= noise).any():
        raise singular(dtype)
    logs = np.log(values)
    return Interval.exact(logs.sum(), float((noise / values + np.abs(logs) * 1e-15).sum()))


class Cholesky:
    """`matrix = S L Lᴴ S`, with S the scaling to a unit diagonal, on which rounding is even.

    It overwrites the matrix. `cancelled` is how much larger the diagonal was before a shift.
    """

    def __init__(self, matrix: np.ndarray, eps: float, dtype: np.dtype, cancelled: float = 0):
        diagonal = matrix.diagonal().real.copy()
        if diagonal.min() <= 0:
            self._diagnose(matrix, eps, dtype)
        eps *= 4 * (1 + cancelled / diagonal.min())
        self._scales = diagonal**-0.5
        matrix *= self._scales
        matrix *= self._scales[:, None]
        potrf, trtri = scipy.linalg.get_lapack_funcs(["potrf", "trtri"], [matrix])
        with serial_blas:
            release_blas_for(len(matrix))
            # The transpose is in Fortran's order, so its upper triangle is the matrix's lower one.
            root, failed = potrf(matrix.T)
            if failed:
                self._diagnose(matrix, eps, dtype)
            logs = np.log(diagonal) + 2 * np.log(root.diagonal().real)
            self._inverse_root = trtri(root, overwrite_c=True)[0].T
        # Entries that are each off by eps change the result by about eps · tr A⁻¹.
        with np.errstate(over="ignore"):
            noise = eps * np.linalg.norm(self._inverse_root) ** 2
        if not noise < 0.1:
            logdet_of_spectrum(Spectrum.of_matrix(matrix, eps / 4), dtype)  # raises if singular
        self.logdet = Interval.exact(logs.sum(), float(noise + np.abs(logs).sum() * 1e-15))

    @staticmethod
    def _diagnose(matrix: np.ndarray, eps: float, dtype: np.dtype) -> None:
        logdet_of_spectrum(Spectrum.of_matrix(matrix, eps), dtype)
        raise singular(dtype)

    def solve(self, b: np.ndarray) -> np.ndarray:
        half = self._inverse_root @ (self._scales[:, None] * b)
        return self._scales[:, None] * (self._inverse_root.conj().T @ half)

    def lower_inverse(self) -> np.ndarray:
        """The lower triangle of the matrix's inverse."""
        lauum = scipy.linalg.get_lapack_funcs("lauum", [self._inverse_root])
        inverse = lauum(self._inverse_root.T)[0].T
        inverse *= self._scales
        inverse *= self._scales[:, None]
        return inverse
