"""Small files, runs and uploads that would cost gigabytes or hours, for tests and benchmarks."""

import json

import numpy as np
from onnx import helper

from packwell.formats import parts as file_parts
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


TURN = [("i8", 0), ("?", 0)]  # the first inputs of a Loop's body: its number and its condition


def _loop(net, turn):
    """A Loop of `turns` turns. `turn` takes the turn's number and the vector that is carried."""
    body = net.body([*TURN, ("f4", 1)], lambda number, go, x: [go, turn(number, x)])
    turns, x = net.input(np.int64(0), "turns"), net.input(np.float32([0]), "x")
    return net.file(net.Loop(turns, "", x, body=body))


def counting_loop(regions=1):
    """It adds 1 to the vector `x` in each of its `turns`, once for each of the body's regions."""
    net = Net()

    def turn(number, x):
        for _ in range(regions - 1):
            x = net.Compress(net.Add(x, 1.0), np.array([True]))
        return net.Add(x, 1.0)

    return _loop(net, turn)


def changing_slices(extra_nodes=0):
    """A Loop whose Slice has another step in each of its `turns`, and so needs another plan."""
    net = Net()

    def turn(number, x):
        step = net.Unsqueeze(net.Add(number, np.int64(1)), np.int64([0]))
        taken = net.Slice(x, np.int64([0]), np.int64([1 << 40]), np.int64([0]), step)
        for _ in range(extra_nodes):
            taken = net.Softmax(taken)
        return net.Add(x, net.ReduceSum(taken))

    return _loop(net, turn)


def self_attention():
    """One native step, whose work is the square of the rows of `x`, and its memory only linear."""
    net = Net()
    x = net.input(np.float32([[1]]), "x")
    return net.file(net.MatMul(net.Softmax(net.MatMul(x, net.Transpose(x, perm=[1, 0]))), x))


def long_scan(side=1024):
    """A native loop with a product of `side` x `side` matrices for each element of `x`."""
    net = Net()
    body = net.body([("f4", 2), ("f4", 0)], lambda m, x: [net.Mul(net.MatMul(m, m), x)])
    start = net.Expand(net.input(np.float32([[0]]), "start"), np.int64([side, side]))
    return net.file(net.Scan(start, net.input(np.float32([1]), "x"), body=body, num_scan_inputs=1))


def folding_regions(regions):
    """Each region's plan keeps a table of its own, with as many numbers as `length` says."""
    net = Net()
    x, length = net.input(np.float32([1]), "x"), net.input(np.float16(1), "length", [])
    for start in range(regions):
        numbers = net.Range(float(start), net.Cast(length, to=1), 1.0)
        x = net.Compress(net.ReduceMax(net.Mul(x, numbers)), np.array([True]))
    return net.file(x)


def field(number, contents=b""):
    """A length-delimited field of a protobuf message."""
    header, length = bytearray([number << 3 | 2]), len(contents)
    assert number < 16
    while length >= 0x80:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length]) + contents


def with_graph_fields(fields):
    """A sound model whose graph has these encoded fields too."""
    return long_chain(2) + field(7, fields)


def _in_attribute(fields):
    return field(1, field(5, fields))


# Each takes a count, and gives a file of a few bytes for each, which gzip shrinks 1,000 times.
SWARMS = {
    "nodes": lambda n: with_graph_fields(field(1) * n),
    "initializers": lambda n: with_graph_fields(field(5) * n),
    "inputs": lambda n: with_graph_fields(field(11) * n),
    "attributes": lambda n: with_graph_fields(field(1, field(5) * n)),
    "node inputs": lambda n: with_graph_fields(field(1, field(1) * n)),
    "nodes of a branch": lambda n: with_graph_fields(_in_attribute(field(6, field(1) * n))),
    "tensors of an attribute": lambda n: with_graph_fields(_in_attribute(field(10) * n)),
    "packed attribute": lambda n: with_graph_fields(_in_attribute(field(8, bytes(n)))),
    "packed sizes": lambda n: with_graph_fields(field(5, field(1, b"\x7f" * n))),
    "value lists": lambda n: with_graph_fields(field(5, field(9, b"x") * n)),
    "metadata": lambda n: long_chain(2) + field(14) * n,
    "nodes after a group": lambda n: with_graph_fields(b"\x7b\x7c" + field(1) * n),
}


def parts_upload(parts, sent=()):
    """The body of an upload in parts. It lists `parts`, and holds those that are `sent`."""
    digests = {part: file_parts.digest_of(np.frombuffer(part, np.uint8)) for part in set(parts)}
    manifest = {"parts": [digests[p] for p in parts], "sent": {digests[p]: len(p) for p in sent}}
    text = json.dumps(manifest).encode()
    return b"".join([len(text).to_bytes(8, "little"), text, *dict.fromkeys(sent)])


def frame_of_holes(count, nbytes):
    """A frame that is nothing but holes of one size."""
    spans = np.column_stack([np.arange(count) * nbytes, np.full(count, nbytes)])
    return np.append(count, spans).astype("<i8").tobytes()


def repeated_part_upload(times=65_535, nbytes=4096):
    """An upload that sends one part, and names it so many times."""
    frame, part = frame_of_holes(times, nbytes), bytes(nbytes)
    return parts_upload([frame, *[part] * times], [frame, part])


def many_holes_upload(count=4_000_000):
    """An upload whose frame lists so many tensors of one byte."""
    frame = frame_of_holes(count, 1)
    return parts_upload([frame], [frame])


def nested_manifest_upload(count=2_700_000):
    """An upload whose manifest lists empty arrays in place of digests."""
    text = b'{"sent":{},"parts":[' + b"[]," * count + b"[]]}"
    return len(text).to_bytes(8, "little") + text
