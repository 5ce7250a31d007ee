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


_OTHER_TARGETS = [*(row.name for row in runnable_targets()[1:]), *_LOWERED]


@pytest.fixture(
    params=[_HOST.name, *(pytest.param(name, marks=pytest.mark.breadth) for name in _OTHER_TARGETS)]
)
def target(request, monkeypatch):
    """The name of each target that can run here, made the current one."""
    if request.param in _LOWERED:
        monkeypatch.setitem(TARGETS, request.param, _LOWERED[request.param])
    monkeypatch.setenv("PACKWELL_TARGET", request.param)
    return request.param


@pytest.fixture(scope="session")
def pools():
    return pw.ThreadPool(1), pw.ThreadPool(2)


def pytest_ignore_collect(collection_path, config):
    """Some folders of tests import PyTorch, which only their own targets install."""
    markers = {"against_peft": ("peft", "soak"), "against_libraries": ("libraries", "large")}
    if config.option.markexpr not in markers.get(collection_path.name, [config.option.markexpr]):
        return True
    return None


def pytest_collection_modifyitems(config, items):
    """Targets of one width differ only in their 8-bit products, so one of them tests the rest."""
    first = {row.lanes: row.name for row in reversed(runnable_targets()) if row.name != "generic"}
    repeats = {row.name for row in runnable_targets()} - {*first.values(), "generic"}

    def is_repeat(item):
        given = getattr(getattr(item, "callspec", None), "params", {})
        name = given.get("target") if "target" in item.fixturenames else None
        is_8_bits = given.get("dtype") in ("qs8", "qu8") or "integer" in item.path.name
        is_8_bits = is_8_bits or item.path.name == "test_weight_formats.py"
        return isinstance(name, str) and name in repeats and not is_8_bits

    config.hook.pytest_deselected(items=[item for item in items if is_repeat(item)])
    items[:] = [item for item in items if not is_repeat(item)]
