"""Small requests and models whose answers are plain to see."""

import io
import json
import tarfile

import numpy as np

from packwell.wire.datatypes import datatype_of

WEIGHTS = np.array([1, 2, 3, 4], np.float32).reshape(1, 2, 2, 1)
INPUT = np.array([1, 10], np.float32).reshape(1, 1, 2, 1)
OUTPUT = np.array([[1, 2, 10, 20], [3, 4, 30, 40]], np.float32).reshape(1, 2, 4, 1)
JSON_LENGTH = "Inference-Header-Content-Length"
NPY = {"Content-Type": "application/x-npy"}


def upsampled(x, weights=WEIGHTS):
    """What the upsampler makes of any one-channel input."""
    return np.kron(x, weights)


def create_upsampler(client, name, weights=WEIGHTS, **more):
    client.create_operator(name, "deconvolution2d", weights, stride=2, **more)
    return name


def tensor(name, array, **changes):
    described = {"name": name, "shape": list(array.shape), "datatype": datatype_of(array.dtype)}
    return described | {"data": array.ravel().tolist()} | changes


def binary_request(array, name="input", **fields):
    """The `content` and `headers` of a request in the binary extension."""
    described = tensor(name, array[:0], shape=list(array.shape), data=None)
    described["parameters"] = {"binary_data_size": array.nbytes}
    head = json.dumps({"inputs": [described], **fields}).encode()
    return {"content": head + array.tobytes(), "headers": {JSON_LENGTH: str(len(head))}}


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def tar_of(folder, top="."):
    """The archive that `tar` would make of a folder, under the name `top`."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        archive.add(folder, top)
    return file.getvalue()


def output_of(response):
    assert response.status_code == 200, response.text
    (output,) = response.json(parse_constant=_not_json)["outputs"]
    return np.array(output["data"], np.float64).reshape(output["shape"])


def assert_refused(response, status, *words, code=None):
    """The answer has the error shape, and its message holds these words."""
    codes = {400: "invalid_parameter", 401: "unauthorized", 403: "forbidden", 404: "not_found"}
    codes |= {
        405: "invalid_parameter",
        409: "invalid_state",
        412: "already_exists",
        413: "too_large",
    }
    codes |= {422: "unsupported_parameter", 503: "overloaded", 507: "storage_full"}
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/json"
    body = response.json()
    assert body == {"error": body["error"], "code": code or codes[status]}
    assert len(body["error"]) < 1000
    for word in words:
        assert word in body["error"]


def scaler(factor, channels=3):
    """An ONNX model. `scaled` is `x` times `factor`, and `means` is each channel's mean of that."""
    from onnx import TensorProto, helper, numpy_helper

    weights = (factor * np.eye(channels, dtype=np.float32)).reshape(channels, channels, 1, 1)
    image = ["n", channels, "h", "w"]
    graph = helper.make_graph(
        [
            helper.make_node("Conv", ["x", "w"], ["scaled"]),
            helper.make_node("GlobalAveragePool", ["scaled"], ["pooled"]),
            helper.make_node("Flatten", ["pooled"], ["means"]),
        ],
        "scaler",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, image)],
        [
            helper.make_tensor_value_info("scaled", TensorProto.FLOAT, image),
            helper.make_tensor_value_info("means", TensorProto.FLOAT, ["n", channels]),
        ],
        [numpy_helper.from_array(weights, "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return model.SerializeToString()


IMAGE = np.arange(24, dtype=np.float32).reshape(2, 3, 2, 2)


def _not_json(token):
    raise AssertionError(f"{token} is not strict JSON")
