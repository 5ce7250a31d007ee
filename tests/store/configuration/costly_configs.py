"""Small configurations and loads that ask for much memory or time."""

import base64
import json

from tests.server.samples import scaler

MIB = 1 << 20


def load_body(config, files):
    """The JSON of an HTTP `load`."""
    encoded = {f"file:{path}": base64.b64encode(data).decode() for path, data in files.items()}
    return {"parameters": {"config": json.dumps(config, separators=(",", ":")), **encoded}}


def many_warm_ups(samples=1500, versions=4):
    """A load whose warm-up samples all name one file."""
    sample = {"inputs": {"x": {"dims": [3, 36, 36], "inputDataFile": "x"}}}
    files = {f"{version}/model.onnx": scaler(2) for version in range(1, versions + 1)}
    files["warmup/x"] = bytes(3 * 36 * 36 * 4)
    return load_body({"modelWarmup": [sample] * samples}, files)


def labels_of_many_versions(versions=40):
    """A load with one large file of labels, which all its versions share."""
    config = {"versionPolicy": {"all": {}}, "output": [{"name": "means", "labelFilename": "l"}]}
    files = {f"{version}/model.onnx": scaler(2) for version in range(1, versions + 1)}
    return load_body(config, files | {"l": b"label\n" * 50_000})


def one_long_label():
    """A load whose every class has a label of 1 MiB. Ask it for the classes of many rows."""
    config = {"output": [{"name": "means", "labelFilename": "l"}]}
    return load_body(config, {"1/model.onnx": scaler(2), "l": (b"a" * MIB + b"\n") * 3})


def warm_up_with(dims):
    """A config.pbtxt for `scaler`."""
    return f'model_warmup {{ inputs {{ key: "x" value {{ dims: {dims} zero_data: true }} }} }}'


ABSURD_DIMS = {"empty-and-huge": [0, 2**62], "70-axes": [1] * 70}

# Each is a config.pbtxt within the limit on bytes.
COSTLY_TEXTS = {
    "many messages": lambda: "input{}" * (4 * MIB // 7),
    "many dims": lambda: "input { dims: [" + "1," * (2 * MIB - 20) + "1] }",
    "many lines": lambda: "\n" * 4 * MIB,
    "one long gap": lambda: " " * 4 * MIB,
    "many strings": lambda: "name: " + '"" ' * MIB,
    "a run of backslashes": lambda: 'name: "' + "\\" * 60_000 + '"',
    "many escapes": lambda: 'name: "' + "\\na" * MIB + '"',
}
COSTLY_JSON = {
    "many messages": lambda: '{"input":[' + "{}," * MIB + "{}]}",
    "many dims": lambda: '{"input":[{"dims":[' + "1," * MIB + "1]}]}",
    "too long": lambda: '{"name":"' + "a" * 5 * MIB + '"}',
}
