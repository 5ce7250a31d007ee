"""The table of CPU targets, which holds everything that differs between instruction sets."""

import ctypes
import math
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

import llvmlite.binding as llvm


class TargetError(Exception):
    """A target is unknown, or this CPU cannot run it."""


@dataclass(frozen=True)
class DotProduct:
    """How a target multiplies small integers and sums neighbours into 32-bit lanes."""

    depth: int  # neighbours summed into a lane
    signed_input: bool  # the weights are always signed
    intrinsic: str | None = None  # None: portable IR
    accumulates: bool = False  # the intrinsic takes the running sum too

    @property
    def bits(self) -> int:
        return 32 // self.depth


@dataclass(frozen=True)
class Target:
    """One instruction set: its vector width, registers, GEMM tile widths and 8-bit dot product."""

    name: str
    architecture: str
    cpu: str
    features: tuple[str, ...]
    lanes: int  # 32-bit values in a vector
    registers: int
    panel_vectors: range  # the widths of a GEMM tile that keep the multipliers busy
    dot: DotProduct
    byte_pairs: str | None = None  # without a `dot` of bytes: sums two products into 16 bits
    converts_f16: bool = True
    masked_stores: bool = False  # AVX2 has them, but they take 18 cycles on AMD cores
    slow_f16_loads: bool = False  # converting takes a multiplier's turn, as on Intel's AVX-512
    deepest_wide_panel: float = math.inf  # Deeper ones are two vectors wide, for two to fit in L2.
    prefetch_interval: int = 2  # steps of a float GEMM. Fewer let it fetch weights faster.
    extends: str = ""  # another target, whose layouts and kernels this one shares

    @property
    def base(self) -> "Target":
        return TARGETS[self.extends] if self.extends else self

    @property
    def has_amx(self) -> bool:
        return "amx-int8" in self.features

    @property
    def has_bf16(self) -> bool:
        return "avx512bf16" in self.features

    @property
    def has_amx_bf16(self) -> bool:
        return "amx-bf16" in self.features

    @property
    def runs_here(self) -> bool:
        return self.architecture == HOST_ARCHITECTURE and _host_features() >= set(self.features)


HOST_ARCHITECTURE: str = llvm.get_process_triple().split("-")[0]

_AT_HWCAP = 16
_L2_CACHE_SIZE = 191  # glibc's number for it in sysconf
_ARCH_PRCTL, _REQUEST_STATE, _TILE_DATA = 158, 0x1023, 18
_ARM_CAPABILITIES = {"neon": 1, "dotprod": 20}

_AVX2 = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_AVX512BW = Target(
    name="avx512bw",
    architecture="x86_64",
    cpu="x86-64-v4",
    features=(*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
    lanes=16,
    registers=32,
    panel_vectors=range(3, 5),
    dot=DotProduct(2, True, "llvm.x86.avx512.pmaddw.d.512"),
    byte_pairs="llvm.x86.avx512.pmaddubs.w.512",
    masked_stores=True,
    slow_f16_loads=True,
    deepest_wide_panel=4095,
)
_AVX512 = replace(
    _AVX512BW,
    name="avx512",
    features=(*_AVX512BW.features, "avx512vnni"),
    dot=DotProduct(4, False, "llvm.x86.avx512.vpdpbusd.512", accumulates=True),
    byte_pairs=None,
    prefetch_interval=1,
)
_AMX = replace(
    _AVX512, name="amx", features=(*_AVX512.features, "amx-tile", "amx-int8"), extends="avx512"
)

# Fastest first: detection takes the first row that this CPU can run.
DETECTED_TARGETS = (
    _AMX,
    _AVX512,
    _AVX512BW,
    Target(
        name="avx2",
        architecture="x86_64",
        cpu="x86-64-v3",
        features=_AVX2,
        lanes=8,
        registers=16,
        panel_vectors=range(2, 4),
        # The 8-bit instruction saturates on integers of their full range. The 16-bit one is exact.
        dot=DotProduct(2, True, "llvm.x86.avx2.pmadd.wd"),
        byte_pairs="llvm.x86.avx2.pmadd.ub.sw",
    ),
    Target(
        name="neon",
        architecture="aarch64",
        cpu="generic",
        features=("neon", "dotprod"),
        lanes=4,
        registers=32,
        panel_vectors=range(3, 5),
        dot=DotProduct(4, True, "llvm.aarch64.neon.sdot.v4i32.v16i8", accumulates=True),
    ),
    Target(
        name="generic",
        architecture=HOST_ARCHITECTURE,
        cpu="generic",
        features=(),
        lanes=4,
        registers=16,
        panel_vectors=range(2, 3),
        dot=DotProduct(2, True),
        converts_f16=False,
    ),
)
# Their own kernels have only run in an emulation, so they are used only if they are named.
_UNPROVEN_TARGETS = (
    replace(_AMX, name="amxbf16", features=(*_AMX.features, "avx512bf16", "amx-bf16")),
    replace(
        _AVX512, name="avx512bf16", features=(*_AVX512.features, "avx512bf16"), extends="avx512"
    ),
)
TARGETS = {target.name: target for target in (*DETECTED_TARGETS, *_UNPROVEN_TARGETS)}


def target_named(name: str) -> Target:
    """Return the target of that name, whether or not this CPU can run it."""
    if name not in TARGETS:
        raise TargetError(f"CPU target {name!r} is unknown: it must be one of {', '.join(TARGETS)}")
    return TARGETS[name]


def runnable_targets() -> list[Target]:
    return [target for target in TARGETS.values() if target.runs_here]


def current_target() -> Target:
    """Return the target that PACKWELL_TARGET names, or else the fastest that this CPU can run."""
    runnable = runnable_targets()
    target = target_named(os.environ.get("PACKWELL_TARGET") or runnable[0].name)
    if target not in runnable:
        raise TargetError(
            f"PACKWELL_TARGET is {target.name!r}, which this CPU cannot run: "
            f"it can run {', '.join(row.name for row in runnable)}"
        )
    return target


@cache
def _host_features() -> frozenset[str]:
    if HOST_ARCHITECTURE == "aarch64":
        # LLVM reads /proc/cpuinfo there, which an emulator may pass on from its own host.
        capabilities = ctypes.CDLL(None).getauxval(_AT_HWCAP)
        return frozenset(name for name, bit in _ARM_CAPABILITIES.items() if capabilities >> bit & 1)
    features = {name for name, present in llvm.get_host_cpu_features().items() if present}
    # Linux gives a process the tile registers only if it asks, and may say no.
    if "amx-tile" in features and ctypes.CDLL(None).syscall(
        _ARCH_PRCTL, _REQUEST_STATE, _TILE_DATA
    ):
        features.remove("amx-tile")
    return frozenset(features)


@cache
def l2_bytes() -> int:
    """One core's L2 cache, which sizes blocks of work. It is taken to be 512 KiB to 2 MiB."""
    with suppress(OSError, ValueError):
        return min(max(os.sysconf(_L2_CACHE_SIZE), 512 << 10), 2 << 20)
    return 512 << 10
