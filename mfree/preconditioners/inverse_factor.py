"""The sparse inverse Cholesky factor: FSAI for a sparse matrix, Vecchia's factor for a kernel."""

from typing import Any

import numpy as np
import scipy.sparse

from mfree.backends.cpu import blas, triangular
from mfree.backends.cpu.sparse import CompressedRows
from mfree.backends.cpu.threads import serial_blas, workers_for
from mfree.backends.cpu.triangular import Groups
from mfree.backends.space import Block
from mfree.core.costs import PER_BYTE, PER_CALL
from mfree.core.errors import NotDefiniteError
from mfree.operators.base import Operator
from mfree.operators.terms import Terms

_CHUNK_ENTRIES = 1 << 20


def setup_cost(n: int, size: float, neighbours: float, rank: int = 0) -> float:
    """The cost of building a factor on groups of that size with so many neighbours."""
    order = size + neighbours
    return n / size * (order**2 * (order * 0.42 + 1.1 * (size + rank) + 280) + 1e5)


class InverseFactor(Operator):
    """Applies `P⁻¹ = GᴴG`, with G sparse, triangular in some order, and `G (A − FFᴴ) Gᴴ ≈ I`."""

    hermitian = semidefinite = True

    @serial_blas
    def __init__(
        self, terms: Terms, groups: Groups, dtype: np.dtype, name: str, factor: Block | None = None
    ) -> None:
        n, sizes = terms.space.size, np.diff(groups.starts)
        super().__init__(terms.space, terms.space, dtype)
        owned = groups.owned
        self.links = float(groups.panels[-1] - owned @ (owned + 1) / 2)  # from rows to neighbours
        self.description, self._groups = f"{name} on {round(self.links / n)} neighbours", groups

        double = np.promote_types(dtype, np.float64)
        values, diagonal = np.zeros(groups.panels[-1], double), terms.diagonal_part(double)[:, 0]
        rows = np.empty((n, 0), double) if factor is None else terms.space.as_block(factor, double)
        routines = tuple(
            blas.routine(name, double, library)
            for name, library in (("syrk", "blas"), ("potrf", "lapack"), ("trsm", "blas"))
        )
        workers = min(workers_for(float(sizes @ (sizes + 100.0) ** 2)), len(sizes))
        step = workers * max(1, int(_CHUNK_ENTRIES / np.mean(sizes**2) / workers))
        eps = float(np.finfo(double).eps)
        for first in range(0, len(sizes), step):
            own, bounds = slice(first, first + step), slice(first, first + step + 1)
            chunk = Groups(
                groups.starts[bounds], groups.members, groups.owned[own], groups.panels[bounds]
            )
            offsets = np.concatenate([[0], np.cumsum(sizes[own] ** 2)])
            blocks = np.zeros(offsets[-1], double)
            for scale, part in terms.others:
                part.local().add_blocks(chunk, offsets, scale, blocks)
            chunk, *by_row = self._at_hand(chunk, diagonal, rows)
            arguments = routines, chunk, offsets, blocks, *by_row, eps, values
            if triangular.factor_groups(workers, *arguments):
                raise NotDefiniteError("A has a principal submatrix that is not positive definite")
        self._values = values.astype(dtype, copy=False)

        # Groups overlap, so each writes to places of its own, which this matrix then adds up.
        places = len(groups.members)
        spread = np.ones(places, np.float32), groups.members, np.arange(places + 1, dtype=np.int32)
        self._collect = CompressedRows.of(scipy.sparse.csc_array(spread, (n, places)).tocsr())

    def _at_hand(self, chunk: Groups, diagonal: np.ndarray, rows: np.ndarray) -> tuple[Any, ...]:
        """A chunk of groups, with a diagonal and rows of F that its members index."""
        return chunk, diagonal, rows

    def _apply(self, x: Block, out: Block) -> None:
        parts = np.empty((len(self._groups.members), x.shape[1]), x.dtype)
        workers, values = workers_for(self.cost(x.shape[1])), self._values
        if x.shape[1] == 1:
            triangular.group_products(workers, self._groups, values, x, parts)
        else:
            with serial_blas:
                values = values.astype(x.dtype, copy=False)
                triangular.group_block_products(workers, self._groups, values, x, parts)
        self._collect.multiply(parts, out)

    def cost(self, columns: float) -> float:
        itemsize, places = self.dtype.itemsize, len(self._groups.members)
        panels = self._values.size * max(PER_BYTE * itemsize, columns * itemsize * 0.75)
        return PER_CALL + panels + places * (60 + 40 * columns)

    def logdet(self) -> float:
        starts, _, owned, panels = self._groups
        group = np.repeat(np.arange(len(owned)), owned)
        row = np.arange(len(group)) - (np.cumsum(owned) - owned)[group]
        diagonal = self._values[
            panels[group] + (row + 1) * np.diff(starts)[group] - owned[group] + row
        ]
        return -2 * float(np.log(diagonal.real, dtype=np.float64).sum())

    def sample(
        self, columns: int, dtype: np.dtype, rng: np.random.Generator, *, signs: bool = False
    ) -> Block:
        z = self.domain.random(columns, dtype, rng, signs=signs)
        self.substitute(z)
        return z

    def substitute(self, block: Block) -> None:
        """block = G⁻¹ block, in the groups' own rows."""
        triangular.solve_in_place(self._groups, self._values, block)

    def own_rows(self) -> np.ndarray:
        starts, members, owned, _ = self._groups
        return members[np.arange(owned.sum()) + np.repeat(starts[1:] - np.cumsum(owned), owned)]

    def panel(self, group: int) -> tuple[np.ndarray, np.ndarray]:
        """A group's neighbourhood, and its own rows of G on those columns."""
        starts, members, owned, panels = self._groups
        values = self._values[panels[group] : panels[group + 1]]
        return members[starts[group] : starts[group + 1]], values.reshape(owned[group], -1)

    def __repr__(self) -> str:
        return f"<preconditioner: {self.description}>"
