"""Masked loads and stores for kernel generators, emulated on targets where masks are slow."""

from packwell_kernels.codegen.builder import FunctionBuilder
from packwell_kernels.codegen.types import I32
from packwell_kernels.codegen.values import Pointer, Value


def load_first(code: FunctionBuilder, source: Pointer, count: Value, lanes: int) -> Value:
    """Load `count` lanes and zero the rest, touching no memory beyond them."""
    zero = code.constant(source.element * lanes, 0)
    if code.target.masked_stores:
        name, alignment = f"llvm.masked.load.{zero.type.suffix}.p0", code.constant(I32, 1)
        return code.intrinsic(name, zero.type, source, alignment, _mask(count, lanes), zero)
    room = code.stack(source.element, lanes)
    room.store(zero)
    _copy(code, room, source, count, lanes)
    return room.load(lanes)


def store_first(code: FunctionBuilder, result: Pointer, count: Value, value: Value) -> None:
    """Store the first `count` lanes, touching no memory beyond them."""
    lanes = value.type.lanes
    if code.target.masked_stores:
        name, alignment = f"llvm.masked.store.{value.type.suffix}.p0", code.constant(I32, 1)
        code.effect(name, value, result, alignment, _mask(count, lanes))
    else:
        room = code.stack(result.element, lanes)
        room.store(value)
        _copy(code, result, room, count, lanes)


def _mask(count: Value, lanes: int) -> Value:
    return count.emitter.constant(I32 * lanes, range(lanes)) < count


def _copy(code: FunctionBuilder, result: Pointer, source: Pointer, count: Value, size: int) -> None:
    """Copy 1 to 2 * size elements as two overlapping pieces, of the largest size that fits."""
    with code.either(count >= size) as (fits, too_long):
        with fits:
            result.store(source.load(size))
            (result + (count - size)).store((source + (count - size)).load(size))
        with too_long:
            if size > 1:
                _copy(code, result, source, count, size // 2)
