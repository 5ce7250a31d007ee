"""Runs the IR of any target on this CPU, with its own instructions computed as their manuals say.

Each calls back into NumPy. Those of the matrix unit check their tiles' shapes as the CPU would.
"""

import ctypes
from dataclasses import dataclass, fields, replace

import ml_dtypes
import numpy as np
from llvmlite import ir

from packwell_kernels.codegen import compiler
from packwell_kernels.codegen.types import I64, U8
from packwell_kernels.codegen.values import Emitter, Pointer, Value
from packwell_kernels.targets import TARGETS, Target, runnable_targets

_VECTOR_INSTRUCTIONS = {
    "llvm.x86.avx2.pmadd.ub.sw": "vpmaddubsw",
    "llvm.x86.avx512.pmaddubs.w.512": "vpmaddubsw",
    "llvm.x86.avx2.pmadd.wd": "vpmaddwd",
    "llvm.x86.avx512.pmaddw.d.512": "vpmaddwd",
    "llvm.x86.avx512.vpdpbusd.512": "vpdpbusd",
    "llvm.x86.avx512bf16.dpbf16ps.512": "vdpbf16ps",
    "llvm.aarch64.neon.sdot.v4i32.v16i8": "sdot",
}


@dataclass(frozen=True)
class _Emulated(Target):
    real: str = ""
    has_amx = property(lambda self: TARGETS[self.real].has_amx)
    has_bf16 = property(lambda self: TARGETS[self.real].has_bf16)
    has_amx_bf16 = property(lambda self: TARGETS[self.real].has_amx_bf16)


def emulate(name, monkeypatch):
    """Makes an emulation of this target the current one, and returns its list of faults."""
    row, host = TARGETS[name], runnable_targets()[0]
    target = replace(
        _Emulated(**{field.name: getattr(row, field.name) for field in fields(row)}, real=name),
        name=f"{name}-emulated",
        extends="",
        **{own: getattr(host, own) for own in ("architecture", "cpu", "features", "converts_f16")},
    )
    intrinsic, effect = Emitter.intrinsic, Emitter.effect

    def call_back(code, instruction, arguments):
        words = [each.address if isinstance(each, Pointer) else each.to(I64) for each in arguments]
        words += [code.constant(I64, 0)] * (3 - len(words))
        words.insert(0, code.constant(I64, _INSTRUCTIONS.index(instruction)))
        address = I64.llvm(ctypes.cast(_emulate_instruction, ctypes.c_void_p).value)
        signature = ir.FunctionType(ir.VoidType(), [I64.llvm] * 4)
        function = code.builder.inttoptr(address, signature.as_pointer())
        code.builder.call(function, [word.raw for word in words])

    def emulated_intrinsic(code, name, result, *arguments):
        if name not in _VECTOR_INSTRUCTIONS:
            return intrinsic(code, name, result, *arguments)
        registers = vars(code).setdefault("registers", code.stack(U8, 3 * 64))
        for number, vector in enumerate(arguments):
            registers[64 * number] = vector.view(U8)
        width = code.constant(I64, result.lanes * result.size)
        call_back(code, _VECTOR_INSTRUCTIONS[name], [registers, width])
        return registers.view(result * 1).load(result.lanes)

    def emulated_effect(code, name, *arguments):
        if name.startswith("llvm.x86."):
            return call_back(code, name.removeprefix("llvm.x86."), arguments)
        return effect(code, name, *arguments)

    monkeypatch.setattr(Emitter, "intrinsic", emulated_intrinsic)
    monkeypatch.setattr(Emitter, "effect", emulated_effect)
    monkeypatch.setattr(Value, "opaque", lambda value: value)
    monkeypatch.setattr(compiler, "read_code", lambda name: None)  # The code holds an address.
    monkeypatch.setattr(compiler, "write_code", lambda name, code: None)
    monkeypatch.setitem(TARGETS, target.name, target)
    monkeypatch.setenv("PACKWELL_TARGET", target.name)
    _cpu.faults.clear()
    return _cpu.faults


