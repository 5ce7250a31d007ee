from dataclasses import replace

import pytest
from hypothesis import HealthCheck, settings

import packwell as pw
from packwell_kernels.targets import TARGETS, runnable_targets

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# No emulator at hand has AVX-512. Where the CPU lacks it, its tiles and masks run as portable IR.
_HOST = runnable_targets()[0]
_LOWERED = {
    f"{name}-lowered": replace(
        row,
        name=f"{name}-lowered",
        architecture=_HOST.architecture,
        cpu=_HOST.cpu,
        features=_HOST.features,
        converts_f16=_HOST.converts_f16,
        dot=replace(row.dot, intrinsic=None),
    )
    for name, row in TARGETS.items()
    if name == "avx512" and not row.runs_here
}


@pytest.fixture(params=[*(row.name for row in runnable_targets()), *_LOWERED])
def target(request, monkeypatch):
    """The name of each target that can run here, made the current one."""
    if request.param in _LOWERED:
        monkeypatch.setitem(TARGETS, request.param, _LOWERED[request.param])
    monkeypatch.setenv("PACKWELL_TARGET", request.param)
    return request.param


@pytest.fixture(scope="session")
def pools():
    return pw.ThreadPool(1), pw.ThreadPool(2)
