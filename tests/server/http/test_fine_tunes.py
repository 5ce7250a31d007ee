"""Uploads in parts, adapters, pages and the memory budget, against real servers."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import packwell as pw
from packwell.formats import parts as file_parts
from packwell.formats.onnx import parts as onnx_parts
from tests.graph.models import noise
from tests.server.samples import assert_refused, create_upsampler
from tests.store.samples import source_files
from tests.support.encoder import FEEDS, Encoder, assert_logits
from tests.support.server import Server, clean_environment, wait_until


def family(seed, head=0):
    """Models whose table no other test's have."""
    return Encoder(head=head, tensors={"words.weight": noise(500, 40, seed=seed)})


def in_parts(content, sent=None):
    parts = {file_parts.digest_of(part): part.tobytes() for part in onnx_parts.split(content)}
    digests = list(map(file_parts.digest_of, onnx_parts.split(content)))
    return digests, {digest: parts[digest] for digest in (parts if sent is None else sent)}


def put_parts(server, name, digests, sent):
    manifest = json.dumps({"parts": digests, "sent": {d: len(p) for d, p in sent.items()}}).encode()
    body = b"".join([len(manifest).to_bytes(8, "little"), manifest, *sent.values()])
    return server.http.put(
        f"/api/v1/models/{name}", content=body, headers={"content-type": file_parts.MEDIA_TYPE}
    )


def test_a_further_upload_sends_only_what_the_server_lacks(server, name, tmp_path):
    server.client.push_model(name, family(1).content)
    (tmp_path / "tuned.onnx").write_bytes((tuned := family(1, head=77)).content)
    pieces = []
    answer = server.client.push_model(f"{name}-b", tmp_path / "tuned.onnx", progress=pieces.append)
    assert answer["bytes_sent"] == sum(pieces) < 8000 < len(tuned.content) / 10
    assert (answer["cache"]["hits"], answer["cache"]["misses"]) == (13, 1)
    assert_logits(server.client.infer(f"{name}-b", FEEDS), tuned.logits)


def test_the_server_checks_every_part(server, name):
    digests, parts = in_parts(family(2).content)
    before, (frame, table, *_) = source_files(server.store), digests
    longer = onnx_parts.split(family(2).content)[0].copy()
    longer[16:24] = list((1 << 40).to_bytes(8, "little"))
    forged = file_parts.digest_of(longer)
    for listed, sent, status, message in [
        (digests, parts | {table: parts[table][::-1]}, 400, "another digest"),
        (digests[:-1], parts, 400, "no part of the file"),
        ([*digests, table], parts, 400, "another number of parts"),
        ([frame, *digests[:0:-1]], parts, 400, "sizes"),
        ([table], {table: parts[table]}, 400, "not a frame"),
        (["../" * 20 + "abcd"], {}, 400, "pattern"),
        ([forged], {forged: longer.tobytes()}, 413, "--max-model-bytes"),
    ]:
        assert_refused(put_parts(server, name, listed, sent), status, message)
    lacking = put_parts(server, name, digests, {frame: parts[frame]})
    assert_refused(lacking, 409, "lacks", code="missing_parts")
    assert source_files(server.store) == before
    assert put_parts(server, name, digests, parts).status_code == 201
    assert_logits(server.client.infer(name, FEEDS), family(2).logits)


def test_a_damaged_part_is_sent_again(server, name):
    server.client.push_model(name, family(3).content)
    path = server.store / f"sources/{in_parts(family(3).content)[0][1]}.safetensors"
    damaged = path.read_bytes()[:-1] + b"?"
    path.unlink()
    path.write_bytes(damaged)
    assert 80_000 < server.client.push_model(name, family(3).content)["bytes_sent"] < 90_000
    assert_logits(server.client.infer(name, FEEDS), family(3).logits)


def test_a_client_that_dies_leaves_nothing(server, name):
    before = sorted(path for path in server.store.rglob("*") if "sqlite" not in path.name)
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        head = f"PUT /api/v1/models/{name} HTTP/1.1\r\nHost: x\r\nContent-Length: 9000000\r\n"
        connection.sendall(
            f"{head}Content-Type: {file_parts.MEDIA_TYPE}\r\n\r\n".encode() + bytes(5_000_000)
        )
    wait_until(lambda: any(e["path"].endswith(name) for e in server.events("request")))
    assert server.http.get(f"/api/v1/models/{name}").status_code == 404
    assert sorted(path for path in server.store.rglob("*") if "sqlite" not in path.name) == before


def test_create_only_and_the_next_version(server, name):
    client, content, only = server.client, Encoder().content, {"if-none-match": "*"}
    with ThreadPoolExecutor(4) as pool:
        racing = pool.map(
            lambda _: server.http.put(f"/api/v1/models/{name}", content=content, headers=only),
            range(4),
        )
        assert sorted(each.status_code for each in racing) == [201, 412, 412, 412]
        added = pool.map(lambda _: client.push_model(name, content, version="next"), range(4))
        assert sorted(each["version"] for each in added) == [2, 3, 4, 5]
    with pytest.raises(pw.AlreadyExists):
        client.push_model(name, content, version=3, create_only=True)
    assert client.push_model(name, content, version=9, create_only=True)["versions"][-2:] == [5, 9]
    create_upsampler(client, f"{name}-up")
    body = {"type": "max_pooling2d", "parameters": {"pool_size": 2}}
    assert_refused(
        server.http.put(f"/api/v1/operators/{name}-up", json=body, headers=only), 412, "exists"
    )
    assert_refused(server.http.put("/api/v1/caches/default", headers=only), 412, "exists")


