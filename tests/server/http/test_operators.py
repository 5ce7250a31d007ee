"""Operator and cache routes."""

import gzip
import json
import zlib

import numpy as np
import pytest

import packwell as pw
from tests.server import samples
from tests.server.samples import INPUT, NPY, OUTPUT, WEIGHTS, assert_refused, output_of, tensor

DEFINITION = {"type": "deconvolution2d", "parameters": {"stride": 2}}
DEFINITION |= {"inputs": [tensor("weights", WEIGHTS)]}
REQUEST = {"inputs": [tensor("input", INPUT)]}


def run(server, name, **request):
    return server.http.post(f"/api/v1/operators/{name}/run", **request)


def test_an_operators_life(server, name, cache):
    path, definition = f"/api/v1/operators/{name}", DEFINITION | {"cache": cache}
    created = server.http.put(path, json=definition)
    assert created.status_code == 201
    body = created.json()
    assert (body["name"], body["type"]) == (name, "deconvolution2d")
    assert body["parameters"]["stride"] == [2, 2]
    assert (body["cache"]["name"], body["cache"]["hit"]) == (cache, False)
    assert server.http.get(path).json() == body
    assert body in server.client.operators()
    np.testing.assert_array_equal(output_of(run(server, name, json=REQUEST)), OUTPUT)

    twin = server.http.put(f"{path}.twin", json=definition).json()["cache"]
    assert twin == body["cache"] | {"hit": True}
    replaced = server.http.put(path, json=definition | {"inputs": [tensor("weights", -WEIGHTS)]})
    assert replaced.status_code == 200
    np.testing.assert_array_equal(output_of(run(server, name, json=REQUEST)), -OUTPUT)

    deleted = server.http.delete(path)
    assert (deleted.status_code, deleted.content) == (204, b"")
    for response in (server.http.get(path), run(server, name, json=REQUEST)):
        assert_refused(response, 404, name)


def test_setup_checks_a_shape_and_remembers_no_options(server, upsampler):
    answer = server.client.setup(upsampler, (3, 5, 7, 1), adjustment=(1, 0))
    assert answer == {
        "outputs": [{"name": "output", "shape": [3, 11, 14, 1], "datatype": "FP32"}],
        "path": "subconv2d",
    }
    assert server.client.run(upsampler, np.zeros((3, 5, 7, 1), np.float32)).shape == (3, 10, 14, 1)
    with pytest.raises(pw.InvalidParameter, match="adjustment"):
        server.client.setup(upsampler, (1, 5, 7, 1), adjustment=2)
    with pytest.raises(pw.InvalidParameter, match="'adjustmnt' is not a setup option"):
        server.client.setup(upsampler, (1, 5, 7, 1), adjustmnt=1)


@pytest.mark.parametrize(
    ("content", "headers"),
    [
        (json.dumps(REQUEST).encode(), {}),
        (json.dumps(REQUEST).encode(), {"Content-Type": "application/x-www-form-urlencoded"}),
        (json.dumps(REQUEST, indent=1).replace("\n", "\r\n").encode("utf-8-sig"), {}),
        (json.dumps({"inputs": [tensor("input", INPUT, data=INPUT.tolist())]}).encode(), {}),
        (json.dumps(REQUEST | {"parameters": {"priority": 1, "sequence_id": 0}}).encode(), {}),
        (gzip.compress(json.dumps(REQUEST).encode(), mtime=0), {"Content-Encoding": "gzip"}),
        (zlib.compress(json.dumps(REQUEST).encode()), {"Content-Encoding": "deflate"}),
        tuple(samples.binary_request(INPUT).values()),
    ],
    ids=["unlabelled", "curl", "bom", "nested", "priority", "gzip", "deflate", "binary"],
)
@pytest.mark.parametrize("chunked", [False, True])
def test_every_form_of_a_request_gives_the_same(server, upsampler, content, headers, chunked):
    content = iter([content[:3], content[3:]]) if chunked else content
    response = run(server, upsampler, content=content, headers=headers)
    np.testing.assert_array_equal(output_of(response), OUTPUT)


@pytest.mark.parametrize("saved_as", ["C<", "F<", "C>", "F>"])
def test_npy_gives_npy(server, upsampler, saved_as):
    x = np.arange(12, dtype=np.float32).reshape(2, 2, 3, 1)
    content = samples.npy(x.astype(f"{saved_as[1]}f4", order=saved_as[0]))
    for headers in (NPY, {}):
        response = run(server, upsampler, content=content, headers=headers)
        assert response.headers["content-type"] == "application/x-npy"
        assert response.content == samples.npy(samples.upsampled(x))


def test_npy_takes_its_options_from_the_query(server, upsampler):
    for text, pads in (("1,0", (1, 0)), ("1", (1, 1))):
        response = run(server, upsampler, content=samples.npy(INPUT), params={"adjustment": text})
        padded = np.pad(OUTPUT, [(0, 0), (0, pads[0]), (0, pads[1]), (0, 0)])
        assert response.content == samples.npy(padded)


