"""Long runs: overload, churn, and fuzzing."""

import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pytest

import packwell as pw
from tests.server import samples
from tests.support.paths import ROOT
from tests.support.server import PATIENCE, Server

pytestmark = pytest.mark.soak


def test_64_clients_beyond_capacity(tmp_path):
    random = np.random.default_rng(0)
    weights = random.standard_normal((16, 16, 16, 128), np.float32)
    inputs = random.standard_normal((64, 1, 24, 24, 128), np.float32)
    local = pw.Deconvolution2D(weights, stride=2)

    def hammer(x):
        request, expected, statuses = samples.npy(x), samples.npy(local(x)), Counter()
        connection = HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)
        while time.monotonic() < deadline:
            connection.request("POST", "/api/v1/operators/up/run", request)
            response = connection.getresponse()
            content = response.read()
            assert response.status != 200 or content == expected
            statuses[response.status] += 1
        connection.close()
        return statuses

    with Server(tmp_path, "--max-queue", 16) as server:
        samples.create_upsampler(server.client, "up", weights)
        deadline, probes = time.monotonic() + 60, []
        with ThreadPoolExecutor(64) as clients:
            results = [clients.submit(hammer, x) for x in inputs]
            while (started := time.monotonic()) < deadline:
                assert server.client.ready()
                probes.append(time.monotonic() - started)
                time.sleep(0.1)
        statuses = sum((result.result() for result in results), Counter())
        print(statuses, "probe seconds at 50%, 99%, 100%:", np.percentile(probes, [50, 99, 100]))
        assert statuses.keys() == {200, 503}
        assert max(probes) < 1, "Kubernetes gives a probe one second"
        assert server.metric("packwell_inferences_total", outcome="success") == statuses[200]


def test_5000_rounds_of_create_run_delete(tmp_path):
    def usage():
        process = Path(f"/proc/{server.process.pid}")
        pages = int((process / "statm").read_text().split()[1])
        return np.array([pages * 4096, len(list((process / "fd").iterdir()))])

    with Server(tmp_path) as server:
        for turn in range(5000):
            weights = samples.WEIGHTS + turn
            x = np.ones((1, 1 + turn % 71, 1 + turn // 71, 1), np.float32)
            name = samples.create_upsampler(server.client, f"up-{turn}", weights)
            np.testing.assert_array_equal(server.client.run(name, x), samples.upsampled(x, weights))
            server.client.delete_operator(name)
            if turn == 1000:
                early = usage()
        memory, descriptors = usage() - early
    print(f"from round 1000 to 5000: {memory} bytes more, {descriptors} descriptors more")
    assert memory < 8 << 20
    assert descriptors <= 4


def test_schemathesis_finds_no_server_error(tmp_path):
    pytest.importorskip("schemathesis")
    with Server(tmp_path / "store") as server:
        samples.create_upsampler(server.client, "upsample")
        server.client.push_model("net", samples.scaler(2))
        command = [Path(sys.executable).with_name("schemathesis"), "run", "--seed", "0"]
        command += ["--checks", "not_a_server_error,response_schema_conformance"]
        command += ["--max-examples", "30", f"{server.url}/openapi.json"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        print(done.stdout[-3000:])
        assert not server.events("request failed")
        assert done.returncode == 0, done.stdout


def test_atheris_finds_no_crash_in_the_tensor_decoder(tmp_path):
    pytest.importorskip("atheris")
    # A direct child would inherit this process's peak memory, which libFuzzer takes for its own.
    command = ["timeout", "600", sys.executable]
    command += ["-m", "tests.wire.fuzz_decoder", tmp_path, "-max_total_time=60"]
    command += ["-max_len=600", "-rss_limit_mb=512", "-timeout=5", f"-artifact_prefix={tmp_path}/"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
