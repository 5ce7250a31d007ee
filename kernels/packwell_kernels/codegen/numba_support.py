"""Decorators and intrinsics for the loops that numba compiles round the generated kernels.

They give raw memory, atomics and calls by address. Compiled functions take only integers.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, Protocol, TypeVar, cast

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from packwell_kernels.codegen.numba_internals import (
    cgutils,
    compile_c_function,
    global_compiler_lock,
    jit_entry,
    jit_helper,
)
from packwell_kernels.targets import HOST_ARCHITECTURE

Function = TypeVar("Function", bound=Callable[..., Any])
Record = TypeVar("Record")

_WORD = ir.IntType(64)
_INT = ir.IntType(32)

_compilers: list[Callable[[], object]] = []


def native_helper(function: Function) -> Function:
    """Compile `function` for calls from other native functions only."""
    return cast(Function, jit_helper(function))


def native_entry(function: Function) -> Function:
    """Compile `function` for calls from Python, which release the GIL."""
    dispatcher = jit_entry(function)
    _compilers.append(lambda: compiled(dispatcher))
    return cast(Function, dispatcher)


@cache
def compiled(function: Function) -> Function:
    """Compile a `native_entry` of integers now, and return it without numba's type dispatch."""
    dispatcher: Any = function
    return cast(Function, dispatcher.compile((types.int64,) * dispatcher.__code__.co_argcount))


def compile_all() -> None:
    """Compile every entry and task, so that the code cache holds them."""
    for compile_one in _compilers:
        compile_one()


class NativeTask:
    """A task (see runtime/program.py) written in Python for numba."""

    def __init__(self, function: Callable[[int, int, int, int], None]) -> None:
        self._function = function
        self._compiled: Any = None
        _compilers.append(lambda: self.address)

    @property
    def address(self) -> int:
        if self._compiled is None:
            with global_compiler_lock:
                if self._compiled is None:
                    self._compiled = compile_c_function(self._function, arity=4)
        return int(self._compiled.address)


def _primitive(emit: Callable[..., Any]) -> Callable[..., int]:
    """Make a numba intrinsic on integers from `emit(builder, *words)`."""

    def define(_typing: Any, *arguments: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            given = zip(cgutils.unpack_tuple(builder, values[0]), signature.args[0], strict=True)
            words = [context.cast(builder, value, kind, types.int64) for value, kind in given]
            result = emit(builder, *words)
            return result if result is not None and result.type == _WORD else _WORD(0)

        return types.int64(types.StarArgTuple.from_types(arguments)), lower

    return cast(Callable[..., int], intrinsic(define))


def _at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, _WORD.as_pointer())


