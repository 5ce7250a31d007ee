"""The readers of configurations, under a cap on memory and time."""

import json
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

pytestmark = pytest.mark.breadth


@pytest.mark.parametrize(
    "seeds", [range(200), pytest.param(range(200, 20_200), marks=pytest.mark.soak)], ids=len
)
def test_any_configuration_is_read_or_refused_within_bounds(seeds):
    command = [
        sys.executable,
        "-m",
        "tests.store.configuration.fuzz_configs",
        str(seeds.start),
        str(seeds.stop),
    ]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    last = done.stdout.splitlines()[-1:]
    assert done.returncode == 0, f"{last}\n{done.stderr[-3000:]}"
    assert json.loads(last[0])["accepted"] > len(seeds) / 10
