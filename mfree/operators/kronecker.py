"""Kronecker products of any operators."""

import math
from functools import cached_property, reduce
from typing import Any

import numpy as np

from mfree.backends.cpu.space import CpuSpace
from mfree.core.costs import PER_BYTE, decomposition_cost
from mfree.core.monitor import Monitor
from mfree.operators.algebra import Product
from mfree.operators.base import Composite, Operator, real_dtype
from mfree.operators.convert import asoperator
from mfree.operators.derived import Gram
from mfree.operators.diagonal import Diagonal
from mfree.operators.eigenbasis import Eigenbasis
from mfree.operators.probes import is_hermitian
from mfree.operators.spectrum import Spectrum, known_spectrum

_LARGEST_FORMED = 4096  # factor


class Kronecker(Composite):
    """The Kronecker product `A ⊗ B ⊗ …` of any operators, ordered as by `numpy.kron`."""

    def __init__(self, *factors: Any) -> None:
        if not factors:
            raise TypeError("Kronecker needs at least one factor")
        self.factors = parts = [asoperator(factor) for factor in factors]
        rows, columns = (math.prod(part.shape[side] for part in parts) for side in (0, 1))
        super().__init__(CpuSpace(rows), CpuSpace(columns), *parts)
        for part in parts:
            self.domain.require_same_place(part.domain, "Kronecker and its factors")
        self.hermitian = all(part.hermitian for part in parts)
        self.semidefinite = all(part.semidefinite for part in parts)
        self.is_diagonal = all(part.is_diagonal for part in parts)

    def _apply(self, x: np.ndarray, out: np.ndarray) -> None:
        _along_each_axis(self.factors, x, out)

    def _apply_adjoint(self, x: np.ndarray, out: np.ndarray) -> None:
        _along_each_axis([factor.H for factor in self.factors], x, out)

    def cost(self, columns: float) -> float:
        size = max(self.shape) * columns
        moving = 4 * PER_BYTE * self.dtype.itemsize * size
        return sum(factor.cost(size / max(factor.shape)) + moving for factor in self.factors)

    def known_diagonal(self) -> np.ndarray | None:
        if any(factor.shape[0] != factor.shape[1] for factor in self.factors):
            return None
        return self._outer([factor.known_diagonal() for factor in self.factors], self.dtype)

    def known_eigenvalues(self) -> Spectrum | None:
        if not all(map(_is_hermitian, self.factors)):
            return None
        spectra = [known_spectrum(factor) or _formed_spectrum(factor) for factor in self.factors]
        return None if None in spectra else reduce(Spectrum.kronecker, spectra)  # type: ignore[arg-type]

    def eigenbasis(self, *, is_squared: bool) -> Eigenbasis | None:
        if max(factor.shape[1] for factor in self.factors) > _LARGEST_FORMED:
            return None
        if is_squared:
            return _KroneckerBasis([Gram(factor) for factor in self.factors])
        return _KroneckerBasis(self.factors) if all(map(_is_hermitian, self.factors)) else None

    def known_column_squares(self) -> np.ndarray | None:
        return self._outer([factor.known_column_squares() for factor in self.factors], np.float64)

    @staticmethod
    def _outer(columns: list[Any], dtype: Any) -> np.ndarray | None:
        return None if any(c is None for c in columns) else reduce(np.kron, columns).astype(dtype)

    def column_cost(self) -> float:
        return 50 * self.shape[0] + sum(factor.column_cost() for factor in self.factors)

    def read_columns(self, indices: np.ndarray, out: np.ndarray) -> None:
        places = np.unravel_index(indices, [factor.shape[1] for factor in self.factors])
        rows = np.ones((len(indices), 1), out.dtype)
        for factor, place in zip(self.factors, places, strict=True):
            part = factor.codomain.basis(len(indices), out.dtype)
            factor.read_columns(place, part)
            rows = (rows[:, :, None] * part.T[:, None, :]).reshape(len(indices), -1)
        out.T[...] = rows


def _is_hermitian(factor: Operator) -> bool:
    return factor.shape[0] == factor.shape[1] and is_hermitian(factor, Monitor(""))


def _formed_spectrum(factor: Operator) -> Spectrum | None:
    if factor.shape[0] > _LARGEST_FORMED:
        return None
    return Spectrum.of_matrix(*factor.on_host())


def _along_each_axis(factors: list[Operator], x: np.ndarray, out: np.ndarray) -> None:
    """Apply each factor to the leading axis of a tensor, and move that axis to the end."""
    tensor = x
    for factor in factors:
        block = tensor.reshape(factor.shape[1], -1)
        moved = factor.codomain.basis(block.shape[1], x.dtype)
        if factor.any_layout and factor.dtype == x.dtype:
            factor.apply(block, moved)
        else:
            factor.codomain.assign(moved, factor.times(block))
        tensor = moved.T
    CpuSpace(len(out)).assign(out, tensor.reshape(x.shape[1], -1).T)


class _KroneckerBasis(Eigenbasis):
    """The Kronecker product of the eigenvectors of Hermitian factors, which are formed."""

    name = "Kronecker"

    def __init__(self, factors: list[Operator]) -> None:
        self._factors, orders = factors, [factor.shape[0] for factor in factors]
        self.setup_cost = sum(f.forming_cost() + decomposition_cost(f.shape[0]) for f in factors)
        self.cost = math.prod(orders) * sum(4.0 * order + 200 for order in orders)
        # The matrix, its eigenvectors and LAPACK's workspace, in double precision.
        self.formed_bytes = sum(4 * f.shape[0] ** 2 * max(f.dtype.itemsize, 8) for f in factors)

    @cached_property
    def _parts(self) -> list[tuple[Spectrum, np.ndarray]]:
        parts = []
        for matrix, eps in (factor.on_host() for factor in self._factors):
            values, vectors = np.linalg.eigh(matrix)
            parts.append((Spectrum.normwise(values, eps), vectors))
        return parts

    def _own_spectrum(self) -> Spectrum:
        return reduce(Spectrum.kronecker, (spectrum for spectrum, _ in self._parts))

    def with_values(self, values: np.ndarray, dtype: np.dtype) -> Operator:
        def rounded(array: np.ndarray) -> np.ndarray:
            return array.astype(dtype if array.dtype.kind == "c" else real_dtype(dtype))

        Q = Kronecker(*(rounded(vectors) for _, vectors in self._parts))
        return Product(Q, Diagonal(rounded(values)), Q.H)

    def diagonal(self, values: np.ndarray) -> np.ndarray:
        return Kronecker(*(np.abs(vectors) ** 2 for _, vectors in self._parts)) @ values
