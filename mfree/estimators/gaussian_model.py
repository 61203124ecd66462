"""The input of `gaussian_likelihood`, and the arithmetic that its two routes share."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mfree.backends.space import Block
from mfree.core.checks import check_finite, check_real
from mfree.core.monitor import Monitor
from mfree.core.results import Gradient, Likelihood
from mfree.estimators.interval import Interval, conclude, goal_for
from mfree.operators.algebra import add, shifted
from mfree.operators.diagonal import DiagonalOperator
from mfree.operators.probes import require_hermitian
from mfree.operators.views import Counted

DOUBLE = np.dtype(np.float64)


@dataclass
class Parts:
    """What either route finds. Arrays over parameters hold the variance, lengthscales and noise."""

    x: Block
    fit: float  # yᵀx, summed over the columns
    fit_error: float  # the squared error of x in A's norm
    rounding: float  # relative, of each sum
    logdet: Interval
    traces: Interval  # tr(A⁻¹ ∂A) for each parameter
    images: list[Block]  # ∂K x for each lengthscale
    solve: Callable[[Block], Block]  # applies A⁻¹, at least roughly
    method: str
    # The diagonal of A⁻¹ and its error, where the noise differs from point to point.
    diagonal: tuple[Block, Block] | None = None
    preconditioner: Any = None


class Model:
    """The checked input, and the arithmetic from either route's parts to the result."""

    def __init__(self, K: Counted, y: Any, noise: Any, monitor: Monitor) -> None:
        self.space = space = K.domain
        given, self._form = space.adopt(y, "y")
        if "c" in (K.dtype.kind, given.dtype.kind):
            raise TypeError("gaussian_likelihood needs a real K and a real y")
        self.sizes, self.count = space.norms(given), given.shape[1]
        check_finite(self.sizes, "y")
        if not self.count:
            raise ValueError("y has no columns")
        require_hermitian(K, monitor)
        self.monitor, self.dtype = monitor, K.working_dtype(given.dtype)
        self.y, self.nonzero = space.copy(given, DOUBLE), np.flatnonzero(self.sizes)
        self.derivatives = K.operator.lengthscale_derivatives()
        self.variance = 1.0 if self.derivatives is None else K.operator.variance
        self.is_noise_shared = np.ndim(noise) == 0
        if self.is_noise_shared:
            level = check_real(noise, "noise", minimum=0)
            self.noise, whole = space.constant(level, DOUBLE), shifted(K.operator, level, space)
        else:
            self.noise = self._levels(noise)
            whole = add(K.operator, DiagonalOperator(space, space.copy(self.noise, self.dtype)))
        self.A = K.replaced(whole)

    def _levels(self, noise: Any) -> Block:
        space = self.space
        levels, _ = space.adopt(noise, "noise")
        check_finite(space.norms(levels), "noise")
        if levels.shape[1] != 1 or levels.dtype.kind == "c" or space.extremes(levels)[0] < 0:
            raise ValueError("noise must be one variance for each point, and none negative")
        return space.copy(levels, DOUBLE)

    def lengthscale_images(self, block: Block) -> Any:
        return [] if self.derivatives is None else self.derivatives.times(block)

    def noise_times(self, block: Block) -> Block:
        out = self.space.empty(block.shape[1], DOUBLE)
        self.space.weigh(self.noise, block, out)
        return out

    def variance_trace(self, noise_trace: Any) -> Any:
        """tr(A⁻¹K) / variance, from tr(A⁻¹ · noise)."""
        return (self.space.size - noise_trace) / self.variance

    def value(self, fit: float, logdet: float) -> float:
        return -(fit + self.count * (logdet + self.space.size * math.log(2 * math.pi))) / 2

    def goal(self, value: float) -> float:
        # The value's zero depends on the units of y, so 0.1% is at least of one for each entry.
        return goal_for(value, self.space.size * self.count, self.monitor)

    def _information(self, images: list[Block], solve: Callable[[Block], Block]) -> np.ndarray:
        """½ (∂ᵢA x)ᵀ A⁻¹ (∂ⱼA x), whose mean over y is Fisher's information."""
        space, count = self.space, self.count
        together = space.empty(len(images) * count, DOUBLE)
        for index, image in enumerate(images):
            space.put_columns(together, index * count + np.arange(count), image)
        with np.errstate(over="ignore"):  # it goes as 1/noise², which a float may not hold
            inner = space.inner(together, solve(together)).reshape(len(images), count, -1, count)
        information = np.einsum("icjc->ij", inner)
        return information / 4 + information.T / 4

    def _shaped(self, numbers: np.ndarray, each_point: Block | None) -> Gradient:
        lengthscale = None
        if self.derivatives is not None:
            lengthscale = numbers[1:-1].reshape(self.derivatives.shape)[()]
        noise = numbers[-1] if each_point is None else self.space.export(each_point, "vector")
        return Gradient(numbers[0], lengthscale, noise)

    def result(self, parts: Parts) -> Likelihood:
        space, x, half = self.space, parts.x, self.count / 2
        signal = self.noise_times(x)
        space.update(signal, -1 / self.variance, self.y, 1 / self.variance)
        images = [signal, *parts.images, x]
        information = self._information(images, parts.solve)
        forms = np.array([space.dots(x, image).sum() / 2 for image in images])
        gradient = forms - half * parts.traces.value
        errors = half * parts.traces.error + np.zeros(len(forms))
        if parts.fit_error:
            # By Cauchy and Schwarz, this bounds what the error of x does to each ½ xᵀ ∂A x.
            errors += np.sqrt(2 * parts.fit_error * np.abs(information.diagonal()))
        sizes = np.abs(forms) + half * np.abs(parts.traces.value)
        sizes[0] += half * space.size / self.variance  # which cancels in the variance's trace
        errors += parts.rounding * sizes
        each_point = each_error = None
        if parts.diagonal is not None:
            each_point, (diagonal, each_error) = space.row_squares(x), parts.diagonal
            space.update(each_point, 0.5, diagonal, -half)
            space.scale(each_error, half)

        logdet = parts.logdet
        value = self.value(parts.fit, logdet.value)
        systematic = half * logdet.systematic + (parts.fit_error + parts.rounding * parts.fit) / 2
        return conclude(
            Interval(value, half * logdet.sampling, systematic, logdet.count),
            self.goal(value),
            parts.method,
            self.monitor,
            Likelihood,
            gradient=self._shaped(gradient, each_point),
            gradient_error=self._shaped(errors, each_error),
            information=information,
            x=space.export(space.as_block(x, self.dtype), self._form),
            preconditioner=parts.preconditioner,
        )
