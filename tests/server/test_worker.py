"""The service on arrays and records, with no transport."""

import asyncio
import io
import subprocess
import sys

import numpy as np
import pytest

import packwell as pw
from packwell.server import Settings
from packwell.server.inference.execution import InferenceRequest, OutputOptions
from packwell.server.inference.service import InferenceService
from tests.server.samples import IMAGE, INPUT, OUTPUT, WEIGHTS, scaler


@pytest.fixture
def service(tmp_path):
    service = InferenceService(Settings(store=tmp_path, threads=1, max_queue=0))
    service.open()
    service.wait_until_ready()
    asyncio.run(service.put_model("net", io.BytesIO(scaler(2)), "default"))
    yield service
    service.close()


def test_inference_metadata_and_statistics(service):
    outputs = [OutputOptions("scaled"), OutputOptions("means", classes=1)]
    response = asyncio.run(service.infer("net", InferenceRequest({"x": IMAGE}, outputs)))
    np.testing.assert_array_equal(response.outputs["scaled"], 2 * IMAGE)
    assert response.outputs["means"].tolist() == [["19.000000:2"], ["43.000000:2"]]
    with pytest.raises(pw.InvalidParameter, match="no input 'y'"):
        asyncio.run(service.infer("net", InferenceRequest({"y": IMAGE})))

    assert asyncio.run(service.metadata("net")) == (response.registration, [1])
    ((_, series),) = asyncio.run(service.statistics("net"))
    assert (series.count, series.failures, series.batch_rows) == (1, 1, 2)


def test_the_repository(service):
    definition = "deconvolution2d", {"stride": 2}, {"weights": WEIGHTS}, "default"
    assert asyncio.run(service.put_operator("up", *definition)).created
    response = asyncio.run(service.infer("up", InferenceRequest({"input": INPUT})))
    np.testing.assert_array_equal(response.outputs["output"], OUTPUT)

    asyncio.run(service.unload("net"))
    assert asyncio.run(service.index()) == [("net", 1, False, "unloaded"), ("up", 1, True, "")]
    with pytest.raises(pw.InvalidState, match="unloaded"):
        asyncio.run(service.check_model_ready("net"))
    asyncio.run(service.load("net", {}))
    asyncio.run(service.delete("operator", "up"))
    assert asyncio.run(service.index()) == [("net", 1, True, "")]


def test_admission_is_inside_the_service(service):
    async def two_at_once():
        calls = (service.infer("net", InferenceRequest({"x": IMAGE})) for _ in range(2))
        return await asyncio.gather(*calls, return_exceptions=True)

    first, second = asyncio.run(two_at_once())
    assert first.registration.name == "net"
    assert isinstance(second, pw.Overloaded)


def test_the_service_imports_no_transport():
    script = (
        "import sys, packwell.server.inference.service;"
        "print({'fastapi', 'starlette', 'uvicorn', 'packwell.server.http'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
