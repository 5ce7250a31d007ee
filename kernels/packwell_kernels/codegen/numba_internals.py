"""Holds every use of numba's private parts, so that a new release of numba is checked in one place.

They are the reason for numba's upper bound in pyproject.toml. numba has no public way to replace
its code cache, to compile without its runtime, or to take the lock under which it uses LLVM.
"""

import pickle
import sys
from collections.abc import Callable
from typing import Any

import numba
from blake3 import blake3
from numba.core import cgutils, serialize
from numba.core.ccallback import CFunc
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock

from packwell_kernels.codegen.code_cache import read_code, write_code

__all__ = ["cgutils", "compile_c_function", "global_compiler_lock", "jit_entry", "jit_helper"]

# Without numba's runtime nothing allocates or counts references, and nothing raises.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def jit_helper(function: Callable[..., Any]) -> Any:
    """Return a dispatcher that only other compiled functions can call."""
    return numba.njit(**_OPTIONS, no_cpython_wrapper=True)(function)


def jit_entry(function: Callable[..., Any]) -> Any:
    """Return a dispatcher that releases the GIL, and keeps its code in our code cache."""
    dispatcher = numba.njit(**_OPTIONS, nogil=True)(function)
    dispatcher._cache = _CheckedCache(function)
    return dispatcher


def compile_c_function(function: Callable[..., None], arity: int) -> Any:
    """Compile a C function of `arity` integers, through our code cache.

    `numba.cfunc` would compile it before the cache could be replaced.
    """
    signature = (numba.types.int64,) * arity, numba.types.void
    c_function = CFunc(function, signature, {}, {**_OPTIONS, "no_cfunc_wrapper": False})
    c_function._cache = _CheckedCache(function)
    c_function.compile()
    return c_function


class _CheckedCache:
    """Keeps a function in our code cache. numba's own would load a damaged file, and crash."""

    cache_path = None

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        code = read_code(self._name(signature, context))
        return code and CompileResult._rebuild(context, *pickle.loads(code))

    def save_overload(self, signature: Any, result: Any) -> None:
        write_code(self._name(signature, result.target_context), serialize.dumps(result._reduce()))

    def _name(self, signature: Any, context: Any) -> str:
        arguments = [str(each) for each in getattr(signature, "args", signature)]
        tools = numba.__version__, sys.implementation.cache_tag, context.codegen().magic_tuple()
        identity = repr((self._function.__module__, arguments, tools))
        return f"{self._function.__name__.strip('_')}_{blake3(identity.encode()).hexdigest(12)}"
