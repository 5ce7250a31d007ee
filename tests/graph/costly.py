"""Files of a kilobyte that would cost gigabytes, and a large one that costs little."""

import numpy as np
from onnx import helper

from tests.graph.models import Net


def nested_functions(depth=24):
    """Each function calls the next twice."""
    net, opsets = Net(), [helper.make_opsetid("", 19), helper.make_opsetid("l", 1)]
    model = net.proto(net.F0(net.input(np.float32([1])), domain="l"))
    model.opset_import.append(opsets[1])
    for level in range(depth):
        op, domain = (f"F{level + 1}", "l") if level + 1 < depth else ("Neg", "")
        nodes = [helper.make_node(op, [a], [b], domain=domain) for a, b in ("ab", "bc")]
        model.functions.append(helper.make_function("l", f"F{level}", ["a"], ["c"], nodes, opsets))
    return model.SerializeToString()


def folded_ranges():
    net = Net()
    at = net.input(np.int64([1]))
    ranges = (net.Range(np.int64(n), np.int64(30_000_000 + n), np.int64(1)) for n in range(12))
    return net.file(*(net.Gather(each, at) for each in ranges))


def padded_sums():
    """It loads, and takes an `x0` of one element."""
    net = Net()
    x = net.input(np.float32([1]))
    padded = (net.Pad(x, np.int64([n, 16_000_000]), mode="edge") for n in range(20))
    return net.file(net.Sum(*map(net.ReduceSum, padded)))


def long_chain(nodes):
    """It adds 1 to `x0` for each of its pairs of nodes."""
    net = Net()
    x, one = net.input(np.float32([0])), net.constant(1.0)
    for _ in range(nodes // 2):
        x = net.Relu(net.Add(x, one))
    return net.file(x)
