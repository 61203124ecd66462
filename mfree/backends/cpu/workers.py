"""Calling one compiled function once for each worker, in turn or on threads.

The arguments are put in a frame on the stack, and the function is wrapped as a C function
`task(frame, worker)`. So `pool`'s threads, compiled once, can run every loop.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_WORD, _REAL = cgutils.intp_t, ir.DoubleType()
_TASK = ir.FunctionType(ir.VoidType(), [_WORD, _WORD])
_BOARD = ir.FunctionType(ir.VoidType(), [_WORD] * 4).as_pointer().as_pointer()
# The fields of a frame.
_WORKERS, _ARGUMENTS, _RESULTS, _FAILED = range(4)


def _define_task(context: Any, module: Any, compiled: Any, frame_type: Any) -> Any:
    task = ir.Function(module, _TASK, module.get_unique_name("task"))
    task.linkage = "internal"
    task.attributes.add("noinline")  # or the function would be compiled for both of its callers
    builder, worker = ir.IRBuilder(task.append_basic_block()), task.args[1]
    frame = builder.inttoptr(task.args[0], frame_type.as_pointer())
    fields = [cgutils.gep_inbounds(builder, frame, 0, field) for field in range(4)]
    given = cgutils.unpack_tuple(builder, builder.load(fields[_ARGUMENTS]))
    arguments = [worker, builder.load(fields[_WORKERS]), *given]

    signature = compiled.signature
    context.add_linking_libs([compiled.library])
    status, value = context.call_internal_no_propagate(
        builder, compiled.fndesc, signature, arguments
    )
    with cgutils.if_unlikely(builder, status.is_error):
        builder.store(cgutils.true_byte, fields[_FAILED])
    if signature.return_type == types.none:
        value = _REAL(0)
    else:
        value = context.cast(builder, value, signature.return_type, types.float64)
    builder.store(value, builder.gep(builder.load(fields[_RESULTS]), [worker]))
    builder.ret_void()
    return task


@intrinsic
def for_each_worker(typing: Any, function: Any, board: Any, workers: Any, arguments: Any) -> Any:
    """Σ function(worker, workers, *arguments), in the order of the workers. None counts as 0.

    `board` is 0 for this thread alone. Or else the first word there is the address of a C function
    of (board, task, frame, workers).
    """
    call = typing.resolve_function_type(function, (types.intp, types.intp, *arguments), {})

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _, address, count, given = values
        results = builder.alloca(_REAL, count)
        contents = cgutils.make_anonymous_struct(
            builder, [count, given, results, cgutils.false_byte]
        )
        frame = cgutils.alloca_once_value(builder, contents)
        compiled = function.dispatcher.overloads[call.args]
        task = _define_task(context, builder.module, compiled, contents.type)

        place = builder.ptrtoint(frame, _WORD)
        with builder.if_else(cgutils.is_null(builder, address)) as (in_turn, launched):
            with in_turn, cgutils.for_range(builder, count) as loop:
                builder.call(task, [place, loop.index])
            with launched:
                launch = builder.load(builder.inttoptr(address, _BOARD))
                builder.call(launch, [address, builder.ptrtoint(task, _WORD), place, count])

        failed = builder.load(cgutils.gep_inbounds(builder, frame, 0, _FAILED))
        with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, failed)):
            message = "a compiled loop raised an exception, most likely for want of memory"
            context.call_conv.return_user_exc(builder, RuntimeError, (message,))
        total = cgutils.alloca_once_value(builder, _REAL(0))
        with cgutils.for_range(builder, count) as loop:
            own = builder.load(builder.gep(results, [loop.index]))
            builder.store(builder.fadd(builder.load(total), own), total)
        return builder.load(total)

    return types.float64(function, types.intp, types.intp, arguments), generate
