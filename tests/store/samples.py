"""Small operators and models, each with its own right answer."""

import io
import sqlite3
from contextlib import closing

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def noise(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= 1e-4 * np.ptp(expected)


def _tensor(name, array):
    return {"name": name, "shape": array.shape, "datatype": "FP32", "data": array.ravel().tolist()}


class Upsampler:
    """A deconvolution whose 2 x 2 kernel equals its stride."""

    type = "deconvolution2d"

    def __init__(self, seed, channels=4):
        self.weights = noise(seed, channels, 2, 2, channels)
        self.bias = noise((seed, 1), channels)
        self.channels = channels

    def put(self, store, name, parameters=None, **options):
        tensors = {"weights": self.weights, "bias": self.bias}
        return store.put_operator(name, self.type, parameters or {"stride": 2}, tensors, **options)

    def input(self, height=3, width=2):
        return noise(0, 1, height, width, self.channels)

    def expected(self, x):
        y = np.einsum("nhwi,oyxi->nhywxo", x, self.weights, dtype=np.float64, optimize=True)
        return y.reshape(1, 2 * x.shape[1], 2 * x.shape[2], -1) + self.bias

    def check(self, store, name):
        x = self.input()
        assert_close(store.get(name).runner(x), self.expected(x))

    def send(self, http, name):
        inputs = [_tensor("weights", self.weights), _tensor("bias", self.bias)]
        body = {"type": self.type, "parameters": {"stride": 2}, "inputs": inputs}
        return http.put(f"/api/v1/operators/{name}", json=body)

    def call(self, http, name, x=None):
        body = io.BytesIO()
        np.save(body, self.input() if x is None else x)
        headers = {"Content-Type": "application/x-npy"}
        return http.post(f"/api/v1/operators/{name}/run", content=body.getvalue(), headers=headers)

    def answered(self, http, name, *size):
        x = self.input(*size)
        response = self.call(http, name, x)
        assert response.status_code == 200, response.text
        assert_close(np.load(io.BytesIO(response.content)), self.expected(x))


class Network:
    """A backbone (convolution, normalization, ReLU) that all share, and a head from `seed`."""

    def __init__(self, seed, width=128):
        self.width = width
        self.tensors = {
            "backbone": noise(1000, width, width, 1, 1),
            "scale": noise(1001, width),
            "shift": noise(1002, width),
            "mean": noise(1003, width),
            "variance": noise(1004, width) ** 2 + 1,
            "head": noise(seed, 10, width, 1, 1),
        }

    def proto(self):
        nodes = [
            helper.make_node("Conv", ["x", "backbone"], ["a"]),
            helper.make_node(
                "BatchNormalization", ["a", "scale", "shift", "mean", "variance"], ["b"]
            ),
            helper.make_node("Relu", ["b"], ["c"]),
            helper.make_node("Conv", ["c", "head"], ["y"]),
        ]
        x, y = (
            helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", channels, "h", "w"])
            for name, channels in (("x", self.width), ("y", 10))
        )
        weights = [numpy_helper.from_array(array, name) for name, array in self.tensors.items()]
        graph = helper.make_graph(nodes, "network", [x], [y], weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)

    @property
    def content(self):
        return self.proto().SerializeToString()

    def save(self, path, **options):
        path.parent.mkdir(parents=True, exist_ok=True)
        if location := options.get("location"):
            (path.parent / location).unlink(missing_ok=True)  # onnx would append to it.
        onnx.save(self.proto(), path, save_as_external_data=bool(location), **options)

    def input(self):
        return noise(0, 1, self.width, 2, 3)

    def expected(self, x):
        t = {name: array.squeeze().astype(np.float64) for name, array in self.tensors.items()}
        a = x.transpose(0, 2, 3, 1) @ t["backbone"].T
        b = (a - t["mean"]) / np.sqrt(t["variance"] + 1e-5) * t["scale"] + t["shift"]
        return (np.maximum(b, 0) @ t["head"].T).transpose(0, 3, 1, 2)

    def check(self, store, name, version=None):
        x = self.input()
        assert_close(store.get(name, version).runner.run({"x": x})["y"], self.expected(x))

    def send(self, http, name):
        return http.put(f"/api/v1/models/{name}", content=self.content)

    def answered(self, http, name):
        x = self.input()
        response = http.post(f"/v2/models/{name}/infer", json={"inputs": [_tensor("x", x)]})
        assert response.status_code == 200, response.text
        (y,) = response.json()["outputs"]
        assert_close(np.reshape(y["data"], y["shape"]), self.expected(x))


def source_files(store_path):
    return sorted((store_path / "sources").iterdir())


def size_of(files):
    return sum(path.stat().st_size for path in files)


def in_format_1(store_path):
    """Take out of a closed store's registry all that later formats have added."""
    with closing(sqlite3.connect(store_path / "registry.sqlite")) as connection:
        connection.executescript(
            """
            DROP TABLE names; DROP TABLE name_copies; DROP INDEX registrations_in_service;
            DROP TABLE keys; DROP TABLE key_copies;
            DROP TABLE remote; DROP TABLE remote_position; DROP TABLE fetched;
            DROP TABLE usage; DROP TABLE sums; DROP TABLE removals;
            DROP TABLE head_copies; DROP TABLE body_copies; DROP TABLE cache_copies;
            DROP INDEX tensors_by_digest_copy;
            ALTER TABLE caches DROP checksum;
            ALTER TABLE registrations DROP head_checksum;
            ALTER TABLE registrations DROP body_checksum;
            UPDATE registrations SET definition = json_object(
                'parts', json_extract(definition, '$.source.parts'),
                'blueprint', json_extract(definition, '$.graph')
            ) WHERE kind = 'model';
            PRAGMA user_version = 1
            """
        )
