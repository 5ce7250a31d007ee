"""A packed layout cannot change without its name changing too."""

import numpy as np
import pytest

import packwell as pw
from packwell_kernels.conv import fingerprints
from packwell_kernels.conv.methods import choose_method
from packwell_kernels.datatypes import DATATYPES
from packwell_kernels.gemm.panels import Panels
from packwell_kernels.targets import TARGETS


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_every_layout_is_as_released(target):
    """When a packer changes on purpose, expect its new name here. Stores will pack again."""
    for dtype in DATATYPES.values():
        for layout in {
            choose_method(each, target).layout for each in fingerprints._probes(dtype, target)
        }:
            is_later = layout.startswith(("dots1", "groups1", "gemm1n", "gemm1s"))
            assert (fingerprints.layout_name(layout, dtype, target) != layout) == is_later


def test_a_changed_packer_does_not_use_old_entries(tmp_path, monkeypatch):
    weights, pack = np.ones((8, 8), np.float32), Panels.pack

    def reversed_pack(panels, *arguments):
        pack(panels, *arguments)
        arguments[-1][:] = arguments[-1][::-1].copy()

    cache = pw.WeightsCache(tmp_path)
    pw.FullyConnected(weights, cache=cache)
    monkeypatch.setattr(Panels, "pack", reversed_pack)
    fingerprints.layout_name.cache_clear()
    try:
        pw.FullyConnected(weights, cache=cache)
    finally:
        fingerprints.layout_name.cache_clear()
    assert cache.stats().rebuilt["layout"] == 1
