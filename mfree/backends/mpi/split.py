"""Vectors whose rows are split over the ranks: this rank's `CpuSpace`, plus an all-reduce."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from mfree.backends.cpu.space import CpuSpace
from mfree.backends.draws import fill_rows, first_to_ring
from mfree.backends.mpi.calls import collective_call
from mfree.backends.mpi.team import Team
from mfree.backends.space import SAFE_NORMS, Form, Space


@dataclass(frozen=True)
class Layout:
    """Vectors stacked of parts, each given by how many of its rows each rank holds, in order."""

    team: Team
    parts: tuple[tuple[int, ...], ...]

    def __str__(self) -> str:
        return f"rows split as {', '.join(map(str, self.parts))} over a communicator"


def _on_own_rows(name: str) -> Any:
    def method(self: "SplitSpace", *arguments: Any, **options: Any) -> Any:
        return getattr(self._local, name)(*arguments, **options)

    return method


def _summed(name: str) -> Any:
    def method(self: "SplitSpace", *arguments: Any) -> np.ndarray:
        return self.team.sum(getattr(self._local, name)(*arguments))

    return method


class SplitSpace(Space):
    """A block is the NumPy array of this rank's rows, of which there may be none."""

    place: Layout

    def __init__(self, team: Team, *parts: tuple[int, ...]) -> None:
        super().__init__(sum(map(sum, parts)))
        self.team, self.place = team, Layout(team, parts)
        self.edges = np.cumsum([0, *(count for part in parts for count in part)])
        firsts, ends = (
            edges[team.rank :: team.size] for edges in (self.edges[:-1], self.edges[1:])
        )
        # This rank's rows of each part.
        self.ranges = list(map(slice, firsts.tolist(), ends.tolist()))
        self._local = CpuSpace(int((ends - firsts).sum()))

    @classmethod
    def of_rows(cls, team: Team, count: int) -> "SplitSpace":
        """The space in which each rank holds as many rows as it says."""
        return cls(team, tuple(team.gather(count)))

    @property
    def local(self) -> CpuSpace:
        return self._local

    def together(self) -> AbstractContextManager[Any]:
        return self.team.together()

    def public_call(
        self, arguments: dict[str, Any], options: dict[str, Any]
    ) -> AbstractContextManager[Any]:
        return collective_call(self.team, self._local.size / self.size, arguments, options)

    def adopt(self, values: Any, name: str) -> tuple[np.ndarray, Form]:
        block, form = self._local.adopt(values, f"this rank's part of {name}")
        shape = "(rows,)" if form == "vector" else f"(rows, {block.shape[1]})"
        self.team.agree(**{f"the shape of {name}": shape})
        dtypes = self.team.gather(block.dtype if len(block) else np.float32)
        dtype = np.result_type(*dtypes)
        return block.astype(dtype, copy=False) if len(block) else np.empty(block.shape, dtype), form

    export = _on_own_rows("export")
    export_stack = _on_own_rows("export_stack")
    export_adjoint = _on_own_rows("export_adjoint")
    empty = _on_own_rows("empty")
    zeros = _on_own_rows("zeros")
    basis = _on_own_rows("basis")
    constant = _on_own_rows("constant")
    assign = _on_own_rows("assign")
    as_block = _on_own_rows("as_block")
    as_real = _on_own_rows("as_real")
    take_columns = _on_own_rows("take_columns")
    put_columns = _on_own_rows("put_columns")
    split = _on_own_rows("split")
    combine = _on_own_rows("combine")
    rotate = _on_own_rows("rotate")
    scale = _on_own_rows("scale")
    update = _on_own_rows("update")
    entrywise = _on_own_rows("entrywise")
    row_squares = _on_own_rows("row_squares")
    map = _on_own_rows("map")

    dots = _summed("dots")
    sums = _summed("sums")
    inner = _summed("inner")
    advance = _summed("advance")
    recur = _summed("recur")
    weigh = _summed("weigh")

    def is_basis(self, source: np.ndarray) -> bool:
        return False  # a rank with one row or none could not tell, and all must answer alike

    def joined(self, other: Space) -> Space:
        assert isinstance(other, SplitSpace)
        return SplitSpace(self.team, *self.place.parts, *other.place.parts)

    def random(
        self, columns: int, dtype: np.dtype, rng: np.random.Generator, *, signs: bool = False
    ) -> np.ndarray:
        block, key, top = self.empty(columns, dtype), int(rng.integers(1 << 63)), 0
        for own in self.ranges:
            fill_rows(block[top : top + own.stop - own.start], own.start, key, signs)
            top += own.stop - own.start
        return block

    def _own_rows(self) -> np.ndarray:
        return np.concatenate([np.arange(own.start, own.stop) for own in self.ranges])

    def _find(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of these global rows this rank holds, and where."""
        places, top = np.full(len(rows), -1), 0
        for own in self.ranges:
            is_own = (own.start <= rows) & (rows < own.stop)
            places[is_own] = rows[is_own] - own.start + top
            top += own.stop - own.start
        found = np.flatnonzero(places >= 0)
        return found, places[found]

    def rows(self, source: np.ndarray, rows: np.ndarray) -> np.ndarray:
        found, places = self._find(rows)
        values = np.zeros((len(rows), source.shape[1]), np.promote_types(source.dtype, np.float64))
        values[found] = source[places]
        return self.team.sum(values)

    def put_rows(self, out: np.ndarray, rows: np.ndarray, values: np.ndarray) -> None:
        found, places = self._find(rows)
        out[places] = np.broadcast_to(values, (len(rows), out.shape[1]))[found]

    def add_at(self, out: np.ndarray, rows: np.ndarray, values: Any) -> None:
        found, places = self._find(rows)
        out[places, found] += np.broadcast_to(values, len(rows))[found]

    def sample_rows(self, weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        own = self._own_rows()
        clocks = rng.standard_exponential(self.size)[own]
        places, times = first_to_ring(weights[:, 0].real, clocks, count)
        rows, times = np.hstack(self.team.gather(np.array([own[places], times])))
        return rows[np.argsort(times)[:count]].astype(np.intp)

    def norms(self, source: np.ndarray) -> np.ndarray:
        own = self._local.norms(source)
        norms = np.sqrt(self.team.sum(np.minimum(own, 2 * SAFE_NORMS[1]) ** 2))
        if all(SAFE_NORMS[0] < norm < SAFE_NORMS[1] for norm in norms.tolist()):
            return norms
        with np.errstate(over="ignore"):
            return np.hypot.reduce(self.team.gather(own), axis=0)

    def extremes(self, source: np.ndarray) -> tuple[float, float]:
        own = self._local.extremes(source) if source.size else (np.inf, -np.inf)
        lowest, highest = np.transpose(self.team.gather(own))
        return float(lowest.min()), float(highest.max())

    def centre(self, block: np.ndarray) -> None:
        block -= (self.sums(block) / self.size).astype(block.dtype)
