import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.breadth

RUN = """
import numpy as np, packwell as pw
print(pw.MaxPooling2D(2)(np.float32([[[[1], [4]], [[3], [2]]]]), pool=pw.ThreadPool(1)).item())
"""


def run(**variables):
    environment = {**os.environ, **variables}
    return subprocess.check_output([sys.executable, "-c", RUN], env=environment, text=True)


def test_a_subprocess_reuses_kept_code_and_replaces_damaged_code(tmp_path):
    assert run(PACKWELL_CODE_CACHE=str(tmp_path)) == "4.0\n"
    (kernel,) = tmp_path.glob("*/slide_*")
    written, intact = kernel.stat().st_mtime_ns, kernel.read_bytes()
    assert run(PACKWELL_CODE_CACHE=str(tmp_path)) == "4.0\n"
    assert kernel.stat().st_mtime_ns == written
    kernel.write_bytes(intact[:-100])
    assert run(PACKWELL_CODE_CACHE=str(tmp_path)) == "4.0\n"
    assert kernel.read_bytes() == intact


def test_a_subprocess_without_a_writable_home_still_runs():
    assert run(PACKWELL_CODE_CACHE="", XDG_CACHE_HOME="", HOME="/proc/nowhere") == "4.0\n"
