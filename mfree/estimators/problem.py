"""What `trace`, `diagonal` and `funm_multiply` know about f(A), and their runs share."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import scipy.linalg

from mfree.core.costs import PER_BYTE, PER_CALL
from mfree.core.memory import allowance
from mfree.core.monitor import Monitor
from mfree.estimators.definiteness import Bounds, cancelled_by_shift, proven_bounds
from mfree.estimators.formed import Cholesky
from mfree.estimators.functions import Function, snapped
from mfree.estimators.interval import likely_rtol, products_left
from mfree.estimators.suspects import Survey
from mfree.operators.algebra import Product, shifted
from mfree.operators.eigenbasis import Eigenbasis, known_eigenbasis
from mfree.operators.probes import norm_estimate, require_hermitian
from mfree.operators.spectrum import Spectrum
from mfree.operators.terms import Terms
from mfree.operators.views import Counted
from mfree.solvers.factorised import sparse_entries

# Below this condition number, Lanczos is too short for a preconditioner to help.
_ILL_CONDITIONED = 100
# For each of several shifts, preconditioned solves cost about as much as so many Lanczos steps.
_STEPS_PER_SHIFT = 30
_LEAST_BUDGET = 200


@dataclass(frozen=True)
class Problem:
    """f(A), for a Hermitian A."""

    A: Counted
    f: Function
    bounds: Bounds
    monitor: Monitor
    memory: float
    cancelled: float
    survey: Survey
    seen: list[float] = field(default_factory=list)  # the extreme eigenvalues that runs have found

    @classmethod
    def pose(cls, given: Counted, f: Any, shifts: Any, monitor: Monitor, memory: Any) -> "Problem":
        """The least shift goes into A, and the others into f."""
        require_hermitian(given, monitor)
        least = float(np.min(shifts))
        A, function = shifted(given.operator, least, given.domain), Function(f, shifts - least)
        known = proven_bounds(A), monitor, allowance(memory), cancelled_by_shift(A)
        return cls(given.replaced(A), function, *known, Survey(function, known[0], A.shape[0]))

    @cached_property
    def norm(self) -> float:
        """Likely at least ‖A‖₂, for a definite A."""
        return self.bounds.high if self.bounds.high < math.inf else 2 * norm_estimate(self.A, 3)

    def double_dtype(self, other: np.dtype) -> np.dtype:
        """The most precise one in which A can multiply vectors of dtype `other`."""
        return self.A.working_dtype(np.promote_types(other, np.float64))

    def is_for_preconditioner(self, name: str, rtol: float) -> bool:
        """Whether f is that function, on an A that is proven definite but may be far from flat.

        Errors are then bounded through the proven least eigenvalue, which must leave `rtol` clear
        of rounding.
        """
        least, shifts = self.bounds.least, self.f.further.size
        if self.f.name != name or least <= 0 or products_left(self.monitor) < _LEAST_BUDGET:
            return False
        # One Lanczos run serves all shifts, and a sparse matrix's preconditioners gain too little.
        if shifts > 1 and sparse_entries(self.A.operator):
            return False
        worthwhile = _ILL_CONDITIONED if shifts == 1 else (_STEPS_PER_SHIFT * shifts) ** 2
        resolved = rtol / (8 * float(np.finfo(self.double_dtype(self.A.dtype)).eps))
        return worthwhile < self.norm / self._likely_least() and self.norm / least < resolved

    def _likely_least(self) -> float:
        """The Gram matrix of a sparse one often lies far above its shift. Unless its diagonal says
        otherwise, the steps that prove an error through that shift would only add to Lanczos's."""
        parts = [part for _, part in Terms.of(self.A.operator).others]
        is_gram = any(isinstance(part, Product) and part.factors[-1].is_sparse for part in parts)
        diagonal = self.A.known_diagonal() if is_gram else None
        least = self.bounds.least
        return least if diagonal is None else max(self.A.domain.extremes(diagonal)[0], least)

    def products_worth(self, cost: float) -> float:
        """The products in Lanczos runs that cost as much, with their share of the small work."""
        n, itemsize = self.A.shape[0], self.A.dtype.itemsize
        return cost / (self.A.cost(12) / 12 + 3 * PER_BYTE * itemsize * n + 5 * PER_CALL)

    def on_spectrum(self, spectrum: Spectrum) -> tuple[np.ndarray, np.ndarray]:
        """f of all the eigenvalues, and the rounding error of each."""
        noise = spectrum.noise + np.finfo(self.A.dtype).eps * self.cancelled
        nodes = snapped(spectrum.values, noise, self.A.shape[0], self.A.dtype)
        values = self.f(nodes)
        return values, self.f.sensitivities(nodes, values, noise)

    def cheap_eigenbasis(self, columns: int, products: float) -> Eigenbasis | None:
        """A's own, if it has one that serves so many columns for the cost of those products."""
        basis = known_eigenbasis(Terms.of(self.A.operator), self.memory)
        if not basis or self.products_worth(basis.setup_cost + columns * basis.cost) >= products:
            return None
        has_rival = basis.formed_bytes and self.f.name in ("inv", "log")
        is_outdone = has_rival and not basis.spectrum.is_resolved(likely_rtol(self.monitor))
        return None if is_outdone else basis

    def cubes(self, of_eigenvalues: float) -> float:
        """The flops over n³ that the formed matrix takes: fewer if `by_cholesky` is sure to do."""
        return 1.0 if self._is_one_inverse and self.bounds.low > 0 else of_eigenvalues

    @property
    def _is_one_inverse(self) -> bool:
        return self.f.name == "inv" and not self.f.further.ndim

    def by_cholesky(self, matrix: np.ndarray, eps: float) -> tuple[np.ndarray, np.ndarray] | None:
        """The diagonal of A⁻¹ and its rounding errors, if f is "inv" and A clearly definite."""
        if not self._is_one_inverse or matrix.diagonal().real.min() <= 0:
            return None
        try:
            lower = np.abs(Cholesky(matrix.copy(), eps, self.A.dtype).lower_inverse())
        except ValueError:  # singular or indefinite, which is for the eigenvalues to judge
            return None
        size = min(float(scipy.linalg.norm(matrix.ravel("K"))), float(np.linalg.norm(matrix, 1)))
        noise = 4 * eps * size + np.finfo(self.A.dtype).eps * self.cancelled
        values = lower.diagonal().copy()
        if not noise * values.sum() < 0.1:
            return None
        # A change of A moves an entry by at most its size times that row's squared norm.
        lower *= math.sqrt(noise)
        lower **= 2
        return values, lower.sum(axis=0) + lower.sum(axis=1) + 8 * eps * values

    def by_eigenpairs(self, matrix: np.ndarray, eps: float) -> tuple[np.ndarray, ...]:
        """The eigenvectors of `A.on_host()`, and `on_spectrum` of their values."""
        eigenvalues, vectors = np.linalg.eigh(matrix)
        return vectors, *self.on_spectrum(Spectrum.normwise(eigenvalues, eps))

    def single_valued_dtype(self, other: np.dtype) -> np.dtype:
        """The dtype of f(A) times vectors of dtype `other`."""
        trial = self.f.unchecked(np.ones(2))
        if trial.ndim != 1:
            raise ValueError(f"{self.monitor.name} needs an f with one value for each eigenvalue")
        return self.A.working_dtype(np.result_type(other, 1j if trial.dtype.kind == "c" else 1.0))
