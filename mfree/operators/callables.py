"""Operators given as functions: plain Python, Numba-jitted, or another library's operator."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from mfree.backends.array_api.device_space import DeviceSpace
from mfree.backends.array_api.devices import Device
from mfree.backends.cpu import jitted
from mfree.backends.cpu.space import CpuSpace
from mfree.backends.cpu.threads import release_blas, serial_blas, workers_for
from mfree.backends.cpu.vectors import is_finite
from mfree.backends.space import Block, Space
from mfree.core.checks import as_floats
from mfree.core.costs import PER_CALL, matmul_cost
from mfree.operators.agreement import disagreement
from mfree.operators.base import Operator, real_dtype

# Fewer columns than this do not repay compiling a loop around a jitted function.
_JITTED_FROM = 4
# Columns for each thread between two returns to Python, where Ctrl-C is seen.
_BATCH = 8


@dataclass(frozen=True)
class Function:
    """A user's product with one vector, perhaps one with many, and how they are called."""

    one: Callable[..., Any] | None
    many: Callable[..., Any] | None
    args: tuple[Any, ...]
    writes_out: bool
    floats: Callable[[Any, str], Any] = as_floats  # takes in what it returns

    @cached_property
    def name(self) -> str:
        function = self.one or self.many
        return f"the operator's function {getattr(function, '__name__', type(function).__name__)}"

    @cached_property
    def is_jitted(self) -> bool:
        return self.one is not None and jitted.runs_in_parallel_loops(self.one)

    def first_call(self, x: np.ndarray) -> np.ndarray:
        """The product with one vector, of a shape and a dtype that are not yet known."""
        function, x = (self.one, x) if self.one else (self.many, x[..., None])
        assert function is not None
        release_blas()
        result = self._numbers(function(x, *self.args))
        return result if self.one or result.ndim < 2 else result[..., 0]

    def _numbers(self, result: Any) -> np.ndarray:
        if result is None:
            raise TypeError(f"{self.name} returned None; pass out=True if it writes to a buffer")
        return self.floats(result, f"what {self.name} returned")

    def call(self, function: Any, x: np.ndarray, out: np.ndarray) -> None:
        """One call. `x` is the function's to keep or overwrite, and its result is copied."""
        if self.writes_out:
            out[...] = 0
            function(x, out, *self.args)
            return
        result = self._numbers(function(x, *self.args))
        if result.shape == out.shape and result.dtype == out.dtype:
            out[...] = result
            return
        is_transposed = function is self.many and result.shape[-1:] != out.shape[-1:]
        shape, expected = tuple(result.shape), tuple(out.shape)
        if math.prod(shape) != math.prod(expected) or (is_transposed and expected[-1] > 1):
            raise ValueError(f"{self.name} returned shape {shape}, not {expected}")
        if _is_complex(result) and not _is_complex(out):
            raise TypeError(f"{self.name} returned complex values, but its dtype is {out.dtype}")
        out[...] = result.reshape(out.shape)


def _is_complex(array: Any) -> bool:
    return "complex" in str(array.dtype)  # PyTorch's dtypes have no `kind`


def _shape(space: Space) -> tuple[int, ...]:
    return space.dims or (space.size,)


