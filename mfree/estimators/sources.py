"""What probes see of a matrix B, which is either an operator or a function of one."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from mfree.backends.space import Block, Space
from mfree.estimators.lanczos_run import LanczosRun, Rule
from mfree.estimators.problem import Problem
from mfree.operators.base import Operator

_WATCHED = 3


class Sample(NamedTuple):
    """Of a block of probes z. Arrays have B's own axes, after the one for the columns."""

    forms: np.ndarray  # zᴴBz
    systematic: Any  # the error of their mean
    magnitude: Any  # about the sum of B's singular values, or less
    directions: Callable[[Any], Block]  # in which to deflate, for one index into B's own axes
    # The rest is about B less its mean eigenvalue, whose part of the trace probes find exactly.
    ranks: Any  # (Σσ²)² / Σσ⁴
    spectrum: tuple[Any, Any] | None  # ‖B‖_F and σ₁, where they are known


class Source(Protocol):
    depth: int  # the products that a column last took
    image_price: float  # what its image costs on top of that, in the same unit

    def sample(self, block: Block, allowed: Callable[[Any], Any], is_random: bool) -> Sample:
        """`allowed` says how far off a mean form of a given value may be."""


def forms(space: Space, block: Block, images: Block) -> np.ndarray:
    """zᴴy for each column, with its imaginary part."""
    real = space.dots(block, images)
    if block.dtype.kind != "c":
        return real
    turned = space.copy(block)
    space.scale(turned, 1j)
    return real + 1j * space.dots(turned, images)


def size_and_rank(space: Space, centred: Block) -> tuple[float, float]:
    """‖B‖_F and (Σσ²)² / Σσ⁴, from probes' images, which are overwritten.

    Two images have a mean squared product of Σσ⁴.
    """
    count = centred.shape[1]
    size = float(np.hypot.reduce(space.norms(centred))) / math.sqrt(count)
    if not math.isfinite(size):
        raise ValueError(f"products with A overflow {centred.dtype}; scale A down")
    if size == 0 or count < 2:
        return size, space.size
    space.scale(centred, 1 / size)
    overlaps = np.abs(space.inner(centred, centred)[np.triu_indices(count, 1)]) ** 2
    return size, 1 / max(overlaps.mean(), 1 / space.size)


def less_multiple(space: Space, images: Block, factor: Any, block: Block) -> Block:
    """The images under B − factor · I, as a new block."""
    centred = space.copy(images)
    space.update(centred, 1, block, -factor)
    return centred


def outlying(space: Space, block: Block, images: Block) -> Block:
    """The images under B less its bulk eigenvalue, which point along the others' vectors."""
    compressed = np.linalg.pinv(space.inner(block, block)) @ space.inner(block, images)
    return less_multiple(space, images, np.median(np.linalg.eigvals(compressed).real), block)


class Products:
    """B is an operator."""

    depth, image_price = 1, 0.0

    def __init__(self, A: Operator) -> None:
        self.A = A
        self.latest: tuple[Block, ...] = ()  # a block and its images

    def sample(self, block: Block, allowed: Callable[[Any], Any], is_random: bool) -> Sample:
        space, images = self.A.domain, self.A.times(block)
        self.latest = block, images
        found = forms(space, block, images)
        mean = found.sum() / space.dots(block, block).sum()
        size, rank = size_and_rank(space, less_multiple(space, images, mean, block))
        magnitude = (
            max(size * math.sqrt(rank), np.abs(found).mean()) if is_random else size + abs(mean)
        )
        rounding = 8 * float(np.finfo(block.dtype).eps) * magnitude
        return Sample(
            found, rounding, magnitude, lambda index: outlying(space, block, images), rank, None
        )


class Quadratures:
    """B is f(A), and each column has a Lanczos run."""

    image_price = 1.0

    def __init__(self, problem: Problem) -> None:
        self.problem, self.depth = problem, 8  # until a run has shown better

    def describe(self) -> str:
        return f"Lanczos quadrature of depth {self.depth}"

    def images(
        self, block: Block, allowed: Callable[[np.ndarray], Any]
    ) -> tuple[Block, np.ndarray]:
        """B times a block, and each column's error. `allowed` gives that for the images' norms."""
        monitor = self.problem.monitor
        before, run = monitor.products, LanczosRun(self.problem, block, keeps_basis=True)
        errors, images = run.settle_images(allowed), run.images()
        self.depth = math.ceil((monitor.products - before) / block.shape[1])
        return images, errors

    def sample(self, block: Block, allowed: Callable[[Any], Any], is_random: bool) -> Sample:
        run = LanczosRun(self.problem, block)
        # Random columns are all alike, so a few can speak for the others.
        watched = range(min(run.columns, _WATCHED) if is_random else run.columns)
        systematic = run.settle_forms(watched, allowed)
        self.depth, squares = run.depth, run.lengths**2
        rules = [run.rule(j) for j in range(run.columns)]

        def over_columns(of: Callable[[Rule], np.ndarray]) -> np.ndarray:
            return np.array(
                [s * rule.mean(of(rule)) for s, rule in zip(squares, rules, strict=True)]
            )

        found = over_columns(lambda rule: rule.values)
        mean = found.sum(axis=0) / squares.sum()
        # A node counts as an eigenvalue if it has a fair part of the weight that one would have.
        reach = np.max([
            np.abs(rule.values[rule.weights * self.problem.A.shape[0] > 1e-3] - mean).max(axis=0)
            for rule in rules
        ], axis=0)  # fmt: skip
        unit = np.where(reach > 0, reach, 1.0)
        second, fourth = (
            over_columns(lambda rule: np.abs((rule.values - mean) / unit) ** power).mean(axis=0)  # noqa: B023
            for power in (2, 4)
        )

        def directions(index: Any) -> Block:
            def own(rule: Rule) -> np.ndarray:
                values = (rule.values / unit)[:, *index]
                return values if block.dtype.kind == "c" else values.real + values.imag

            return outlying(self.problem.A.domain, block, run.images(own))

        magnitude = over_columns(lambda rule: np.abs(rule.values)).mean(axis=0)
        ranks = np.maximum(second**2 / np.maximum(fourth, 1e-300), 1)
        return Sample(
            found, systematic, magnitude, directions, ranks, (np.sqrt(second) * unit, reach)
        )