def _call_named(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def libc(name: str) -> Callable[..., int]:
    """Declare a C library function whose arguments and result fit in integer registers."""
    return _primitive(lambda builder, *words: _call_named(builder, name, _WORD, *words))


@_primitive
def call(builder: Any, address: Any, *words: Any) -> None:
    signature = ir.FunctionType(ir.VoidType(), [_WORD] * len(words))
    builder.call(builder.inttoptr(address, signature.as_pointer()), words)


@_primitive
def load_word(builder: Any, address: Any, index: Any) -> Any:
    """Load the 64-bit word at `index` of a table."""
    return builder.load(builder.gep(_at(builder, address), [index]))


@_primitive
def load_int32(builder: Any, address: Any, index: Any) -> Any:
    table = builder.inttoptr(address, _INT.as_pointer())
    return builder.sext(builder.load(builder.gep(table, [index])), _WORD)


def _overflows(operation: str) -> Callable[..., int]:
    def emit(builder: Any, x: Any, y: Any) -> Any:
        outcome = getattr(builder, f"s{operation}_with_overflow")(x, y)
        return builder.zext(builder.extract_value(outcome, 1), _WORD)

    return _primitive(emit)


sum_overflows, difference_overflows, product_overflows = map(_overflows, ("add", "sub", "mul"))


@_primitive
def trailing_zeros(builder: Any, word: Any) -> Any:
    """Return the position of the lowest bit that is set."""
    return builder.cttz(word, cgutils.false_bit)


@_primitive
def store_word(builder: Any, address: Any, index: Any, word: Any) -> None:
    builder.store(word, builder.gep(_at(builder, address), [index]))


@_primitive
def fill(builder: Any, address: Any, byte: Any, count: Any) -> None:
    cgutils.memset(builder, _at(builder, address), count, builder.trunc(byte, ir.IntType(8)))


@_primitive
def move(builder: Any, address: Any, source: Any, count: Any) -> None:
    cgutils.raw_memcpy(builder, _at(builder, address), _at(builder, source), count, 1)


@_primitive
def stack_words(builder: Any) -> Any:
    """Allocate 32 words in the caller's frame, and return their address."""
    return builder.ptrtoint(cgutils.alloca_once(builder, _WORD, size=32), _WORD)


@_primitive
def atomic_load(builder: Any, address: Any) -> Any:
    return builder.load_atomic(_at(builder, address), "seq_cst", 8)


@_primitive
def atomic_swap(builder: Any, address: Any, word: Any) -> Any:
    return builder.atomic_rmw("xchg", _at(builder, address), word, "seq_cst")


@_primitive
def atomic_add(builder: Any, address: Any, word: Any) -> Any:
    return builder.atomic_rmw("add", _at(builder, address), word, "seq_cst")


@_primitive
def atomic_replace(builder: Any, address: Any, expected: Any, word: Any) -> Any:
    """Compare and swap: store `word` if `expected` is there, and return whether it was."""
    outcome = builder.cmpxchg(_at(builder, address), expected, word, "seq_cst")
    return builder.zext(builder.extract_value(outcome, 1), _WORD)


@_primitive
def pause(builder: Any) -> None:
    """Tell the core that this is a waiting loop."""
    if HOST_ARCHITECTURE == "x86_64":
        _call_named(builder, "llvm.x86.sse2.pause", ir.VoidType())
    else:
        _call_named(builder, "llvm.aarch64.hint", ir.VoidType(), _INT(1))


FLUSH_DENORMALS = {"x86_64": 0x8040, "aarch64": 1 << 24}[HOST_ARCHITECTURE]


@_primitive
def float_mode(builder: Any) -> Any:
    if HOST_ARCHITECTURE == "aarch64":
        return _call_named(builder, "llvm.aarch64.get.fpcr", _WORD)
    mode = cgutils.alloca_once(builder, _INT)
    _call_named(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), mode)
    return builder.zext(builder.load(mode), _WORD)


@_primitive
def set_float_mode(builder: Any, word: Any) -> None:
    if HOST_ARCHITECTURE == "aarch64":
        _call_named(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), word)
    else:
        mode = cgutils.alloca_once_value(builder, builder.trunc(word, _INT))
        _call_named(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), mode)


def _read_record(_typing: Any, fields: Any, address: Any) -> Any:
    count = len(fields.instance_class._fields)
    record = types.NamedUniTuple(types.int64, count, fields.instance_class)

    def lower(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        first = _at(builder, values[1])
        words = [builder.load(builder.gep(first, [_WORD(index)])) for index in range(count)]
        return context.make_tuple(builder, record, words)

    return record(fields, types.int64), lower


def _write_record(_typing: Any, address: Any, record: Any) -> Any:
    def lower(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        for index, word in enumerate(cgutils.unpack_tuple(builder, values[1])):
            builder.store(word, builder.gep(_at(builder, values[0]), [_WORD(index)]))
        return context.get_dummy_value()

    return types.void(types.int64, record), lower


class _RecordReader(Protocol):
    def __call__(self, fields: type[Record], address: int) -> Record: ...


read_record: _RecordReader = intrinsic(_read_record)
"""A NamedTuple of integers, from memory."""

write_record: Callable[[int, tuple[int, ...]], None] = intrinsic(_write_record)
