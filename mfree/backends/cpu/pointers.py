"""Raw pointers for compiled inner loops: no reference counts and no negative-index handling."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic


@intrinsic
def at(typing: Any, source: Any, offset: Any) -> Any:
    """A pointer `offset` elements into an array's memory, or beyond another pointer."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = arguments[0]
        if isinstance(source, types.Array):
            start = context.make_array(source)(context, builder, start).data
        return builder.gep(start, [context.cast(builder, arguments[1], offset, types.intp)])

    return types.CPointer(source.dtype)(source, offset), generate


@intrinsic
def as_words(typing: Any, address: Any) -> Any:
    """An address as a pointer to pointer-sized integers."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], arguments[0].type.as_pointer())

    return types.CPointer(types.intp)(types.intp), generate


@intrinsic
def call(typing: Any, address: Any, values: Any) -> Any:
    """Call the C function at `address` with a tuple of pointers and pointer-sized integers.

    The result is its `int`, if it returns one. A loop that takes a function by address stays in
    the disk cache, whatever the function.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        unpacked = [builder.extract_value(arguments[1], i) for i in range(len(values))]
        prototype = ir.FunctionType(ir.IntType(32), [value.type for value in unpacked])
        return builder.call(builder.inttoptr(arguments[0], prototype.as_pointer()), unpacked)

    return types.int32(address, values), generate
