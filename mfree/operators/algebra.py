"""Lazy sums, multiples, products and adjoints, which keep what is known about their parts.

Multiples of the identity are always gathered into one outer `Shifted`, so that a solver finds the
same structure in `2 * (K + 0.1 * Identity(n))` as in `shift=`.
"""

import math
from functools import reduce
from typing import Any

import numpy as np

from mfree.backends.space import Block, Space
from mfree.operators.base import Composite, Operator
from mfree.operators.convert import asoperator
from mfree.operators.diagonal import ScaledIdentity
from mfree.operators.local import StrongEntries


def _either(first: Space, second: Space) -> Space:
    """Of two spaces of one size, the one that knows the shape of its images."""
    return first if first.dims or not second.dims else second


def _is_nonnegative(scalar: complex) -> bool:
    return not scalar.imag and scalar.real >= 0


def _diagonal_in(operator: Operator, dtype: np.dtype) -> Block | None:
    is_square = operator.shape[0] == operator.shape[1]
    diagonal = operator.known_diagonal() if is_square else None
    return None if diagonal is None else operator.domain.as_block(diagonal, dtype)


def _rearranged(operator: Operator, change: Any) -> StrongEntries | None:
    local = operator.local()
    return StrongEntries(change(local.matrix(1)).tocsr()) if local and local.is_sparse else None


class Adjoint(Composite):
    def __init__(self, operator: Operator) -> None:
        super().__init__(operator.domain, operator.codomain, operator)
        self.operator, self.is_diagonal = operator, operator.is_diagonal
        self.any_layout = operator.any_layout

    def _apply(self, x: Block, out: Block) -> None:
        self.operator.apply_adjoint(x, out)

    def _apply_adjoint(self, x: Block, out: Block) -> None:
        self.operator.apply(x, out)

    def _adjoint(self) -> Operator:
        return self.operator

    def cost(self, columns: float) -> float:
        return self.operator.cost(columns)

    def known_diagonal(self) -> Block | None:
        diagonal = self.operator.known_diagonal()
        return None if diagonal is None else self.domain.map("conj", diagonal)

    def local(self) -> StrongEntries | None:
        return _rearranged(self.operator, lambda matrix: matrix.conj().T)

    def split_shift(self) -> tuple[Operator | None, complex]:
        base, shift = self.operator.split_shift()
        return (
            (self, 0)
            if base is self.operator
            else (None if base is None else base.H, shift.conjugate())
        )

    def linear_terms(self) -> list[tuple[complex, Operator]]:
        terms = self.operator.linear_terms()
        return [(c.conjugate(), self if part is self.operator else part.H) for c, part in terms]

    def without_offsets(self, axis: int) -> Operator:
        return self.operator.without_offsets(1 - axis).H


class _Derived(Composite):
    """An operator with the spaces, the cost and the structure of one other."""

    def __init__(self, operator: Operator, scalar: complex = 0) -> None:
        super().__init__(operator.codomain, operator.domain, operator, scalar=scalar)
        self.operator, self.scalar, self.is_diagonal = operator, scalar, operator.is_diagonal
        self.hermitian = operator.hermitian and not scalar.imag
        self.semidefinite = operator.semidefinite and _is_nonnegative(scalar)

    def cost(self, columns: float) -> float:
        return self.operator.cost(columns)

    def column_cost(self) -> float:
        return self.operator.column_cost()

    def is_surely_hermitian(self) -> bool:
        return not self.scalar.imag and self.operator.is_surely_hermitian()


class Conjugate(_Derived):
    def _apply(self, x: Block, out: Block) -> None:
        image = self.operator.times(self.domain.map("conj", x))
        self.codomain.assign(out, self.codomain.map("conj", image))

    def _apply_adjoint(self, x: Block, out: Block) -> None:
        image = self.operator.adjoint_times(self.codomain.map("conj", x))
        self.domain.assign(out, self.domain.map("conj", image))

    def known_diagonal(self) -> Block | None:
        return Adjoint(self.operator).known_diagonal()

    def local(self) -> StrongEntries | None:
        return _rearranged(self.operator, lambda matrix: matrix.conj())

    def read_columns(self, indices: np.ndarray, out: Block) -> None:
        self.operator.read_columns(indices, out)
        self.codomain.assign(out, self.codomain.map("conj", out))


