"""What Lanczos and Davidson's method share: a subspace that expands, and shrinks at a restart."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.linalg

from mfree.backends.space import Block
from mfree.krylov.basis import Basis

# Gives the indices of some values, the most wanted first.
Order = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Ritz:
    """Ritz values, the most wanted first, with their vectors' coefficients and residual norms.

    The residual of a singular triplet is that of `Aᴴu = σv`, since `Av = σu` holds by construction.
    One that is not known is infinite.
    """

    values: np.ndarray
    right: np.ndarray
    left: np.ndarray
    residuals: np.ndarray


class Subspace(ABC):
    right: Basis
    left: Basis | None = None  # for triplets, unless they are found as eigenpairs of AᴴA
    size: int  # of the projected matrix
    width: int  # of the next block
    is_complete: bool  # whether it is the whole space
    is_triplets = False
    # Whether each step needs the Ritz vectors of the last.
    is_guided = False
    # The share of the basis beyond the wanted vectors that a restart keeps.
    kept_share = 0.4

    @abstractmethod
    def step(self) -> None: ...

    @abstractmethod
    def ritz(self, order: Order) -> Ritz: ...

    @abstractmethod
    def restart(self, ritz: Ritz, keep: int) -> None:
        """Shrink to about the first `keep` Ritz vectors."""

    @abstractmethod
    def inject(self, block: Block) -> None:
        """Add these directions to the next block."""

    def direct_residuals(self, count: int) -> Block | None:
        """Those of the first Ritz vectors, if they come straight from the operator's products."""
        return None

    def aim(self, ritz: Ritz, distances: np.ndarray) -> None:  # noqa: B027
        """Hear how many times its goal each residual is."""


def eigenpairs(matrix: np.ndarray, order: Order) -> tuple[np.ndarray, np.ndarray]:
    """Of a Hermitian matrix, from its upper triangle."""
    values, vectors = np.linalg.eigh(matrix, "U")
    chosen = order(values)
    return values[chosen], vectors[:, chosen]


def triplets(matrix: np.ndarray, order: Order | None = None, *, full: bool = False) -> tuple:
    """(s, V, U), with `matrix · V = U · s`."""
    # Divide and conquer fails on rare matrices, and may lose orthogonality among tiny values.
    try:
        left, values, right = np.linalg.svd(matrix, full)
        loss = np.abs(right @ right.conj().T - np.eye(len(right))).max(initial=0)
    except np.linalg.LinAlgError:
        loss = np.inf
    if loss > 100 * np.finfo(matrix.dtype).eps:
        left, values, right = scipy.linalg.svd(matrix, full, lapack_driver="gesvd")
    chosen = slice(None) if order is None else order(values)
    return values[chosen], right.conj().T[:, chosen], left[:, chosen]


def bordered(matrix: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The matrix, made up with zero rows, beside longer columns."""
    rows, old = matrix.shape
    grown = np.zeros((len(columns), old + columns.shape[1]), matrix.dtype)
    grown[:rows, :old], grown[:, old:] = matrix, columns
    return grown