def test_adapters_from_the_client_curl_and_the_command(server, name, cache, tmp_path):
    base = family(4)
    merged = base.adapter(
        tmp_path, modules=["layer.0.key", "pooler.dense"], base_model_name_or_path=f"someone/{name}"
    )
    server.client.push_model(name, base.content, cache=cache)
    answer = server.client.push_adapter(f"{name}-a", tmp_path, base=name, base_version=1)
    assert answer["adapter"] == {
        "base": name,
        "base_version": 1,
        "absent_modules": ["pooler.dense"],
    }
    assert (answer["cache"]["name"], answer["cache"]["misses"]) == (cache, 2)
    files = ["-F", "a=@adapter_config.json", "-F", "b=@adapter_model.safetensors"]
    for command in (
        ["curl", "-fsS", "-X", "PUT", *files, f"{server.url}/api/v1/models/{name}-b?base={name}"],
        [
            sys.executable,
            "-m",
            "packwell",
            "push",
            f"{name}-c",
            ".",
            "--url",
            server.url,
            "--version",
            "next",
        ],
    ):
        printed = subprocess.check_output(
            command, cwd=tmp_path, env=clean_environment(no_proxy="*"), text=True
        )
        assert "pooler.dense" in printed
    for suffix in "abc":
        assert_logits(server.client.infer(f"{name}-{suffix}", FEEDS), merged.logits)
    path, half = f"/api/v1/models/{name}-d", {"x": ("adapter_config.json", b"{}")}
    assert_refused(server.http.put(path, files=half), 400, "adapter_model.safetensors")
    assert_refused(server.http.put(f"{path}?base={name}", content=base.content), 400, "adapter")
    assert_refused(
        server.http.put(path, content=b"--", headers={"content-type": "multipart/form-data"}),
        400,
        "form",
    )


@pytest.fixture(scope="module")
def tenants(tmp_path_factory):
    """Two workers with room for the base and three of its six tenants, and the tenants' logits."""
    folder = tmp_path_factory.mktemp("tenants")
    (folder / "models").mkdir()
    (folder / "models/encoder.onnx").write_bytes(Encoder().content)
    logits = {f"t{n}": Encoder().adapter(folder / f"models/t{n}/1", n).logits for n in range(6)}
    model = pw.Model(Encoder().content, adapter=folder / "models/t0/1")
    sizes = [entry.nbytes for entry in (*model.tables, *model.entries)]
    flags = ["--models", folder / "models", "--memory-budget", sum(sizes) + 2 * sum(sizes[-2:])]
    with Server(folder / "store", *flags, "--workers", 2, "--max-model-series", 2) as server:
        wait_until(lambda: len(server.events("ready")) == 2)
        yield server, logits, sum(sizes[:-2])


def test_a_budget_across_workers_with_bounded_series(tenants):
    server, logits, shared = tenants

    def call(turn):
        with pw.Client(server.url) as client:  # A new connection may reach either worker.
            assert_logits(client.infer(f"t{turn % 6}", FEEDS), logits[f"t{turn % 6}"])

    assert server.metric("packwell_loaded_models") == 0
    # Only calls in turn have exact counts: a model may be admitted again before a worker drops it.
    list(map(call, range(6)))
    assert server.metric("packwell_model_evictions_total") == 3
    assert server.metric("packwell_model_load_wait_seconds_count") == 6
    wait_until(lambda: server.metric("packwell_model_loads_total") == 6)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(6, 60)))
    assert server.metric("packwell_loaded_models") == 3
    assert server.metric("packwell_loaded_bytes") == server.metric("packwell_memory_budget_bytes")
    assert (
        server.metric("packwell_cache_saved_bytes")
        == server.client.cache()["bytes_saved"]
        == 2 * shared
    )
    assert (
        server.metric("packwell_cache_saved_all_bytes")
        == server.client.cache()["bytes_saved_total"]
        == 6 * shared
    )
    assert server.metric("packwell_model_evictions_total") > 3
    assert server.metric("packwell_registered", state="ready") == 7
    assert server.client.metrics().count("packwell_inference_seconds_count") == 3
    assert server.metric("packwell_inferences_total", model=".other") == 40
    counts = server.http.get("/v2/models/stats").json()["model_stats"]
    assert [each["execution_count"] for each in counts] == [0] + [10] * 6


@pytest.mark.parametrize(
    ("route", "key"), [("/api/v1/models", "models"), ("/v2/models/stats", "model_stats")]
)
@pytest.mark.parametrize("limit", [1, 3, 7, 8])
def test_pages(tenants, route, key, limit):
    client, found, after = tenants[0].http, [], ""
    while after is not None:
        page = client.get(route, params={"limit": limit, "after": after}).json()
        assert 0 < len(page[key]) <= limit
        found, after = found + page[key], page["next"]
    assert client.get(route).json() == {key: found}
    index = client.post("/v2/repository/index?limit=2&after=t0").json()
    assert [each["name"] for each in index] == ["t1", "t2"]
