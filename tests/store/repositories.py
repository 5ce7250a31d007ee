"""Model folders of tiny models, each of which shows in its answers which file it came from."""

import numpy as np

from tests.server.samples import IMAGE, scaler

ONLY_1 = "version_policy { specific { versions: 1 } }"
ALL = "version_policy { all {} }"


def write(root, files):
    """Write files by their paths. A number stands for the model that multiplies by it."""
    root.mkdir(parents=True, exist_ok=True)
    for path, content in files.items():
        content = scaler(content) if isinstance(content, int) else content
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def factor(store, name, version=None):
    scaled = store.get(name, version).runner.run({"x": IMAGE})["scaled"]
    np.testing.assert_array_equal(scaled, scaled.flat[1] * IMAGE)
    return scaled.flat[1]


def in_service(store, name):
    return [each.version for each in store.registrations(name=name) if each.ready]


def answer(server, name, version=None):
    """The factor with which a server answers, or else its status."""
    path = f"/v2/models/{name}" + (f"/versions/{version}" if version else "")
    x = {"name": "x", "shape": IMAGE.shape, "datatype": "FP32", "data": IMAGE.ravel().tolist()}
    response = server.http.post(f"{path}/infer", json={"inputs": [x]})
    return response.json()["outputs"][0]["data"][1] if response.is_success else response.status_code


def index(server, name):
    """The reason why each version of a name is unavailable, or nothing for one that is ready."""
    rows = server.http.post("/v2/repository/index").json()
    return {int(row["version"]): row["reason"] for row in rows if row["name"] == name}
