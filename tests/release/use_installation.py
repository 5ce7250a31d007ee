"""Uses an installed packwell: in this process, over HTTP and over gRPC.

    python use_installation.py URL GRPC_ADDRESS FOLDER

It imports only what packwell depends on, so that it runs in an environment with nothing else.
"""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import safetensors.numpy
import tritonclient.grpc as triton
from onnx import TensorProto, helper, numpy_helper

import packwell as pw

url, grpc_address, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
random = np.random.default_rng(0)
x, weights, down, up = (
    random.integers(-3, 4, shape).astype(np.float32)
    for shape in [(20, 200), (200, 100), (2, 200), (100, 2)]
)
expected, image = x @ weights, x.reshape(1, 20, 50, 4)
pooled = image.reshape(1, 10, 2, 25, 2, 4).max((2, 4))

graph = helper.make_graph(
    [helper.make_node("MatMul", ["x", "weights"], ["y"], "/dense/MatMul")],
    "net",
    [helper.make_tensor_value_info("x", TensorProto.FLOAT, [None, 200])],
    [helper.make_tensor_value_info("y", TensorProto.FLOAT, [None, 100])],
    [numpy_helper.from_array(weights, "weights")],
)
model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)])
(path := folder / "net.onnx").write_bytes(model.SerializeToString())

(adapter := folder / "adapter").mkdir()
options = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["dense"]}
(adapter / "adapter_config.json").write_text(json.dumps(options))
factors = {"base_model.model.dense.lora_A.weight": down, "base_model.model.dense.lora_B.weight": up}
safetensors.numpy.save_file(factors, adapter / "adapter_model.safetensors")

np.testing.assert_array_equal(pw.Model(path).run({"x": x})["y"], expected)
np.testing.assert_array_equal(pw.MaxPooling2D(2)(image), pooled)

subprocess.run([sys.executable, "-m", "packwell", "push", "net", path, "--url", url], check=True)
with pw.Client(url) as client:
    client.push_model("twin", path)  # in parts
    client.push_adapter("tuned", adapter, base="net")
    client.create_operator("dense", "fully_connected", weights.T.copy())
    np.testing.assert_array_equal(client.infer("twin", {"x": x})["y"], expected)
    np.testing.assert_array_equal(
        client.infer("tuned", {"x": x})["y"], expected + x @ (up @ down).T
    )
    np.testing.assert_array_equal(client.infer("dense", {"input": x})["output"], expected)

with httpx.Client(base_url=url, trust_env=False) as http:
    tensor = {"name": "x", "shape": x.shape, "datatype": "FP32", "data": x.tolist()}
    body = gzip.compress(json.dumps({"inputs": [tensor]}).encode())
    headers = {"content-type": "application/json", "content-encoding": "gzip"}
    answer = http.post("/v2/models/net/infer", content=body, headers=headers).raise_for_status()
    assert answer.json()["outputs"][0]["data"] == expected.ravel().tolist()
    assert http.post("/v2/models/net/infer", json={"inputs": [{"name": 1}]}).status_code == 400
    for page in ("/openapi.json", "/docs", "/metrics", "/api/v1/models", "/v2/models/net/config"):
        http.get(page).raise_for_status()

with triton.InferenceServerClient(grpc_address) as client:
    given = triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)
    np.testing.assert_array_equal(client.infer("net", [given]).as_numpy("y"), expected)
    assert client.get_model_config("net").config.name == "net"