class Scaled(_Derived):
    @property
    def _square(self) -> float:
        return abs(self.scalar) * abs(self.scalar)  # a power would raise where it overflows

    def _apply(self, x: Block, out: Block) -> None:
        self.operator.apply(x, out)
        self.codomain.scale(out, self.scalar)

    def _apply_adjoint(self, x: Block, out: Block) -> None:
        self.operator.apply_adjoint(x, out)
        self.domain.scale(out, self.scalar.conjugate())

    def _adjoint(self) -> Operator:
        return scale(self.operator.H, self.scalar.conjugate())

    def known_diagonal(self) -> Block | None:
        diagonal = _diagonal_in(self.operator, self.dtype)
        if diagonal is not None:
            self.domain.scale(diagonal, self.scalar)
        return diagonal

    def known_column_squares(self) -> Block | None:
        squares = self.operator.known_column_squares()
        if squares is not None:
            self.domain.scale(squares, self._square)
        return squares

    def read_columns(self, indices: np.ndarray, out: Block) -> None:
        self.operator.read_columns(indices, out)
        self.codomain.scale(out, self.scalar)

    def eigenbasis(self, *, is_squared: bool) -> Any:
        is_in_range = 1e-200 < self._square < 1e200  # or the operator's own squares are not
        basis = self.operator.eigenbasis(is_squared=True) if is_squared and is_in_range else None
        return basis and basis.changed(self._square)

    def linear_terms(self) -> list[tuple[complex, Operator]]:
        return [(self.scalar * factor, part) for factor, part in self.operator.linear_terms()]

    def without_offsets(self, axis: int) -> Operator:
        return scale(self.operator.without_offsets(axis), self.scalar)


class Shifted(_Derived):
    def _apply(self, x: Block, out: Block) -> None:
        self.operator.apply(x, out)
        self.domain.update(out, 1, x, self.scalar)

    def _apply_adjoint(self, x: Block, out: Block) -> None:
        self.operator.apply_adjoint(x, out)
        self.domain.update(out, 1, x, self.scalar.conjugate())

    def known_diagonal(self) -> Block | None:
        diagonal = _diagonal_in(self.operator, self.dtype)
        if diagonal is not None:
            self.domain.update(diagonal, 1, self.domain.constant(self.scalar, self.dtype), 1)
        return diagonal

    def read_columns(self, indices: np.ndarray, out: Block) -> None:
        self.operator.read_columns(indices, out)
        self.codomain.add_at(out, indices, self.scalar)

    def split_shift(self) -> tuple[Operator, complex]:
        return self.operator, self.scalar


class Sum(Composite):
    def __init__(self, *terms: Operator) -> None:
        for term in terms[1:]:
            terms[0].codomain.require_same_place(term.codomain, "the terms of a sum")
            terms[0].domain.require_same_place(term.domain, "the terms of a sum")
        codomain = reduce(_either, (term.codomain for term in terms))
        super().__init__(codomain, reduce(_either, (term.domain for term in terms)), *terms)
        # Flat, so that a sum built up in a loop does not recurse.
        self.terms: list[Operator] = [
            part for term in terms for part in (term.terms if isinstance(term, Sum) else [term])
        ]
        self.hermitian = all(term.hermitian for term in terms)
        self.semidefinite = all(term.semidefinite for term in terms)
        self.is_diagonal = all(term.is_diagonal for term in terms)

    def _apply(self, x: Block, out: Block) -> None:
        self.terms[0].apply(x, out)
        for term in self.terms[1:]:
            self.codomain.update(out, 1, term.times(x), 1)

    def _apply_adjoint(self, x: Block, out: Block) -> None:
        self.terms[0].apply_adjoint(x, out)
        for term in self.terms[1:]:
            self.domain.update(out, 1, term.adjoint_times(x), 1)

    def cost(self, columns: float) -> float:
        return sum(term.cost(columns) for term in self.terms)

    def linear_terms(self) -> list[tuple[complex, Operator]]:
        return [pair for term in self.terms for pair in term.linear_terms()]

    def column_cost(self) -> float:
        return sum(term.column_cost() for term in self.terms)

    def known_diagonal(self) -> Block | None:
        total = self.domain.zeros(1, self.dtype)
        for term in self.terms:
            if (diagonal := _diagonal_in(term, self.dtype)) is None:
                return None
            self.domain.update(total, 1, diagonal, 1)
        return total

    def read_columns(self, indices: np.ndarray, out: Block) -> None:
        space = self.codomain
        total = space.zeros(len(indices), out.dtype)
        for term in self.terms:
            term.read_columns(indices, out)
            space.update(total, 1, space.as_block(out, out.dtype), 1)
        space.assign(out, total)


