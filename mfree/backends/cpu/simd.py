"""Packs: a few vector registers that compiled code treats as one number.

LLVM's vectoriser will not keep a block of sums in registers, so the hottest loops say so
themselves. Packs are portable LLVM vectors, which become AVX2, AVX-512 or NEON instructions. They
support `+ - * /` with each other and with scalars; their size is part of their type.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

REGISTER_BYTES = 64 if binding.get_host_cpu_features().get("avx512f") else 32
_INT = ir.IntType(32)
_FUSABLE = ("contract",)


class Pack(types.Type):
    """`count` registers of `lanes` reals each. A complex number fills two adjacent lanes."""

    def __init__(self, dtype: Any, lanes: int, count: int) -> None:
        self.dtype, self.lanes, self.count = dtype, lanes, count
        self.real = getattr(dtype, "underlying_float", dtype)
        self.per_register = lanes * self.real.bitwidth // dtype.bitwidth
        super().__init__(f"Pack({dtype}, {lanes}, {count})")

    @property
    def register(self) -> ir.VectorType:
        element = ir.DoubleType() if self.real.bitwidth == 64 else ir.FloatType()
        return ir.VectorType(element, self.lanes)


@register_model(Pack)
class _PackModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pack: Pack) -> None:
        super().__init__(manager, pack, ir.ArrayType(pack.register, pack.count))


def _shuffle(builder: Any, register: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(register, register, ir.VectorType(_INT, len(order))(order))


def _spread(builder: Any, pack: Pack, scalar: Any) -> Any:
    first_lane = builder.insert_element(pack.register(ir.Undefined), scalar, _INT(0))
    return _shuffle(builder, first_lane, [0] * pack.lanes)


def _split(context: Any, builder: Any, pack: Pack, value: Any, kind: Any) -> list[Any]:
    """The registers of a pack, or of a real scalar repeated to fill one."""
    if isinstance(kind, Pack):
        return [builder.extract_value(value, i) for i in range(pack.count)]
    return [_spread(builder, pack, context.cast(builder, value, kind, pack.real))] * pack.count


def llvm_call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call an LLVM intrinsic that is overloaded on its last argument, a register."""
    register = arguments[-1].type
    bits = 64 if isinstance(register.element, ir.DoubleType) else 32
    prototype = ir.FunctionType(result, [argument.type for argument in arguments])
    full_name = f"llvm.{name}.v{register.count}f{bits}"
    function = cgutils.get_or_insert_function(builder.module, prototype, full_name)
    return builder.call(function, arguments, fastmath=("reassoc",) if "reduce" in name else ())