def _memory(address, nbytes):
    return np.frombuffer((ctypes.c_uint8 * nbytes).from_address(address), np.uint8)


def _registers(address, width, *types):
    memory = _memory(address, 3 * 64)
    return [memory[64 * n :][:width].view(own) for n, own in enumerate(types)]


def _neighbour_sums(a, b, count, dtype=np.int32):
    return np.multiply(a, b, dtype=dtype).reshape(-1, count).sum(1, dtype)


class _Cpu:
    """A vector instruction's result takes the place of its first operand."""

    def __init__(self):
        self.tiles, self.faults = None, []

    def vpmaddubsw(self, address, width, _):
        a, b = _registers(address, width, np.uint8, np.int8)
        a.view(np.int16)[:] = _neighbour_sums(a, b, 2).clip(-32768, 32767)

    def vpmaddwd(self, address, width, _):
        a, b = _registers(address, width, np.int16, np.int16)
        a.view(np.int32)[:] = _neighbour_sums(a, b, 2)

    def vpdpbusd(self, address, width, _):
        total, a, b = _registers(address, width, np.int32, np.uint8, np.int8)
        total += _neighbour_sums(a, b, 4)

    def sdot(self, address, width, _):
        total, a, b = _registers(address, width, np.int32, np.int8, np.int8)
        total += _neighbour_sums(a, b, 4)

    def vdpbf16ps(self, address, width, _):
        total, a, b = _registers(address, width, np.float32, *[ml_dtypes.bfloat16] * 2)
        for lane in (1, 0):
            total += np.float32(a[lane::2]) * np.float32(b[lane::2])

    def ldtilecfg(self, address, *_):
        record = _memory(address, 64)
        columns, rows = record[16:48].view(np.uint16), record[48:]
        assert record[0] == 1 and not any((*record[1:16], *columns[8:], *rows[8:]))
        assert rows.max() <= 16 and columns.max() <= 64
        self.tiles = [np.zeros(shape, np.uint8) for shape in zip(rows[:8], columns, strict=False)]

    def tilerelease(self, *_):
        self.tiles = None

    def tilezero(self, tile, *_):
        self.tiles[tile][:] = 0

    def tileloadd64(self, tile, address, stride):
        for number, row in enumerate(self.tiles[tile]):
            row[:] = _memory(address + number * stride, len(row))

    tileloaddt164 = tileloadd64

    def tilestored64(self, tile, address, stride):
        for number, row in enumerate(self.tiles[tile]):
            _memory(address + number * stride, len(row))[:] = row

    def tdpbusd(self, *tiles):
        self._multiply(tiles, np.int32, np.uint8, np.int8)

    def tdpbsud(self, *tiles):
        self._multiply(tiles, np.int32, np.int8, np.uint8)

    def tdpbf16ps(self, *tiles):
        self._multiply(tiles, np.float32, ml_dtypes.bfloat16, ml_dtypes.bfloat16)

    def _multiply(self, tiles, *types):
        assert len(set(tiles)) == 3
        total, a, b = (self.tiles[n].view(own) for n, own in zip(tiles, types, strict=True))
        a = a.astype(total.dtype).reshape(len(total), len(b), -1)
        b = b.astype(total.dtype).reshape(len(b), total.shape[1], -1)
        assert a.shape[2] == b.shape[2]
        with np.errstate(all="ignore"):
            for step, weights in enumerate(b):
                total += (a[:, step, None] * weights).sum(-1, total.dtype)


_cpu = _Cpu()
_INSTRUCTIONS = sorted(name for name in vars(_Cpu) if not name.startswith("_"))


@ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)
def _emulate_instruction(number, *arguments):
    try:
        getattr(_cpu, _INSTRUCTIONS[number])(*arguments)
    except Exception as error:  # It cannot pass through generated code.
        _cpu.faults.append(error)
