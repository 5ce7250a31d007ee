"""Processes that fork, or that find their code cache damaged or full."""

import os
import resource
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import packwell as pw
from tests.graph.models import Net, noise

pytestmark = pytest.mark.breadth

RUN = """
import numpy as np, packwell as pw
print(pw.FullyConnected(np.ones((2, 3), np.float32))(np.ones((1, 3), np.float32)).tolist())
"""


FORK = """
import os, signal, threading, time, numpy as np
from packwell import AveragePooling2D, FullyConnected
x = np.ones((1, 2, 2, 1), np.float32)
(thread := threading.Thread(target=lambda: AveragePooling2D(2)(x))).start()
time.sleep(0.5)
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(int(FullyConnected(np.float32([[7]]))(x).sum()))
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def run_with_code_in(folder, script=RUN, **options):
    environment = os.environ | {"PACKWELL_CODE_CACHE": str(folder)}
    return subprocess.check_output([sys.executable, "-c", script], env=environment, **options)


def test_a_subprocess_compiles_damaged_code_again(tmp_path):
    answer = run_with_code_in(tmp_path)
    files = sorted(path for path in tmp_path.rglob("*") if path.is_file())
    assert len(files) > 3
    for number, file in enumerate(files):
        content = file.read_bytes()
        half = len(content) // 2
        file.write_bytes(content[:half] + b"\xcc" * (len(content) - half) * (number % 2))
    assert run_with_code_in(tmp_path) == answer == b"[[3.0, 3.0]]\n"


def test_a_subprocess_keeps_code_that_it_cannot_write_in_memory(tmp_path):
    def no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    assert run_with_code_in(tmp_path, preexec_fn=no_room) == b"[[3.0, 3.0]]\n"


def test_a_child_of_a_subprocess_runs_though_its_parent_was_compiling(tmp_path):
    assert run_with_code_in(tmp_path, FORK) == b"28\n"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_runs_whatever_its_parent_was_doing():
    net = Net()
    y = net.Relu(net.Conv(net.input(noise(1, 4, 8, 8)), noise(8, 4, 3, 3)))
    model, stop = pw.Model(net.file(y)), threading.Event()
    expected = model.run(net.feeds)[y]

    def run_new_shapes():
        while not stop.is_set():
            for width in range(3, 40):
                model.run({"x0": np.ones((1, 4, 8, width), np.float32)})

    (thread := threading.Thread(target=run_new_shapes)).start()
    try:
        for _ in range(40):
            if not (child := os.fork()):
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(20)
                try:
                    model.run({"x0": np.ones((1, 4, 5, 5), np.float32)})
                    os._exit(int(not np.allclose(model.run(net.feeds)[y], expected, atol=1e-4)))
                finally:
                    os._exit(2)
            assert os.waitpid(child, 0)[1] == 0
    finally:
        stop.set()
        thread.join()
