"""Triton's client, and bare messages for what that client will not send."""

from contextlib import contextmanager

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import np_to_triton_dtype

# Each has a connection of its own, so that clients reach every worker.
OPTIONS = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]


def client_of(server, module=triton):
    return module.InferenceServerClient(server.grpc, channel_args=OPTIONS)


def channel_to(server):
    return grpc.insecure_channel(server.grpc, OPTIONS)


@contextmanager
def stub_of(server):
    with channel_to(server) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def inputs(**arrays):
    return [
        triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for name, x in arrays.items()
    ]


def message(model, name, x, **fields):
    tensor = {"name": name, "shape": x.shape, "datatype": np_to_triton_dtype(x.dtype)}
    fields = {"inputs": [tensor], "raw_input_contents": [x.tobytes()]} | fields
    return service_pb2.ModelInferRequest(model_name=model, **fields)


def first_output(response, dtype=np.float32):
    return np.frombuffer(response.raw_output_contents[0], dtype).reshape(response.outputs[0].shape)


@contextmanager
def refused(code, *words):
    with pytest.raises((grpc.RpcError, triton.InferenceServerException)) as caught:
        yield caught
    assert f"StatusCode.{code}" in str(caught.value)
    for word in words:
        assert word in str(caught.value)
