"""The `Operator` base class: what algorithms call, and the SciPy façade over it."""

import cmath
import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from scipy.sparse import issparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from mfree.backends.space import Block, Space
from mfree.core import memory
from mfree.core.checks import check_count

_PANEL_ENTRIES = 1 << 22


@cache
def _working_dtype(own: np.dtype, other: np.dtype, single: bool) -> np.dtype:
    dtype = np.promote_types(own, other)
    return single_dtype(dtype) if single else dtype


def single_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.complex64 if dtype.kind == "c" else np.float32)


@cache
def _scipy_takes_batches() -> bool:
    try:
        aslinearoperator(np.eye(2)).matvec(np.eye(2))
    except ValueError:
        return False
    return True


def real_dtype(dtype: np.dtype) -> np.dtype:
    return np.finfo(dtype).dtype


def _algebra() -> Any:
    from mfree.operators import algebra  # its classes derive from this module's

    return algebra


class Operator(LinearOperator):
    """A matrix known by its products. It is also a SciPy `LinearOperator`.

    `A @ x` takes a vector or an `(n, k)` block. `+`, `-`, scalar `*`, `@`, `.H` and `.T` give lazy
    operators. `hermitian` and `semidefinite` say what is known: False means unknown.
    """

    hermitian = False
    semidefinite = False
    is_diagonal = False
    is_sparse = False  # a stored sparse matrix, wherever it is
    is_projection = False  # an orthogonal one
    # False where the adjoint, or being Hermitian, rests on the user's word and must be probed.
    trusted = True
    # True where products cannot be more accurate than float32, whatever the vectors are.
    single_precision = False
    # True where the dtype is nominal and should yield to any other, as a Python scalar's does.
    weak_dtype = False
    # True where `_apply` takes column-major arrays as readily as blocks.
    any_layout = False
    # Products that were spent in making the operator, to learn a callable's dtype and shape.
    first_calls = 0

    def __init__(self, codomain: Space, domain: Space, dtype: np.dtype) -> None:
        super().__init__(dtype, (codomain.size, domain.size))
        self.codomain, self.domain = codomain, domain
        self._is_real = dtype.kind != "c"

    # What a subclass defines. Its blocks are of either precision, and complex only if it is.

    def _apply(self, x: Block, out: Block) -> None:
        raise TypeError(f"{type(self).__name__} defines no product")

    def _apply_adjoint(self, x: Block, out: Block) -> None:
        """Never called if `hermitian`."""
        raise TypeError(f"{type(self).__name__} defines no adjoint product")

    def cost(self, columns: float) -> float:
        """The cost of a product with so many columns, in the unit of `core.costs`."""
        raise TypeError(f"{type(self).__name__} defines no cost")

    # What a subclass may know

    def is_surely_hermitian(self) -> bool:
        """Whether that needs no probe."""
        return self.hermitian and self.trusted

    def known_diagonal(self) -> Block | None:
        """A new block with the diagonal of a square operator, if it takes no products."""
        return None

    def known_column_squares(self) -> Block | None:
        """The columns' squared norms in float64, if they take no products."""
        if self.column_cost() == math.inf:
            return None
        squares = self.domain.zeros(1, np.dtype(np.float64))
        for indices, panel in self._column_panels():
            self.domain.put_rows(squares, indices, self.codomain.norms(panel)[:, None] ** 2)
        return squares

    def column_cost(self) -> float:
        """The cost of reading one column; infinite if that takes a product."""
        return math.inf

    def read_columns(self, indices: np.ndarray, out: Block) -> None:
        """Write those columns to a basis."""
        self.codomain.assign(out, self.times(self.domain.units(indices, out.dtype)))

    def split_shift(self) -> tuple["Operator | None", complex]:
        """(B, μ) with self = B + μI. B is None for a multiple of the identity."""
        return self, 0

    def linear_terms(self) -> list[tuple[complex, "Operator"]]:
        """The operator as a sum of multiples of others."""
        return [(1.0, self)]

    def local(self) -> Any:
        """Its `operators.local.Local` structure, if it has any."""
        return None

    def known_eigenvalues(self) -> Any:
        """The `operators.spectrum.Spectrum` of a Hermitian operator, if it takes no products."""
        basis = self.eigenbasis(is_squared=False)
        return basis.spectrum if basis and not basis.formed_bytes else None

    def eigenbasis(self, *, is_squared: bool) -> Any:
        """The `operators.eigenbasis.Eigenbasis` of a Hermitian A, or of AᴴA, if it has one."""
        return None

    def known_factor(self) -> Block | None:
        """An F with few columns and `A = F Fᴴ`, to be read only."""
        return None

    def toeplitz_column(self) -> np.ndarray | None:
        """The first column of a matrix that is constant along each diagonal."""
        return None

    def lengthscale_derivatives(self) -> Any:
        """A symmetric kernel's derivatives, like `backends.cpu.slopes.LengthscaleDerivatives`."""
        return None

    def without_offsets(self, axis: int) -> "Operator":
        """An operator that `Centered` cannot tell from this one, with less to cancel."""
        return self

    # What algorithms call. Blocks have a working dtype, and `out` never overlaps `x`.

    def working_dtype(self, other: np.dtype) -> np.dtype:
        """The dtype in which to multiply vectors of dtype `other`."""
        own = other if self.weak_dtype and self._is_real else self.dtype
        return _working_dtype(own, other, self.single_precision)

    def apply(self, x: Block, out: Block) -> None:
        if self._is_real and x.dtype.kind == "c":
            x, out = self.domain.as_real(x), self.codomain.as_real(out)
        self._apply(x, out)

    def apply_adjoint(self, x: Block, out: Block) -> None:
        if self._is_real and x.dtype.kind == "c":
            x, out = self.codomain.as_real(x), self.domain.as_real(out)
        (self._apply if self.hermitian else self._apply_adjoint)(x, out)

    def apply_and_dot(self, x: Block, out: Block) -> np.ndarray:
        """out = A x, where A may be taken to be Hermitian. Returns each column's Re(xᴴ A x)."""
        self.apply(x, out)
        return self.domain.dots(x, out)

    def times(self, x: Block) -> Block:
        """A x as a new block, for a block or a basis."""
        out = self.codomain.empty(x.shape[1], x.dtype)
        self.apply(self.domain.as_block(x, x.dtype), out)
        return out

    def adjoint_times(self, x: Block) -> Block:
        """Aᴴ x as a new block, for a block or a basis."""
        out = self.domain.empty(x.shape[1], x.dtype)
        self.apply_adjoint(self.codomain.as_block(x, x.dtype), out)
        return out

    def _column_panels(self) -> Iterator[tuple[np.ndarray, Block]]:
        rows, columns = self.shape
        step = max(1, _PANEL_ENTRIES // rows)
        for start in range(0, columns, step):
            indices = np.arange(start, min(start + step, columns))
            panel = self.codomain.basis(len(indices), self.dtype)
            self.read_columns(indices, panel)
            yield indices, panel

    def diagonal_entries(self) -> np.ndarray:
        """The diagonal on the host, by whatever it takes."""
        known = self.known_diagonal() if self.shape[0] == self.shape[1] else None
        if known is not None:
            return self.domain.rows(known, np.arange(self.shape[0]))[:, 0]
        return np.concatenate([
            self.codomain.rows(panel, indices[indices < self.shape[0]]).diagonal()
            for indices, panel in self._column_panels()
        ])  # fmt: skip

    def forming_cost(self) -> float:
        """Of reading every column."""
        has_entries = (each := self.column_cost()) < math.inf
        return self.shape[1] * each if has_entries else self.cost(self.shape[1])

    def on_host(self) -> tuple[np.ndarray, float]:
        """The matrix as a new array in double precision, and its entries' relative rounding."""
        dtype = self.working_dtype(np.dtype(np.float64))
        columns = self.codomain.basis(self.shape[1], dtype)
        self.read_columns(np.arange(self.shape[1]), columns)
        return self.codomain.rows(columns, np.arange(self.shape[0])), float(np.finfo(dtype).eps)

    # What users call

    def diagonal(self) -> Any:
        """The main diagonal. If the operator does not know it, this takes a product per column."""
        with self.domain.together():
            return self.domain.export_values(self.diagonal_entries().astype(self.dtype))

    def columns(self, indices: Any) -> Any:
        """The columns with those indices, as a 2-D array."""
        chosen = np.atleast_1d(np.arange(self.shape[1])[indices])
        if chosen.ndim != 1:
            raise ValueError(f"indices must be one-dimensional; their shape is {chosen.shape}")
        size = self.shape[0] * len(chosen) * self.dtype.itemsize
        memory.require(size, f"an array of {len(chosen)} columns")
        out = self.codomain.basis(len(chosen), self.dtype)
        if len(chosen):
            with self.domain.together():
                self.read_columns(chosen, out)
        return self.codomain.export(out)

    def toarray(self) -> Any:
        """The whole matrix, for one that is small enough to form."""
        return self.columns(slice(None))

    def _product(
        self, x: Any, source: Space, target: Space, apply: Any, in_scope: bool = False
    ) -> Any:
        # SciPy's own methods would promote float32 and turn every array into NumPy's.
        if source.place is not None and not in_scope:
            with source.public_call({}, {}):
                return self._product(x, source, target, apply, True)
        block, form = source.adopt(x, "x")
        dtype, columns = self.working_dtype(block.dtype), block.shape[1]
        if self.any_layout and block.dtype == dtype == self.dtype and source.is_basis(block):
            out = target.basis(columns, dtype)
        else:
            block, out = source.as_block(block, dtype), target.empty(columns, dtype)
        if columns:
            apply(block, out)
        return target.export(out, form)

    def _as_scipy(self, x: Any, axis: int, source: Space, target: Space, apply: Any) -> Any:
        """`_product`, but for what SciPy takes as a batch, with its vectors along that axis."""
        shape = np.shape(x) if source.place is None else ()
        is_batch = len(shape) > -axis and shape[axis] == source.size
        is_own_form = shape == (source.size, 1) or source.dims in (shape, shape[:-1])
        if not is_batch or is_own_form or not _scipy_takes_batches():
            return self._product(x, source, target, apply)
        vectors = np.moveaxis(source.floats(x, "x"), axis, 0)
        images = self._product(vectors.reshape(source.size, -1), source, target, apply)
        return np.moveaxis(images.reshape(target.size, *vectors.shape[1:]), 0, axis)

    def matvec(self, x: Any) -> Any:
        """A x, for a vector. From SciPy 1.18 on, the shape `(..., n)` is a batch of rows."""
        return self._as_scipy(x, -1, self.domain, self.codomain, self.apply)

    def rmatvec(self, x: Any) -> Any:
        """Aᴴ x, for what `matvec` takes."""
        return self._as_scipy(x, -1, self.codomain, self.domain, self.apply_adjoint)

    def matmat(self, x: Any) -> Any:
        """A x, for a vector or a block of columns."""
        return self._as_scipy(x, -2, self.domain, self.codomain, self.apply)

    def rmatmat(self, x: Any) -> Any:
        """Aᴴ x, for a vector or a block of columns."""
        return self._as_scipy(x, -2, self.codomain, self.domain, self.apply_adjoint)

    _matvec, _rmatvec, _matmat, _rmatmat, __call__ = matvec, rmatvec, matmat, rmatmat, matmat

    def __matmul__(self, other: Any) -> Any:
        if type(other) is not np.ndarray and (issparse(other) or hasattr(other, "matvec")):
            return _algebra().compose(self, other)
        return self._product(other, self.domain, self.codomain, self.apply)

    def __rmatmul__(self, other: Any) -> Any:
        if issparse(other) or hasattr(other, "matvec"):
            return _algebra().compose(other, self)
        if np.ndim(other) == 1:
            return self.T @ other
        return (self.T @ (other.T if hasattr(other, "T") else np.transpose(other))).T

    def __mul__(self, other: Any) -> Any:
        return _algebra().scale(self, _scalar(other)) if _is_scalar(other) else self @ other

    def __rmul__(self, other: Any) -> Any:
        return self * other if _is_scalar(other) else self.__rmatmul__(other)

    dot = __mul__

    def __truediv__(self, other: Any) -> "Operator":
        return self * (1 / _scalar(other))

    def __neg__(self) -> "Operator":
        return self * -1

    def __add__(self, other: Any) -> "Operator":
        return _algebra().add(self, other)

    __radd__ = __add__

    def __sub__(self, other: Any) -> "Operator":
        return _algebra().add(self, other, -1)

    def __rsub__(self, other: Any) -> "Operator":
        return -self + other

    def __pow__(self, power: int) -> "Operator":
        return _algebra().power(self, check_count(power, "the power"))

    def _adjoint(self) -> "Operator":
        return self if self.hermitian else _algebra().Adjoint(self)

    def _transpose(self) -> "Operator":
        return self._adjoint() if self._is_real else _algebra().Conjugate(self._adjoint())

    def __repr__(self) -> str:
        return f"<{self.shape[0]}×{self.shape[1]} {type(self).__name__} of {self.dtype}>"


def _is_scalar(value: Any) -> bool:
    return np.isscalar(value) or getattr(value, "shape", None) == ()


def _scalar(value: Any) -> complex:
    """A Python number, which leaves float32 as it is."""
    if not _is_scalar(value) or np.asarray(value).dtype.kind not in "biufc":
        raise TypeError(f"an operator can be scaled only by a number, not {value!r}")
    number = complex(value)
    if not cmath.isfinite(number):
        raise ValueError(f"an operator can be scaled only by a finite number, not {value}")
    return number if number.imag else number.real


class Composite(Operator):
    """An operator made of others, with their dtype and their limits."""

    def __init__(
        self, codomain: Space, domain: Space, *parts: Operator, scalar: complex = 0
    ) -> None:
        firm = [part.dtype for part in parts if not part.weak_dtype]
        is_complex = isinstance(scalar, complex) or any(part.dtype.kind == "c" for part in parts)
        dtype = np.result_type(*(firm or [np.float64]), 1j if is_complex else 1.0)
        self.single_precision = any(part.single_precision for part in parts)
        super().__init__(codomain, domain, _working_dtype(dtype, dtype, self.single_precision))
        self.trusted = all(part.trusted for part in parts)
        self.weak_dtype = not firm
