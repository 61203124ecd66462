"""The unit in which work is counted: one float64 flop of a large matrix product.

Costs are counted and never timed, so that the same call makes the same choice.
"""

# Processors do about this many such flops in the time that they stream one byte.
PER_BYTE = 3.0
# One trip from Python into a compiled loop or a small NumPy call.
PER_CALL = 1e5


def matmul_cost(rows: int, depth: int, columns: float, itemsize: int) -> float:
    """The cost of `(rows × depth) @ (depth × columns)`: its flops, or else its traffic."""
    traffic = PER_BYTE * itemsize * (rows * depth + (rows + depth) * columns)
    return max(rows * depth * columns * itemsize / 4, traffic)


def decomposition_cost(order: float) -> float:
    """Of all eigenpairs of a Hermitian matrix."""
    return order**2 * (5000 + 10 * order)
