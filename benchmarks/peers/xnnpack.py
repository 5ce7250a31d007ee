"""Runs one layer on XNNPACK, through LiteRT, whose default delegate it is."""

from collections.abc import Callable
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from numpy.typing import NDArray

from benchmarks.operators.workloads import INPUT_SCALE, WEIGHTS_SCALE, Layer

_OPERATORS = {
    "deconvolution": ("TRANSPOSE_CONV", "TransposeConvOptions", ["size", "weights", "x", "bias"]),
    "convolution": ("CONV_2D", "Conv2DOptions", ["x", "weights", "bias"]),
    "depthwise": ("DEPTHWISE_CONV_2D", "DepthwiseConv2DOptions", ["x", "weights", "bias"]),
    "max_pooling": ("MAX_POOL_2D", "Pool2DOptions", ["x"]),
    "resize_bilinear": ("RESIZE_BILINEAR", "ResizeBilinearOptions", ["x", "size"]),
}


def supports(layer: Layer) -> bool:
    """Return whether LiteRT has the layer. It has no grouped deconvolution."""
    return layer.kind != "deconvolution" or layer.groups == 1


def prepare(layer: Layer, dtype: type, threads: int) -> Callable[[], object]:
    x, weights, bias = layer.tensors(dtype)
    interpreter = Interpreter(model_content=_model(layer, x, weights, bias), num_threads=threads)
    interpreter.allocate_tensors()
    assert any(node["op_name"] == "DELEGATE" for node in interpreter._get_ops_details())
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    return interpreter.invoke


def _table(kind: str, **fields: object) -> Any:
    table = getattr(schema, f"{kind}T")()
    vars(table).update({name: value for name, value in fields.items() if hasattr(table, name)})
    return table


def _model(layer: Layer, x: NDArray, weights: NDArray, bias: NDArray) -> bytes:
    name, options, inputs = _OPERATORS[layer.kind]
    size = layer.output_shape[1:3] if layer.size else layer.output_shape
    tensors = {
        "x": (x, INPUT_SCALE),
        "weights": (
            weights.transpose(3, 1, 2, 0) if layer.kind == "depthwise" else weights,
            WEIGHTS_SCALE,
        ),
        "bias": (bias, INPUT_SCALE * WEIGHTS_SCALE),
        "size": (np.int32(size), None),
        "y": (np.empty(layer.output_shape, x.dtype), layer.output_scale),
    }
    graph = _table("SubGraph", tensors=[], inputs=[inputs.index("x")], outputs=[len(inputs)])
    buffers = [_table("Buffer")]
    for role in [*inputs, "y"]:
        array, scale = tensors[role]
        kind = getattr(schema.TensorType, array.dtype.name.upper())
        tensor = _table("Tensor", name=role, shape=list(array.shape), type=kind)
        if role not in ("x", "y"):
            tensor.buffer = len(buffers)
            buffers.append(_table("Buffer", data=np.frombuffer(array.tobytes(), np.uint8)))
        if scale and x.dtype == np.int8:
            tensor.quantization = _table("QuantizationParameters", scale=[scale], zeroPoint=[0])
        graph.tensors.append(tensor)
    # It knows only SAME and VALID padding, which is the same work.
    settings = _table(
        options,
        padding=schema.Padding.SAME if layer.padding else schema.Padding.VALID,
        strideH=layer.stride,
        strideW=layer.stride,
        filterHeight=layer.kernel,
        filterWidth=layer.kernel,
        depthMultiplier=1,
        halfPixelCenters=True,
    )
    node = _table("Operator", inputs=list(range(len(inputs))), outputs=graph.outputs)
    node.builtinOptionsType, node.builtinOptions = getattr(schema.BuiltinOptions, options), settings
    graph.operators = [node]
    number = getattr(schema.BuiltinOperator, name)
    code = _table("OperatorCode", builtinCode=number, deprecatedBuiltinCode=number, version=3)
    code.version = 2 if layer.kind == "max_pooling" else code.version
    model = _table("Model", version=3, operatorCodes=[code], subgraphs=[graph], buffers=buffers)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())
