"""Loads and stores of the first lanes of a vector, which touch no memory beyond them."""

from packwell_kernels.codegen.values import I32, Pointer, Value


def load_first(source: Pointer, count: Value, lanes: int) -> Value:
    code, zero = source.code, source.code.constant(source.element * lanes, 0)
    if code.target.masked_stores:
        name, alignment = f"llvm.masked.load.{zero.type.suffix}.p0", code.constant(I32, 1)
        return code.intrinsic(name, zero.type, source, alignment, _mask(count, lanes), zero)
    room = code.stack(source.element, lanes)
    room.store(zero)
    _copy(room, source, count, lanes)
    return room.load(lanes)


def store_first(result: Pointer, count: Value, value: Value) -> None:
    code, lanes = result.code, value.type.lanes
    if code.target.masked_stores:
        name, alignment = f"llvm.masked.store.{value.type.suffix}.p0", code.constant(I32, 1)
        code.effect(name, value, result, alignment, _mask(count, lanes))
    else:
        room = code.stack(result.element, lanes)
        room.store(value)
        _copy(result, room, count, lanes)


def _mask(count: Value, lanes: int) -> Value:
    return count.code.constant(I32 * lanes, range(lanes)) < count


def _copy(result: Pointer, source: Pointer, count: Value, size: int) -> None:
    """Copy 1 to 2 * size elements as two overlapping pieces, of the largest size that fits."""
    with result.code.either(count >= size) as (fits, too_long):
        with fits:
            result.store(source.load(size))
            (result + (count - size)).store((source + (count - size)).load(size))
        with too_long:
            if size > 1:
                _copy(result, source, count, size // 2)
