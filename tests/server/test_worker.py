"""A worker on arrays and records, with no transport."""

import asyncio
import gc
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

import packwell as pw
from packwell.server import Settings
from packwell.server.inference.requests import OutputOptions
from packwell.server.worker import Worker, WorkerRequest
from tests.server.array_codec import ArrayCodec
from tests.server.samples import IMAGE, INPUT, OUTPUT, WEIGHTS, scaler
from tests.support.server import wait_until


@pytest.fixture
def worker(tmp_path):
    worker = Worker(Settings(store=tmp_path, threads=1, max_queue=0))
    worker.open()
    worker.startup.wait_until_ready()
    worker.store.put_model("net", scaler(2))
    yield worker
    worker.close()


def infer(worker, name, inputs, outputs=()):
    return asyncio.run(worker.inference.infer(name, ArrayCodec(inputs, outputs)))


def test_inference_metadata_and_statistics(worker):
    outputs = [OutputOptions("scaled"), OutputOptions("means", classes=1)]
    response = infer(worker, "net", {"x": IMAGE}, outputs)
    np.testing.assert_array_equal(response.outputs["scaled"], 2 * IMAGE)
    assert response.outputs["means"].tolist() == [["19.000000:2"], ["43.000000:2"]]
    with pytest.raises(pw.InvalidParameter, match="no input 'y'"):
        infer(worker, "net", {"y": IMAGE})

    repository = WorkerRequest(worker, {}, None).repository
    assert repository.describe_served("net") == (response.registration, [1])
    ((_, series),) = repository.statistics("net")
    assert (series.count, series.failures, series.batch_rows) == (1, 1, 2)


def test_the_repository(worker):
    request = WorkerRequest(worker, {}, None)
    repository = request.repository
    definition = "deconvolution2d", {"stride": 2}, {"weights": WEIGHTS}
    assert asyncio.run(worker.changes.call(worker.store.put_operator, "up", *definition)).created
    np.testing.assert_array_equal(infer(worker, "up", {"input": INPUT}).outputs["output"], OUTPUT)

    worker.store.unload("net")
    assert repository.index() == [("net", 1, False, "unloaded"), ("up", 1, True, "")]
    with pytest.raises(pw.InvalidState, match="unloaded"):
        asyncio.run(worker.reads.call(repository.check_ready, "net"))
    request.management.load("net", {})
    request.management.delete("operator", "up")
    assert repository.index() == [("net", 1, True, "")]


def test_admission_is_inside_the_worker(worker):
    class Held(ArrayCodec):
        def decode(self, registration):
            refused.wait()
            return self.request

    async def two_at_once():
        first = asyncio.create_task(worker.inference.infer("net", Held({"x": IMAGE})))
        await asyncio.sleep(0)
        try:
            with pytest.raises(pw.Overloaded):
                await worker.inference.infer("net", ArrayCodec({"x": IMAGE}))
        finally:
            refused.set()
        return await first

    refused = threading.Event()
    assert asyncio.run(two_at_once()).registration.name == "net"


@pytest.mark.parametrize("input_name", ["x", "unknown"])
def test_a_request_is_freed_without_the_collector(worker, input_name):
    async def send():
        codec = ArrayCodec({input_name: IMAGE})
        try:
            await worker.inference.infer("net", codec)
        except pw.InvalidParameter:
            assert input_name == "unknown"
        return weakref.ref(codec)

    gc.disable()
    try:
        codec = asyncio.run(send())
        wait_until(lambda: codec() is None, "the request to be freed", timeout=20)
    finally:
        gc.enable()


def test_a_worker_imports_no_transport():
    script = (
        "import sys, packwell.server.worker;"
        "print({'fastapi', 'starlette', 'uvicorn', 'packwell.server.http'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
