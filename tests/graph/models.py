"""Builds small ONNX models, and runs them on packwell and on ONNX Runtime."""

import itertools

import numpy as np
from onnx import helper, numpy_helper

import packwell as pw
from packwell.formats.onnx.reader import import_onnx
from packwell_kernels.codegen import compiler


class Net:
    """`net.Conv(x, weights, pads=...)` adds a node. Arrays and numbers become initializers."""

    def __init__(self, opset=19):
        self.opset = opset
        self.nodes, self.initializers, self.inputs, self.feeds = [], [], [], {}
        self._numbers = itertools.count()

    def input(self, array, name=None, shape=...):
        """Every axis is free, unless `shape` says otherwise."""
        name = name or f"x{len(self.inputs)}"
        self.feeds[name] = array = np.asarray(array)
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        shape = [None] * array.ndim if shape is ... else shape
        self.inputs.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def constant(self, value):
        array = np.asarray(value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray):
            array = array.astype(np.float32)
        self.initializers.append(numpy_helper.from_array(array, f"c{len(self.initializers)}"))
        return self.initializers[-1].name

    def __getattr__(self, op):
        def add(*inputs, outputs=1, **attributes):
            names = [i if isinstance(i, str) else self.constant(i) for i in inputs]
            number = next(self._numbers)
            made = [f"t{number}_{n}" for n in range(outputs)]
            self.nodes.append(helper.make_node(op, names, made, f"n{number}", **attributes))
            return made[0] if outputs == 1 else made

        return add

    def body(self, inputs, build):
        """A subgraph whose inputs have these types and ranks. `build` takes their names."""
        outer, self.nodes = self.nodes, []
        infos = [
            helper.make_tensor_value_info(
                f"i{next(self._numbers)}",
                helper.np_dtype_to_tensor_dtype(np.dtype(t)),
                [None] * rank,
            )
            for t, rank in inputs
        ]
        made = [self.Identity(name) for name in build(*(info.name for info in infos))]
        nodes, self.nodes = self.nodes, outer
        return helper.make_graph(
            nodes, "body", infos, map(helper.make_empty_tensor_value_info, made)
        )

    def proto(self, *outputs):
        infos = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "net", self.inputs, infos, self.initializers)
        opsets = [helper.make_opsetid("", self.opset)]
        opsets += [helper.make_opsetid(name, 1) for name in {n.domain for n in self.nodes} - {""}]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def file(self, *outputs):
        return self.proto(*outputs).SerializeToString()

    def run(self, *outputs, fuse=True, **options):
        model = pw.Model(self.file(*outputs), fuse=fuse, **options)
        results = list(model.run(self.feeds).values())
        return results[0] if len(outputs) == 1 else results

    def check(self, *outputs, tolerance=1e-4, **options):
        """Compares with ONNX Runtime, with fusion on and off."""
        file = self.file(*outputs)
        expected = reference(file, self.feeds)
        for fuse in (True, False):
            model = pw.Model(file, fuse=fuse, **options)
            assert_agree(model.run(self.feeds), expected, tolerance)

    def check_cached(self, *outputs, layers, rare=0, **options):
        """Compares with ONNX Runtime, after checking what a load leaves to do."""
        file, cache = self.file(*outputs), pw.WeightsCache()
        first, second = (pw.Model(file, cache=cache) for _ in range(2))
        assert (len(first.entries), len(first.rare_path)) == (layers, rare)
        assert [entry.hit for entry in second.entries] == [True] * layers
        kernels = compiler.loaded.kernels
        first.run(self.feeds)
        assert compiler.loaded.kernels == kernels
        self.check(*outputs, **options)

    def ops(self, *outputs):
        """The operations that are left after simplification."""
        return [node.op for node in import_onnx(self.file(*outputs)).graph().nodes]


def reference(model, feeds, optimize=False):
    import onnxruntime  # Late, since it crashes under qemu, where the other helpers are needed.

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, feeds), strict=True))


def assert_agree(actual, expected, tolerance):
    """Floats within `tolerance` of the expected range, zero included. Integers exactly."""
    assert actual.keys() == expected.keys()
    for name, want in expected.items():
        got = actual[name]
        assert (got.dtype, got.shape) == (want.dtype, want.shape), name
        finite = want[np.isfinite(want)].astype(np.float64)
        span = finite.max(initial=0) - finite.min(initial=0) if want.dtype.kind == "f" else 0
        np.testing.assert_allclose(got.astype(np.float64), want, 0, tolerance * span, err_msg=name)


def noise(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def integers(dtype, *shape, seed=0, halved=False):
    """Any values of the type. Without VNNI, ONNX Runtime saturates unless weights are halved."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = np.random.default_rng([seed, *shape]).integers(low, high, shape, dtype, endpoint=True)
    return values // 2 if halved else values
