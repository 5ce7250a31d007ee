"""The blocks of models that take pictures: convolution, batch normalization and dense attention."""

from packwell.formats.huggingface.network import Network
from packwell.graph.ir import INT64, Node, Value

_BATCH_NORM_TENSORS = ("weight", "bias", "running_mean", "running_var")


def shape_of(net: Network, x: Value, start: int, end: int) -> Value:
    """Return the sizes of these axes of `x`."""
    sizes, axes = Value(INT64), {"start": start, "end": end}
    net.nodes.append(Node("Shape", [x], [sizes], axes, f"Shape in {net.path}"))
    return sizes


def convolution(
    net: Network,
    x: Value,
    inputs: int,
    outputs: int,
    kernel: tuple[int, int],
    stride: tuple[int, int],
    padding: int = 0,
    bias: bool = True,
) -> Value:
    """Apply the `nn.Conv2d` that `net` is within."""
    parameters = [net.parameter("weight", outputs, inputs, *kernel)]
    if bias:
        parameters.append(net.parameter("bias", outputs))
    return net.node("Conv", x, *parameters, strides=list(stride), pads=[padding] * 4)


def batch_norm(net: Network, x: Value, channels: int, eps: float = 1e-5) -> Value:
    """Apply the `nn.BatchNorm2d` that `net` is within, with its running statistics."""
    parameters = [net.parameter(name, channels) for name in _BATCH_NORM_TENSORS]
    return net.node("BatchNormalization", x, *parameters, epsilon=eps)


def dense_attention(net: Network, q: Value, k: Value, v: Value, heads: int, scale: float) -> Value:
    """Attend from each query to every key of its picture. All are [picture, token, width].

    The passes fuse the two products and the Softmax into one Attention.
    """
    queries, keys, values = (net.node("SplitHeads", x, heads=heads) for x in (q, k, v))
    scores = net.node("MatMul", queries, net.node("Transpose", keys, perm=[0, 1, 3, 2]))
    weights = net.node("Softmax", net.compute(["mul", scores, scale]), axis=-1)
    return net.node("MergeHeads", net.node("MatMul", weights, values), q)