def packwise(emit: Callable[..., list[Any]]) -> Callable[..., Any]:
    """A code generator from `emit(builder, *operands)`, each operand a list of registers."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pack = signature.return_type
        operands = [
            _split(context, builder, pack, value, kind)
            for value, kind in zip(arguments, signature.args, strict=True)
        ]
        return cgutils.pack_array(builder, emit(builder, *operands))

    return generate


def lanewise(emit: Callable[..., Any]) -> Callable[..., Any]:
    """A code generator that applies `emit(builder, *registers)` to each register of its packs."""
    return packwise(lambda builder, *operands: list(map(partial(emit, builder), *operands)))


def _define_arithmetic(instruction: str, *operators: Any) -> None:
    def result(left: Any, right: Any) -> Pack | None:
        pack, other = (left, right) if isinstance(left, Pack) else (right, left)
        fits = other == pack or isinstance(other, types.Number)
        return pack if isinstance(pack, Pack) and fits else None

    generate = lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=_FUSABLE))
    for function in operators:
        type_callable(function)(lambda context: result)
        for scalar in (types.Float, types.Integer):
            lower_builtin(function, Pack, scalar)(generate)
            lower_builtin(function, scalar, Pack)(generate)
        lower_builtin(function, Pack, Pack)(generate)


_define_arithmetic("fadd", operator.add, operator.iadd)
_define_arithmetic("fsub", operator.sub, operator.isub)
_define_arithmetic("fmul", operator.mul, operator.imul)
_define_arithmetic("fdiv", operator.truediv, operator.itruediv)


@lower_builtin(operator.mul, types.Complex, Pack)
def _complex_times_pack(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    pack = signature.return_type
    scalar = context.cast(builder, arguments[0], signature.args[0], pack.dtype)
    real, imaginary = (_spread(builder, pack, builder.extract_value(scalar, i)) for i in (0, 1))
    imaginary = builder.fmul(imaginary, pack.register([-1.0, 1.0] * pack.per_register))

    def times(register: Any) -> Any:
        swapped = _shuffle(builder, register, [lane ^ 1 for lane in range(pack.lanes)])
        straight = builder.fmul(real, register, flags=_FUSABLE)
        crossed = builder.fmul(imaginary, swapped, flags=_FUSABLE)
        return builder.fadd(straight, crossed, flags=_FUSABLE)

    registers = _split(context, builder, pack, arguments[1], pack)
    return cgutils.pack_array(builder, [times(register) for register in registers])


def _zeros(pack: Pack, *argument_types: Any) -> Any:
    zero = ir.ArrayType(pack.register, pack.count)(None)
    return pack(*argument_types), lambda context, builder, signature, arguments: zero


def _sized(dtype: Any, size: int) -> Pack:
    """The pack that holds `size` bytes of `dtype`."""
    register = min(size, REGISTER_BYTES)
    real = getattr(dtype, "underlying_float", dtype)
    return Pack(dtype, 8 * register // real.bitwidth, size // register)


@intrinsic(prefer_literal=True)
def zero_registers(typing: Any, source: Any, count: Any) -> Any:
    """Zeros of a pointer's or an array's dtype, in a constant number of full registers."""
    return _zeros(_sized(source.dtype, count.literal_value * REGISTER_BYTES), source, count)


@intrinsic(prefer_literal=True)
def zero_elements(typing: Any, source: Any, count: Any) -> Any:
    """A constant number of zeros, a power of two, of a pointer's or an array's dtype."""
    size = count.literal_value * source.dtype.bitwidth // 8
    return _zeros(_sized(source.dtype, size), source, count)


@intrinsic(prefer_literal=True)
def zero_doubles(typing: Any, count: Any) -> Any:
    """A constant number of zeros, a power of two, in float64."""
    return _zeros(_sized(types.float64, 8 * count.literal_value), count)


@intrinsic
def width(typing: Any, pack: Any) -> Any:
    """How many numbers a pack holds."""
    size = pack.count * pack.per_register
    return types.intp(pack), lambda context, *unused: context.get_constant(types.intp, size)


def _addresses(builder: Any, pack: Pack, pointer: Any, stride: Any = None) -> list[Any]:
    stride = stride or ir.IntType(64)(pack.per_register)
    offsets = [builder.mul(stride, stride.type(i)) for i in range(pack.count)]
    return [builder.bitcast(builder.gep(pointer, [i]), pack.register.as_pointer()) for i in offsets]


def _generate_load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    pack, stored = signature.return_type, signature.args[1].dtype
    as_stored = Pack(stored, pack.lanes, pack.count)
    registers = [builder.load(a, align=1) for a in _addresses(builder, as_stored, *arguments[1:])]
    if stored != pack.dtype:
        registers = [builder.fpext(register, pack.register) for register in registers]
    return cgutils.pack_array(builder, registers)


@intrinsic
def load(typing: Any, like: Any, pointer: Any) -> Any:
    """A pack of the size of `like`, from consecutive memory of its precision or less."""
    return like(like, pointer), _generate_load


def _indexed(
    context: Any, builder: Any, pack: Pack, kind: Any, base: Any, indices: Any
) -> list[Any]:
    """A pointer for each lane, from a pointer to unsigned indices of that kind."""
    loaded = [builder.load(builder.gep(indices, [_INT(i)])) for i in range(pack.count * pack.lanes)]
    return [builder.gep(base, [context.cast(builder, i, kind.dtype, types.uintp)]) for i in loaded]


def _lanes(builder: Any, pack: Pack, value: Any) -> list[Any]:
    registers = [builder.extract_value(value, i) for i in range(pack.count)]
    return [builder.extract_element(r, _INT(i)) for r in registers for i in range(pack.lanes)]


@intrinsic
def gather(typing: Any, like: Any, source: Any, indices: Any) -> Any:
    """A real pack of the size of `like`, of `source[indices[0]]`, `source[indices[1]]` and so on.

    It loads one by one, which is faster than the processors' own gathers.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        registers = [Pack(source.dtype, like.lanes, 1).register(ir.Undefined)] * like.count
        for i, place in enumerate(_indexed(context, builder, like, indices, *arguments[1:])):
            own, lane = divmod(i, like.lanes)
            registers[own] = builder.insert_element(registers[own], builder.load(place), _INT(lane))
        return cgutils.pack_array(builder, [builder.fpext(r, like.register) for r in registers])

    return like(like, source, indices), generate


@intrinsic
def load_rows(typing: Any, like: Any, pointer: Any, stride: Any) -> Any:
    """A pack whose registers come from places `stride` elements apart."""
    return like(like, pointer, types.int64), _generate_load


@intrinsic
def store(typing: Any, pack: Any, pointer: Any) -> Any:
    """Write a pack to consecutive memory."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        for i, address in enumerate(_addresses(builder, pack, arguments[1])):
            builder.store(builder.extract_value(arguments[0], i), address, align=1)
        return context.get_dummy_value()

    return types.none(pack, pointer), generate


@intrinsic
def scatter(typing: Any, pack: Any, target: Any, indices: Any) -> Any:
    """Write a real pack to `target[indices[0]]`, `target[indices[1]]` and so on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        places = _indexed(context, builder, pack, indices, *arguments[1:])
        for place, value in zip(places, _lanes(builder, pack, arguments[0]), strict=True):
            builder.store(context.cast(builder, value, pack.real, target.dtype), place)
        return context.get_dummy_value()

    return types.none(pack, target, indices), generate


@intrinsic
def add_row_sums(typing: Any, pack: Any, pointer: Any) -> Any:
    """Add the sum of register i's lanes to `pointer[i]`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        for i, register in enumerate(_split(context, builder, pack, arguments[0], pack)):
            address = builder.gep(arguments[1], [_INT(i)])
            old = builder.load(address)
            builder.store(
                llvm_call(builder, "vector.reduce.fadd", old.type, old, register), address
            )
        return context.get_dummy_value()

    return types.none(pack, pointer), generate


@intrinsic
def lane_sum(typing: Any, pack: Any) -> Any:
    """The sum of a real pack, always in the same order."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        terms = _lanes(builder, pack, arguments[0])
        while half := len(terms) // 2:
            terms = [
                builder.fadd(a, b, flags=("nsz",))
                for a, b in zip(terms[:half], terms[half:], strict=True)
            ]
        return terms[0]

    return pack.real(pack), generate


@intrinsic
def any_below(typing: Any, pack: Any, limit: Any) -> Any:
    """Whether any lane is below a scalar, or NaN."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bound = _split(context, builder, pack, arguments[1], limit)[0]
        found = ir.VectorType(ir.IntType(1), pack.lanes)(None)
        for register in _split(context, builder, pack, arguments[0], pack):
            found = builder.or_(found, builder.fcmp_unordered("<", register, bound))
        bits = builder.bitcast(found, ir.IntType(pack.lanes))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(pack, limit), generate
