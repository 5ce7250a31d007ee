"""Compiles kernel generators to machine code with LLVM, once for each specification.

A specification holds what shapes the code (types, tiles, the epilogue) and never a size, so the set
of kernels stays small and a new input compiles nothing.
"""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Concatenate, ParamSpec

import llvmlite.binding as llvm
from blake3 import blake3

from packwell_kernels.codegen.builder import FunctionBuilder
from packwell_kernels.codegen.code_cache import read_code, write_code
from packwell_kernels.codegen.numba_internals import global_compiler_lock
from packwell_kernels.targets import HOST_ARCHITECTURE, Target

Specification = ParamSpec("Specification")

TASK_ARITY = 4  # job, operands, index, scratch: see runtime/program.py

# One lock serves numba and our own use of LLVM. A fork waits for it, to copy LLVM at rest.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)


@dataclass
class Totals:
    kernels: int = 0
    seconds: float = 0.0


loaded = Totals()
"""The kernels that this process has compiled or read from the code cache."""


@dataclass(eq=False)
class Kernel:
    """One generated function. It is compiled when its address is first needed."""

    generate: Callable[..., None]
    arity: int
    target: Target
    specification: tuple[object, ...]
    _address: int | None = None

    @property
    def symbol(self) -> str:
        identity = repr((self.generate.__module__, self.target, self.specification))
        return f"{self.generate.__name__.strip('_')}_{blake3(identity.encode()).hexdigest(12)}"

    @property
    def address(self) -> int:
        """Where the code is. For a target that this CPU lacks it is only cached, and this is 0."""
        if self._address is None:
            with global_compiler_lock:
                if self._address is None:
                    self._address = self._load()
        return self._address

    def assembly(self) -> str:
        """Return the assembly text. It works for any target, runnable here or not."""
        with global_compiler_lock:
            return str(_machine(self.target).emit_assembly(self._module()))

    def _load(self) -> int:
        started, name = time.perf_counter(), f"{self.symbol}.{self.target.architecture}"
        if (code := read_code(name)) is None:
            code = _machine(self.target).emit_object(self._module())
            write_code(name, code)
        if not self.target.runs_here:
            return 0
        _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
        _engine().finalize_object()
        loaded.kernels += 1
        loaded.seconds += time.perf_counter() - started
        return int(_engine().get_function_address(self.symbol))

    def _module(self) -> Any:
        code = FunctionBuilder(self.symbol, self.target, self.arity)
        self.generate(code, *self.specification)
        machine = _machine(self.target)
        module = llvm.parse_assembly(code.finish(), llvm.create_context())
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        # The generators vectorise and unroll by themselves, so a light clean-up is all it needs.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, _pass_builder(self.target))
        return module


def generated(
    generate: Callable[Concatenate[FunctionBuilder, Specification], None],
    *,
    arity: int = TASK_ARITY,
    extended: bool = False,
) -> Callable[Concatenate[Target, Specification], Kernel]:
    """Turn `generate(code, *specification)` into `f(target, *specification) -> Kernel`.

    The specification is positional and hashable, and its `repr` must identify it, since that names
    the cached code. Unless it uses an `extended` target's own instructions, it is its base's.
    """

    @cache
    def kernel(target: Target, /, *specification: object) -> Kernel:
        if target.extends and not extended:
            return kernel(target.base, *specification)
        return Kernel(generate, arity, target, specification)

    return kernel  # type: ignore[return-value]


@cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = [f"+{feature}" for feature in target.features]
    if target.lanes == 16:
        features.append("-prefer-256-bit")  # or LLVM may split 512-bit vectors in two
    triple = llvm.get_process_triple().replace(HOST_ARCHITECTURE, target.architecture, 1)
    return llvm.Target.from_triple(triple).create_target_machine(
        target.cpu, ",".join(features), opt=2, reloc="pic", codemodel="small", jit=True
    )


def _pass_builder(target: Target) -> Any:
    return llvm.create_pass_builder(_machine(target), llvm.create_pipeline_tuning_options())


@cache
def _engine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    # llvmlite's own memory manager keeps an object's sections together, as the small model needs.
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine, use_lmm=True)