def test_a_wrong_type_is_refused_with_both_named(server, upsampler):
    doubles = INPUT.astype(np.float64)
    assert_refused(run(server, upsampler, content=samples.npy(doubles)), 400, "float64", "float32")
    request = {"inputs": [tensor("input", doubles)]}
    assert_refused(run(server, upsampler, json=request), 400, "FP64", "FP32")


@pytest.mark.parametrize(
    ("request_", "status", "words"),
    [
        ({"content": b""}, 400, "inputs is missing"),
        ({"content": b"{"}, 400, "not valid JSON"),
        ({"content": b"[]"}, 400, "must be a JSON object"),
        ({"content": b"{}", "headers": NPY}, 400, "not a .npy file"),
        ({"content": b"{}", "headers": {"Content-Encoding": "gzip"}}, 400, "not valid gzip"),
        ({"content": b"{}", "headers": {"Content-Encoding": "br"}}, 422, "gzip or deflate"),
        ({"content": b"{}", "headers": {samples.JSON_LENGTH: "-1"}}, 400, "number of bytes"),
        ({"json": {"inputs": []}}, 400, "'input' is missing"),
        ({"json": {"inputs": [tensor("x", INPUT)]}}, 400, "no input 'x'"),
        ({"json": {"inputs": REQUEST["inputs"] * 2}}, 400, "given twice"),
        ({"json": {"inputs": [tensor("input", INPUT[0])]}}, 400, "shape"),
        ({"json": REQUEST | {"adjustment": 1}}, 400, "adjustment is not a known field"),
        ({"json": REQUEST | {"parameters": {"pool": 1}}}, 400, "'pool' is not a setup option"),
        ({"json": REQUEST | {"outputs": [{"name": "y"}]}}, 400, "'y' is unknown"),
    ],
)
def test_a_bad_run_names_its_cause(server, upsampler, request_, status, words):
    assert_refused(run(server, upsampler, **request_), status, words)


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"type": "lstm"}, (400, 422), "lstm"),
        ({"parameters": {"stride": 0}}, (400,), "stride"),
        ({"parameters": {"strides": 2}}, (400,), "strides"),
        ({"parameters": {"cache": "x"}}, (400,), "cache"),
        ({"inputs": []}, (400,), "weights"),
        ({"inputs": [tensor("weights", WEIGHTS), tensor("b", WEIGHTS)]}, (400,), "'b'"),
        ({"cache": "nowhere"}, (404,), "nowhere"),
    ],
)
def test_a_bad_definition_names_its_cause_and_leaves_nothing(server, name, change, status, words):
    response = server.http.put(f"/api/v1/operators/{name}", json=DEFINITION | change)
    assert response.status_code in status
    assert_refused(response, response.status_code, words)
    assert name not in [operator["name"] for operator in server.client.operators()]


def test_fp16_in_json(server, name):
    samples.create_upsampler(server.client, name, dtype="f16")
    request = {"inputs": [tensor("input", np.full((1, 1, 1, 1), 1.5, np.float16))]}
    response = run(server, name, json=request)
    assert response.json()["outputs"][0]["datatype"] == "FP16"
    np.testing.assert_array_equal(output_of(response), 1.5 * WEIGHTS)


def test_non_finite_values_survive(server, name):
    server.client.create_operator(name, "max_pooling2d", pool_size=1, output_max=np.inf)
    assert server.client.operator(name)["cache"] is None
    x = np.array([1, np.nan, np.inf, -np.inf], np.float32).reshape(1, 1, 4, 1)
    strings = [1, "NaN", "Infinity", "-Infinity"]
    for data in (strings, x.ravel().tolist()):
        content = json.dumps({"inputs": [tensor("input", x, data=data)]})
        assert run(server, name, content=content).json()["outputs"][0]["data"] == strings
    server.client.create_operator(name, "unpooling2d", pool_size=1)
    assert server.client.run(name, x, np.zeros(x.shape, np.uint32)).tobytes() == x.tobytes()


def test_a_value_out_of_range_names_the_tensor(server, name):
    server.client.create_operator(name, "max_pooling2d", pool_size=1, dtype="qu8")
    request = {"inputs": [tensor("input", np.zeros((1, 1, 1, 1), np.uint8), data=[256])]}
    assert_refused(run(server, name, json=request), 400, "'input'", "256")


def test_batch_zero(server, upsampler):
    assert server.client.run(upsampler, INPUT[:0]).shape == (0, 2, 4, 1)
    empty = run(server, upsampler, json={"inputs": [tensor("input", INPUT[:0])]})
    assert output_of(empty).shape == (0, 2, 4, 1)