class CallableOperator(Operator):
    trusted = False
    any_layout = True

    def __init__(
        self,
        codomain: Space,
        domain: Space,
        dtype: np.dtype,
        forward: Function,
        backward: Function | None,
        *,
        cost: float | None,
        threadsafe: bool = False,
    ) -> None:
        super().__init__(codomain, domain, dtype)
        self.single_precision = real_dtype(dtype) == np.float32
        self._forward, self._backward, self._threadsafe = forward, backward, threadsafe
        # Unless told otherwise, assume the worst likely case: a dense matrix of moderate width.
        assumed = matmul_cost(codomain.size, min(domain.size, 4096), 1, 8)
        self._cost = assumed if cost is None else cost
        self._compared: set[str] = set()

    def cost(self, columns: float) -> float:
        if self._forward.many:
            return PER_CALL + self._cost * (1 + (columns - 1) / 8)
        if self._forward.is_jitted or self._threadsafe:
            return PER_CALL + self._cost * (1 + (columns - 1) / 2)
        return (PER_CALL + self._cost) * columns

    def _apply(self, x: np.ndarray, out: np.ndarray) -> None:
        self._run(self._forward, self.domain, self.codomain, x, out)
        self._compare_once("matmat", self._forward, self.domain, self.codomain, x, out)

    def _apply_adjoint(self, x: np.ndarray, out: np.ndarray) -> None:
        if self._backward is None:
            raise TypeError(
                f"the adjoint of {self._forward.name} is needed: give asoperator its rmatvec=, "
                "or hermitian=True if it is its own adjoint"
            )
        self._run(self._backward, self.codomain, self.domain, x, out)
        self._compare_once("rmatmat", self._backward, self.codomain, self.domain, x, out)

    def _compare_once(
        self, name: str, function: Function, source: Space, target: Space, x: Block, out: Block
    ) -> None:
        """Check the first product with a block by one with a mixture of its columns."""
        if not (function.many and function.one) or x.shape[1] < 2 or name in self._compared:
            return

        def times(function: Function, block: Block) -> Block:
            images = target.empty(block.shape[1], block.dtype)
            self._run(function, source, target, block, images)
            return images

        singly, together = partial(times, replace(function, many=None)), partial(times, function)
        if gap := disagreement(singly, together, source, target, self.dtype, x, out):
            raise ValueError(
                f"{name} does not agree with {function.name}: on random vectors they differ "
                f"by {gap:.1e} of their size"
            )
        self._compared.add(name)

    def _run(
        self, function: Function, source: Space, target: Space, x: np.ndarray, out: np.ndarray
    ) -> None:
        is_direct = out.dtype == self.dtype and out.flags.f_contiguous
        images = out if is_direct else target.basis(x.shape[1], self.dtype)
        if x.shape[1] == 1 and function.one:
            release_blas()
            vector = x.astype(self.dtype).reshape(_shape(source))
            function.call(function.one, vector, images.reshape(_shape(target)))
        else:
            self._run_many(function, source, x, images.T.reshape(-1, *_shape(target)))
        if not is_finite(images) and is_finite(x):
            raise ValueError(f"{function.name} returned NaN or infinity")
        if not is_direct:
            target.assign(out, images)

    def _run_many(self, function: Function, source: Space, x: np.ndarray, outs: np.ndarray) -> None:
        """Fill each `outs[j]`. The function gets copies, each of them contiguous."""
        columns, shape = x.shape[1], _shape(source)
        workers = min(workers_for(self._cost * columns), columns)
        pending: Any = range(columns)
        if function.is_jitted and columns >= _JITTED_FROM and not function.many:
            vectors = x
            if not (source.is_basis(x) and x.dtype == self.dtype):
                source.assign(vectors := source.basis(columns, self.dtype), x)
            xs, step, pending = vectors.T.reshape(-1, *shape), _BATCH * workers, []
            for start in range(0, columns, step):
                batch = function.args, xs[start : start + step], outs[start : start + step]
                with serial_blas:
                    left = jitted.call_on_rows(workers, function.one, *batch, function.writes_out)
                pending.extend(start + left)

        def call_on_column(j: int) -> None:
            function.call(function.one, x[:, j].astype(self.dtype).reshape(shape), outs[j])

        if self._threadsafe and not function.many:
            with serial_blas, ThreadPoolExecutor(workers) as pool:
                list(pool.map(call_on_column, pending))
            return
        release_blas()
        if function.many:
            stacked = np.moveaxis(x.T.astype(self.dtype, "C").reshape(-1, *shape), 0, -1)
            function.call(function.many, stacked, np.moveaxis(outs, 0, -1))
        else:
            for j in pending:
                call_on_column(j)
                if not is_finite(outs[j]) and is_finite(x):
                    return  # for the caller to raise at once


class PlacedCallable(CallableOperator):
    """Functions of a device's arrays, or of each rank's rows. They are called one at a time."""

    any_layout = False

    def _run(self, function: Function, source: Space, target: Space, x: Block, out: Block) -> None:
        columns, function = x.shape[1], replace(function, floats=target.floats)
        images = target.basis(columns, self.dtype)
        release_blas()
        # Each call is a scope: the next may communicate, and would wait for a rank that has failed.
        if function.many and (columns > 1 or not function.one):
            source.assign(vectors := source.basis(columns, self.dtype), x)
            arrays = source.export(vectors, "images"), target.export(images, "images")
            with source.together():
                function.call(function.many, *arrays)
        else:
            for j in range(columns):
                vector = source.export(source.copy(x[:, j : j + 1], self.dtype), "image")
                with source.together():
                    function.call(
                        function.one, vector, target.export(images[:, j : j + 1], "image")
                    )
        if not np.isfinite(target.norms(images)).all() and np.isfinite(source.norms(x)).all():
            raise ValueError(f"{function.name} returned NaN or infinity")
        target.assign(out, images)


def from_functions(
    forward: Function,
    backward: Function | None,
    *,
    shape: tuple[int, ...] | None,
    dims: tuple[int, ...] | None,
    dtype: np.dtype | None,
    like: np.dtype,
    cost: float | None = None,
    threadsafe: bool = False,
    device: Device | None = None,
) -> CallableOperator:
    """The operator, after one trial call if its dtype or the shape of its results is unknown."""
    space_of: Any = CpuSpace if device is None else partial(DeviceSpace, device)
    domain = space_of(shape[1] if shape else int(np.prod(dims or ())), dims)
    rows = shape[0] if shape else domain.size
    image_dims = dims if rows == domain.size else None
    needs_trial = not forward.writes_out and (dtype is None or dims is not None)
    if needs_trial:
        trial = domain.export(domain.random(1, dtype or like, np.random.default_rng(0)), "image")
        result = (forward if device is None else replace(forward, floats=device.floats)).first_call(
            trial
        )
        size = math.prod(returned := tuple(result.shape))
        if size == 0 or (shape and size != rows):
            raise ValueError(f"{forward.name} returned shape {returned}, not ({rows},)")
        rows, image_dims = size, returned if dims else None
        like = result.dtype if device is None else device.numpy_dtype(result)
    codomain = space_of(rows, image_dims)
    operator = (CallableOperator if device is None else PlacedCallable)(
        codomain, domain, dtype or like, forward, backward, cost=cost, threadsafe=threadsafe
    )
    operator.first_calls = int(needs_trial)
    return operator
