"""Uses an installed packwell: in this process, as a command, and over HTTP.

    python use_installation.py URL MODEL FOLDER

The server at URL serves the file MODEL as `net`, with the config.pbtxt of `test_dependencies.py`.
This imports only what packwell depends on, so that it runs in an environment with nothing else.
"""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import onnx
import safetensors.numpy

import packwell as pw

url, path, folder = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
weights = onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[0])
random = np.random.default_rng(1)
x, down, up = (
    random.integers(-3, 4, shape).astype(np.float32) for shape in [(20, 200), (2, 200), (100, 2)]
)
expected = x @ weights
image = x.reshape(1, 20, 50, 4)
pooled = image.reshape(1, 10, 2, 25, 2, 4).max((2, 4))

(adapter := folder / "adapter").mkdir()
options = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["dense"]}
(adapter / "adapter_config.json").write_text(json.dumps(options))
factors = {"base_model.model.dense.lora_A.weight": down, "base_model.model.dense.lora_B.weight": up}
safetensors.numpy.save_file(factors, adapter / "adapter_model.safetensors")

np.testing.assert_array_equal(pw.Model(path).run({"x": x})["y"], expected)
np.testing.assert_array_equal(pw.MaxPooling2D(2)(image), pooled)

subprocess.run([sys.executable, "-m", "packwell", "push", "base", path, "--url", url], check=True)
with pw.Client(url) as client:
    client.push_model("twin", path)  # in parts
    client.push_adapter("tuned", adapter, base="base")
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
    assert answer.json()["outputs"][0]["shape"] == [20, 10, 10]
    assert http.get("/v2/models/net/config").json()["max_batch_size"] == 32
    assert answer.json()["outputs"][0]["data"] == expected.ravel().tolist()
    assert http.post("/v2/models/net/infer", json={"inputs": [{"name": 1}]}).status_code == 400
    for page in ("/openapi.json", "/docs", "/metrics", "/api/v1/models"):
        http.get(page).raise_for_status()