def test_several_inputs_and_outputs(server, name):
    client, x = server.client, np.array([1, 4, 3, 2], np.float32).reshape(1, 2, 2, 1)
    client.create_operator(name, "argmax_pooling2d", pool_size=2)
    client.create_operator(f"{name}.undo", "unpooling2d", pool_size=2)
    pooled, index = client.run(name, x)
    assert (pooled.item(), index.item(), index.dtype) == (4, 2, np.uint32)
    assert client.run(f"{name}.undo", pooled, index).ravel().tolist() == [0, 4, 0, 0]
    assert client.setup(f"{name}.undo", (1, 3, 3, 1))["outputs"][0]["shape"] == [1, 6, 6, 1]
    assert_refused(run(server, name, content=samples.npy(x)), 400, "?output=")
    chosen = run(server, name, content=samples.npy(x), params={"output": "index"})
    assert chosen.content == samples.npy(index)


QUANTIZED = {"dtype": "qs8", "input_scale": 0.5, "output_scale": 0.25, "input_zero_point": 3}
QUANTIZED |= {"weights_scale": np.array([0.01, 0.02], np.float32)}


@pytest.mark.parametrize(
    ("kind", "type_", "weights", "parameters", "options"),
    [
        ("Convolution2D", "convolution2d", (2, 3, 3, 4), {"padding": "same"}, {}),
        ("Convolution2D", "convolution2d", (2, 3, 3, 4), QUANTIZED, {}),
        ("FullyConnected", "fully_connected", (2, 4), {"output_min": 0}, {}),
        ("AveragePooling2D", "average_pooling2d", None, {"pool_size": (2, 3)}, {}),
        ("ResizeBilinear2D", "resize_bilinear2d", None, {}, {"output_size": (7, 3)}),
    ],
)
def test_the_server_gives_what_the_library_does(
    server, name, kind, type_, weights, parameters, options
):
    random, dtype = np.random.default_rng(0), np.int8 if "dtype" in parameters else np.float32
    x = random.uniform(-9, 9, (2, 5, 6, 4)).astype(dtype)
    tensors = [random.uniform(-9, 9, weights).astype(dtype)] if weights else []
    server.client.create_operator(name, type_, *tensors, **parameters)
    found = server.client.run(name, x, **options)
    expected = getattr(pw, kind)(*tensors, **parameters)(x, **options)
    np.testing.assert_array_equal(found, expected, strict=True)
    assert found.flags.writeable


def test_finalization_follows_the_state_table(server, name, cache):
    client = server.client

    def create(suffix, weights=WEIGHTS):
        return samples.create_upsampler(client, name + suffix, weights, cache=cache)

    create("a")
    assert client.finalize("soft", cache)["state"] == "soft"
    create("b")
    with pytest.raises(pw.InvalidState):
        create("c", -WEIGHTS)
    assert client.finalize("hard", cache) == client.finalize("hard", cache)
    for refused in (
        lambda: create("d"),
        lambda: client.finalize("soft", cache),
        lambda: client.delete_cache(cache),
    ):
        with pytest.raises(pw.InvalidState):
            refused()
    np.testing.assert_array_equal(client.run(create("a"), INPUT), OUTPUT)

    stats = client.cache(cache)
    assert [stats[key] for key in ("hits", "misses", "rejected", "entries")] == [1, 2, 2, 1]
    assert stats["bytes_saved"] == stats["bytes"] > 0
    assert stats in client.caches()
    metrics = {"hits_total": 1, "misses_total": 2, "rejected_total": 2, "entries": 1}
    metrics |= {"bytes": stats["bytes"], "saved_bytes": stats["bytes"], "state": 1}
    assert {m: server.metric(f"packwell_cache_{m}", cache=cache) for m in metrics} == metrics


def test_entries_are_paged_and_pruned(server, name, cache):
    client = server.client
    names = [
        samples.create_upsampler(client, f"{name}.{n}", WEIGHTS + n, cache=cache) for n in (0, 1, 2)
    ]
    client.delete_operator(names.pop())
    entries = list(client.entries(cache))
    assert sorted(entry["users"] for entry in entries) == [[], *([user] for user in names)]
    path = f"/api/v1/caches/{cache}/entries"
    first = server.http.get(path, params={"limit": 2}).json()
    second = server.http.get(path, params={"limit": 2, "after": first["next"]}).json()
    assert (first["entries"] + second["entries"], second["next"]) == (entries, None)
    assert_refused(server.http.get(path, params={"limit": 0}), 400, "limit")
    assert client.prune(cache)["entries"] == 2

    for user in names:
        client.delete_operator(user)
    client.delete_cache(cache)
    with pytest.raises(pw.NotFound):
        client.cache(cache)


def test_a_full_cache_gives_507(server, name):
    assert server.client.create_cache(name, max_bytes=1)["max_bytes"] == 1
    response = server.http.put(f"/api/v1/operators/{name}", json=DEFINITION | {"cache": name})
    assert_refused(response, 507, "max_bytes")