class Product(Composite):
    def __init__(self, *factors: Operator) -> None:
        super().__init__(factors[0].codomain, factors[-1].domain, *factors)
        self.factors: list[Operator] = [
            part for f in factors for part in (f.factors if isinstance(f, Product) else [f])
        ]
        self.is_diagonal = all(factor.is_diagonal for factor in factors)
        # Bᴴ S B is Hermitian, or semidefinite, if S is.
        half = len(self.factors) // 2
        middle = self.factors[half : len(self.factors) - half]
        pairs = zip(self.factors[:half], reversed(self.factors), strict=False)
        mirrored = all(_are_adjoints(left, right) for left, right in pairs)
        self.hermitian = mirrored and all(factor.hermitian for factor in middle)
        self.semidefinite = mirrored and all(factor.semidefinite for factor in middle)

    def _apply(self, x: Block, out: Block) -> None:
        for factor in self.factors[:0:-1]:
            x = factor.times(x)
        self.factors[0].apply(x, out)

    def _apply_adjoint(self, x: Block, out: Block) -> None:
        for factor in self.factors[:-1]:
            x = factor.adjoint_times(x)
        self.factors[-1].apply_adjoint(x, out)

    def _adjoint(self) -> Operator:
        return self if self.hermitian else Product(*(f.H for f in reversed(self.factors)))

    def cost(self, columns: float) -> float:
        return sum(factor.cost(columns) for factor in self.factors)

    def _scales_one_matrix(self) -> bool:
        return sum(not factor.is_diagonal for factor in self.factors) <= 1

    def column_cost(self) -> float:
        if not self._scales_one_matrix():
            return math.inf
        return sum(factor.column_cost() for factor in self.factors)

    def known_diagonal(self) -> Block | None:
        if not self._scales_one_matrix():
            is_gram = self.hermitian and len(self.factors) == 2
            squares = self.factors[1].known_column_squares() if is_gram else None
            return None if squares is None else self.domain.copy(squares, self.dtype)
        total = self.domain.constant(1, self.dtype)
        for factor in self.factors:
            if (diagonal := _diagonal_in(factor, self.dtype)) is None:
                return None
            self.domain.weigh(diagonal, self.domain.copy(total), total)
        return total

    def eigenbasis(self, *, is_squared: bool) -> Any:
        if is_squared or not self.hermitian or len(self.factors) != 2:
            return None
        return self.factors[1].eigenbasis(is_squared=True)

    def read_columns(self, indices: np.ndarray, out: Block) -> None:
        factors, weights = list(self.factors), np.ones(len(indices))
        while len(factors) > 1 and factors[-1].is_diagonal:
            weights = weights * self.domain.rows(factors.pop().known_diagonal(), indices)[:, 0]
        columns = factors[-1].codomain.basis(len(indices), out.dtype)
        factors.pop().read_columns(indices, columns)
        for factor in reversed(factors):
            columns = factor.times(columns)
        self.codomain.assign(out, columns)
        self.codomain.scale(out, weights)


def _are_adjoints(left: Operator, right: Operator) -> bool:
    return left.H is right or right.H is left


def _operand(value: Any) -> Operator:
    if np.isscalar(value):
        raise TypeError("a number cannot be added to an operator; add a multiple of Identity(n)")
    return asoperator(value)


def shifted(operator: Operator | None, shift: complex, space: Space) -> Operator:
    """operator + shift · I, where None stands for zero."""
    shift = shift if shift.imag else shift.real
    if operator is None:
        return ScaledIdentity(space, shift)
    operator, own = operator.split_shift()
    if own or operator is None:
        return shifted(operator, shift + own, space)
    return Shifted(operator, shift) if shift else operator


def scale(operator: Operator, scalar: complex) -> Operator:
    base, shift = operator.split_shift()
    if isinstance(base, Scaled):
        base, factor = base.operator, base.scalar * scalar
    else:
        factor = scalar
    if base is not None and factor != 1:
        base = Scaled(base, factor if factor.imag else factor.real)
    return shifted(base, shift * scalar, operator.domain)


def add(first: Operator, other: Any, sign: int = 1) -> Operator:
    if isinstance(other, int) and other == 0:  # where `sum` starts
        return first
    second = scale(_operand(other), sign)
    if first.shape != second.shape:
        raise ValueError(f"operators of shapes {first.shape} and {second.shape} cannot be added")
    (left, left_shift), (right, right_shift) = first.split_shift(), second.split_shift()
    base = right if left is None else left if right is None else Sum(left, right)
    return shifted(base, left_shift + right_shift, first.domain)


def compose(first: Any, second: Any) -> Operator:
    left, right = asoperator(first), asoperator(second)
    if left.shape[1] != right.shape[0]:
        raise ValueError(f"operators of shapes {left.shape} and {right.shape} cannot be multiplied")
    for one, other in ((left, right), (right, left)):
        base, scalar = one.split_shift()
        if base is None:
            return scale(other, scalar)
        if isinstance(one, Scaled):
            bare = (one.operator, right) if one is left else (left, one.operator)
            return scale(compose(*bare), one.scalar)
    left.domain.require_same_place(right.codomain, "the factors of a product")
    return Product(left, right)


def power(operator: Operator, exponent: int) -> Operator:
    if operator.shape[0] != operator.shape[1]:
        raise ValueError(f"only a square operator has powers; this one is {operator.shape}")
    return reduce(compose, [operator] * exponent, ScaledIdentity(operator.domain, 1.0))
