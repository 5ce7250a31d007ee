"""Calls a server with Triton's clients, over HTTP and gRPC.

    python use_tritonclient.py URL GRPC_ADDRESS MODEL

The server serves the file MODEL as `net`, with the config.pbtxt of `test_dependencies.py`.
"""

import sys

import numpy as np
import onnx
import tritonclient.grpc
import tritonclient.http

url, grpc_address, path = sys.argv[1:]
weights = onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[0])
x = np.random.default_rng(2).integers(-3, 4, (20, 200)).astype(np.float32)

for triton, address in [
    (tritonclient.http, url.removeprefix("http://")),
    (tritonclient.grpc, grpc_address),
]:
    with triton.InferenceServerClient(address) as client:
        tensor = triton.InferInput("x", list(x.shape), "FP32").set_data_from_numpy(x)
        y = client.infer("net", [tensor]).as_numpy("y")
        np.testing.assert_array_equal(y, (x @ weights).reshape(20, 10, 10))

with tritonclient.grpc.InferenceServerClient(grpc_address) as client:
    config = client.get_model_config("net").config
    assert (config.max_batch_size, config.output[0].dims) == (32, [10, 10])
