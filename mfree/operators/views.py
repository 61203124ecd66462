"""Operators that pass everything on to another: to relabel it, or to count its products."""

import math
from typing import Any

import numpy as np

from mfree.backends.space import Block, Space
from mfree.core.monitor import Monitor
from mfree.operators.base import Operator


class View(Operator):
    """The same matrix, in an object whose spaces and claims may differ from the original's."""

    def __init__(
        self, operator: Operator, codomain: Space, domain: Space, dtype: np.dtype | None = None
    ) -> None:
        super().__init__(codomain, domain, dtype or operator.dtype)
        self.operator = operator
        self.hermitian, self.semidefinite = operator.hermitian, operator.semidefinite
        self.is_diagonal, self.trusted = operator.is_diagonal, operator.trusted
        self.single_precision, self.weak_dtype = operator.single_precision, operator.weak_dtype
        self.any_layout, self.is_sparse = operator.any_layout, operator.is_sparse

    def _apply(self, x: Block, out: Block) -> None:
        self.operator.apply(x, out)

    def _apply_adjoint(self, x: Block, out: Block) -> None:
        self.operator.apply_adjoint(x, out)

    def cost(self, columns: float) -> float:
        return self.operator.cost(columns)

    def column_cost(self) -> float:
        return self.operator.column_cost()

    def is_surely_hermitian(self) -> bool:
        return super().is_surely_hermitian() or self.operator.is_surely_hermitian()

    def known_diagonal(self) -> Block | None:
        return self.operator.known_diagonal()

    def known_column_squares(self) -> Block | None:
        return self.operator.known_column_squares()

    def read_columns(self, indices: np.ndarray, out: Block) -> None:
        self.operator.read_columns(indices, out)

    def known_eigenvalues(self) -> Any:
        return self.operator.known_eigenvalues()

    def eigenbasis(self, *, is_squared: bool) -> Any:
        return self.operator.eigenbasis(is_squared=is_squared)

    def known_factor(self) -> Block | None:
        return self.operator.known_factor()

    def toeplitz_column(self) -> np.ndarray | None:
        return self.operator.toeplitz_column()

    def local(self) -> Any:
        return self.operator.local()

    def without_offsets(self, axis: int) -> Operator:
        return View(self.operator.without_offsets(axis), self.codomain, self.domain)


class Counted(View):
    """Tells a monitor of each column that it multiplies. Reading entries is not a product."""

    def __init__(self, operator: Operator, monitor: Monitor, weight: int = 1) -> None:
        """Each product counts `weight` times."""
        super().__init__(operator, operator.codomain, operator.domain)
        self._monitor, self._weight = monitor, weight
        self.is_own_adjoint = False  # set once a probe has shown it, so that no rmatvec is needed

    def replaced(self, operator: Operator) -> "Counted":
        """The operator with a Hermitian change, such as a shift, counted by the same monitor."""
        other = Counted(operator, self._monitor)
        other.is_own_adjoint = self.is_own_adjoint
        return other

    def apply(self, x: Block, out: Block) -> None:
        self._monitor.products += x.shape[1] * self._weight
        self.operator.apply(x, out)

    def apply_and_dot(self, x: Block, out: Block) -> np.ndarray:
        self._monitor.products += x.shape[1] * self._weight
        return self.operator.apply_and_dot(x, out)

    def apply_adjoint(self, x: Block, out: Block) -> None:
        self._monitor.products += x.shape[1] * self._weight
        (self.operator.apply if self.is_own_adjoint else self.operator.apply_adjoint)(x, out)

    def read_columns(self, indices: np.ndarray, out: Block) -> None:
        if self.column_cost() == math.inf:
            self._monitor.products += len(indices)
        self.operator.read_columns(indices, out)
