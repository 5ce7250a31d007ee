"""Runs one layer on ONNX Runtime and OpenVINO, as a model of one node."""

from collections.abc import Callable
from functools import partial

import numpy as np
import onnxruntime
import openvino
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from openvino.preprocess import PrePostProcessor

from benchmarks.operators.workloads import Layer
from packwell_kernels.runtime.program import aligned_empty


def _channels_first(array: NDArray) -> NDArray:
    transposed = array.transpose(0, 3, 1, 2)
    copy = aligned_empty(transposed.shape, array.dtype)
    copy[...] = transposed
    return copy


def _model(layer: Layer) -> bytes:
    _, weights, bias = layer.tensors(np.float32)
    window = {"kernel_shape": [layer.kernel] * 2, "strides": [layer.stride] * 2}
    window["pads"] = [layer.padding] * 4
    constants, node = {}, partial(helper.make_node, outputs=["y"])
    if layer.kind == "max_pooling":
        operation = node("MaxPool", ["x"], **window)
    elif layer.kind == "resize_bilinear":
        constants = {"size": np.int64([1, layer.channels, layer.size, layer.size])}
        operation = node("Resize", ["x", "", "", "size"], mode="linear")
    elif layer.kind == "deconvolution":
        grouped = weights.reshape(layer.groups, -1, *weights.shape[1:]).transpose(0, 4, 1, 2, 3)
        constants = {"w": grouped.reshape(-1, *grouped.shape[2:]), "b": bias}
        extra = [layer.adjustment] * 2
        operation = node(
            "ConvTranspose", ["x", "w", "b"], output_padding=extra, group=layer.groups, **window
        )
    else:
        constants = {"w": _channels_first(weights), "b": bias}
        operation = node("Conv", ["x", "w", "b"], group=layer.groups, **window)
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [n, c, h, w])
        for name, (n, h, w, c) in (("x", layer.input_shape), ("y", layer.output_shape))
    )
    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph([operation], layer.name, [x], [y], initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    return model.SerializeToString()


def onnx_runtime(layer: Layer, threads: int) -> tuple[Callable[[], object], NDArray]:
    """Return the call to time on ONNX Runtime, and its output in NHWC."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = onnxruntime.InferenceSession(_model(layer), options, ["CPUExecutionProvider"])
    x = _channels_first(layer.tensors(np.float32)[0])
    y = _channels_first(np.empty(layer.output_shape, np.float32))
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)

    def call(_buffers: object = (x, y)) -> None:
        session.run_with_iobinding(binding)

    call()
    return call, y.transpose(0, 2, 3, 1)


def open_vino(layer: Layer, threads: int, channels_last: bool) -> Callable[[], object]:
    """Return the call to time on OpenVINO."""
    core = openvino.Core()
    model, x = core.read_model(_model(layer), b""), layer.tensors(np.float32)[0]
    if channels_last:
        steps = PrePostProcessor(model)
        for end in (steps.input(), steps.output()):
            end.tensor().set_layout(openvino.Layout("NHWC"))
            end.model().set_layout(openvino.Layout("NCHW"))
        model = steps.build()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    request.get_input_tensor().data[:] = x if channels_last else _channels_first(x)
    return partial(request.infer, share_outputs=True)
