"""A key that pushes has its own names, its own bytes and its bases."""

import json

import numpy as np
import pytest

import packwell as pw
from packwell.formats.parts import MEDIA_TYPE, digest_of
from packwell.formats.upload import Upload
from tests.formats.huggingface.small_bert import adapter_folder, bert_folder
from tests.graph.models import Net
from tests.server.samples import assert_refused, create_upsampler, scaler
from tests.server.tenants.support import ADMIN, bearer, tenant
from tests.store.samples import Network
from tests.support.encoder import Encoder


def put(server, client, name, body):
    chunks, media_type = body
    headers = bearer(client.token) | {"content-type": media_type}
    return server.http.put(f"/api/v1/models/{name}", content=b"".join(chunks), headers=headers)


def test_a_digest_proves_nothing(server, name):
    content = Network(7, width=128).content
    with (
        tenant(server, f"{name}-a", push=True) as first,
        tenant(server, f"{name}-b", push=True) as second,
    ):
        pushed = first.push_model(f"{name}-a.net", content)
        only_digests = put(server, second, f"{name}-b.net", Upload(content).body(()))
        assert_refused(only_digests, 409, code="missing_parts")
        entries = server.client.cache()["entries"]
        again = second.push_model(f"{name}-b.net", content)
        assert (again["bytes_sent"], again["cache"]) == (len(content), pushed["cache"])
        assert again["cache"]["hits"] == 0
        assert server.client.cache()["entries"] == entries  # They do share the storage.
        copy = second.push_model(f"{name}-b.copy", content)
        assert (copy["cache"]["misses"], copy["bytes_sent"] < 2000) == (0, True)


def test_a_base_is_called_and_built_on_and_never_changed_or_pulled(server, tmp_path):
    base, tuned = Encoder(width=64).content, Encoder(width=64, head=1).content
    server.client.push_model("encoder", base)
    Encoder(width=64).adapter(tmp_path / "adapter")
    with tenant(
        server, "builder", "tuned", "adapted", "enc*", push=True, bases=["enc*"], max_bytes=50_000
    ) as client:
        assert client.push_model("tuned", tuned)["bytes_sent"] < len(tuned) / 10
        assert client.push_adapter("adapted", tmp_path / "adapter")["adapter"]["base"] == "encoder"
        for change in (
            lambda: client.push_model("encoder", tuned),
            lambda: client.push_adapter("encoder", tmp_path / "adapter"),
            lambda: create_upsampler(client, "encoder-2"),
            lambda: client.promote("encoder", 1),
            lambda: client.rollback("encoder"),
            lambda: client.delete_model("encoder"),
            lambda: client.delete_model("encoder", keep=1),
            lambda: client.pull_model("encoder", tmp_path / "stolen"),
        ):
            with pytest.raises(pw.Forbidden, match="a base of the key"):
                change()


def test_an_adapter_gives_no_hold_on_a_base_that_the_key_lacks(server, tmp_path, name):
    base = bert_folder(tmp_path / "base", seed=11)
    server.client.push_model(name, base)
    server.client.push_adapter(f"{name}.tuned", adapter_folder(tmp_path / "adapter"), base=name)
    with tenant(server, name, push=True) as client:
        assert client.model(f"{name}.tuned")["adapter"]["base"] is None
        assert_refused(
            put(server, client, f"{name}.x", Upload(base).body(())), 409, code="missing_parts"
        )
        client.pull_model(f"{name}.tuned", tmp_path / "pulled")
    assert len(list((tmp_path / "pulled").iterdir())) == 2


def test_a_key_changes_no_other_tenant_s_adapter_through_its_own_base(server, tmp_path, name):
    content = Encoder(width=128).content
    Encoder(width=128).adapter(tmp_path)
    with tenant(server, name, push=True) as client:
        client.push_model(f"{name}.base", content)
        client.push_adapter(f"{name}.own", tmp_path, base=f"{name}.base")
        server.client.push_adapter(f"other-{name}", tmp_path, base=f"{name}.base")
        replaced = client.push_model(f"{name}.base", content, version=1, precision="int8")
        assert replaced["adapters"] == {"followed": 1, "left_behind": {}}
    assert server.client.model(f"other-{name}")["precision"] is None


def test_max_bytes(server, name):
    contents = [scaler(factor, 128) for factor in range(20, 24)]
    server.client.push_model(name, contents[2])  # Another's copy makes it no cheaper.
    with tenant(server, name, push=True, max_bytes=int(2.5 * len(contents[0]))) as client:
        net = f"{name}.net"
        for content in contents[:2]:
            client.push_model(net, content)
        client.push_model(f"{name}.copy", contents[1])
        with pytest.raises(pw.StorageFull, match="max_bytes"):
            client.push_model(net, contents[2])
        with pytest.raises(pw.StorageFull, match="max_bytes"):
            create_upsampler(client, f"{name}.op", np.ones((256, 2, 2, 256), np.float32))
        assert client.model(net)["versions"] == [1, 2]
        assert client.push_model(net, contents[3], version=1)["versions"] == [1, 2]
        assert client.push_model(net, contents[2], keep=2)["versions"] == [2, 3]
        server.client.update_key(name, max_bytes=1)
        client.push_model(net, contents[1], keep=1)  # It may still shrink.
        huge = server.http.put(
            f"/api/v1/models/{net}", content=bytes(1 << 25), headers=bearer(client.token)
        )
        assert_refused(huge, 507, "the upload is past the key's max_bytes")


def test_an_adapter_keeps_its_deleted_base_on_the_bill(server, tmp_path, name):
    first, second = Encoder(width=64).content, Encoder(width=72).content
    Encoder(width=64).adapter(tmp_path)
    with tenant(server, name, push=True, max_bytes=int(1.5 * len(second))) as client:
        client.push_model(f"{name}.base", first)
        client.push_adapter(f"{name}.tuned", tmp_path, base=f"{name}.base")
        client.delete_model(f"{name}.base")
        with pytest.raises(pw.StorageFull):
            client.push_model(f"{name}.base", second)


def test_a_small_file_that_computes_vast_weights_is_charged_for_them(server, name):
    net = Net(20)
    x = net.input(np.ones((1, 512), np.float32), "x")
    ramp = net.Cast(net.Range(0, 512, 1), to=1)
    content = net.proto(net.MatMul(x, net.Add(net.Unsqueeze(ramp, [1]), ramp))).SerializeToString()
    assert server.client.push_model(name, content)["cache"]["bytes"] > 1000 * len(content)
    with (
        tenant(server, name, push=True, max_bytes=100_000) as client,
        pytest.raises(pw.StorageFull, match="max_bytes"),
    ):
        client.push_model(f"{name}.net", content)


def test_a_soft_finalized_cache_knows_only_the_key_s_weights(server, name):
    own, others, new = (Network(seed, width=32).content for seed in (30, 31, 32))
    server.client.create_cache(name)
    server.client.push_model(f"{name}.own", own, cache=name)
    server.client.push_model(f"other-{name}", others, cache=name)
    server.client.finalize("soft", name)
    with tenant(server, name, push=True) as client:
        assert client.push_model(f"{name}.copy", own, cache=name)["cache"]["misses"] == 0
        for content in (others, new):
            with pytest.raises(pw.InvalidState, match="does not hold these weights"):
                client.push_model(f"{name}.probe", content, cache=name)


def test_a_full_cache_refuses_what_another_has_stored_as_it_does_new_weights(server, name):
    others, new = scaler(40), scaler(41)
    cache = server.client.create_cache(f"{name}.cache")["name"]
    size = server.client.push_model(name, others, cache=cache)["cache"]["bytes"]
    server.client.create_cache(cache, size + 1)
    messages = set()
    with tenant(server, name, push=True) as client:
        for content in (others, new):
            with pytest.raises(pw.StorageFull) as caught:
                client.push_model(f"{name}.probe", content, cache=cache)
            messages.add(str(caught.value))
    assert len(messages) == 1


def test_a_file_name_cannot_lead_out_of_a_pulled_folder(server, name):
    parts, evil = Upload(scaler(2)).parts, np.frombuffer(b"text", np.uint8)
    sent = {**parts, digest_of(evil): evil}
    manifest = {"parts": list(parts), "side_files": {"../../evil": digest_of(evil)}}
    text = json.dumps(manifest | {"sent": {d: len(part) for d, part in sent.items()}}).encode()
    chunks = [len(text).to_bytes(8, "little"), text, *(part.tobytes() for part in sent.values())]
    with tenant(server, name, push=True) as client:
        assert put(server, client, f"{name}.net", (chunks, MEDIA_TYPE)).status_code == 201
    headers = bearer(ADMIN["PACKWELL_ADMIN_TOKEN"])
    response = server.http.get(f"/api/v1/models/{name}.net/files", headers=headers)
    assert_refused(response, 409, "outside its folder")


def test_each_change_is_logged_with_who_made_it(server, name):
    before = len(server.events("change"))
    with tenant(server, name, push=True) as client:
        net = f"{name}.net"
        for factor in (2, 3):
            client.push_model(net, scaler(factor))
        client.rollback(net)
        client.promote(net, "latest")
        client.push_model(net, scaler(4), keep=1)
        create_upsampler(client, f"{name}.op")
        with pytest.raises(pw.Forbidden):
            client.push_model("not-mine", scaler(2))
    admin = server.client
    admin.unload(net)
    admin.load(net)
    admin.delete_model(net)
    admin.create_cache(name)
    admin.prune(name)
    admin.finalize("soft", name)
    admin.delete_cache(name)
    admin.revoke_key(name)
    lines = server.events("change")[before:]
    by_tenant = ["push", "push", "rollback", "promote", "push", "delete", "put operator"]
    by_admin = ["unload", "load", "delete", "put cache", "prune cache", "finalize cache"]
    assert [(line["by"], line["action"]) for line in lines] == [
        (".admin", "create key"),
        *((name, action) for action in by_tenant),
        *((".admin", action) for action in [*by_admin, "delete cache", "revoke key"]),
    ]
    assert (lines[3]["version"], lines[6]["name"], lines[6]["versions"]) == (1, net, [1, 2])


def test_a_key_leaves_no_entries_behind_and_cannot_fill_the_registry(server, name):
    with tenant(server, name, push=True, max_bytes=400_000) as client:
        sizes = []
        for seed in range(100, 104):
            client.push_model(f"{name}.net", Network(seed, width=128).content, keep=1)
            sizes.append(server.client.cache()["bytes"])
        assert len(set(sizes)) == 1
        for number in range(23):
            client.push_model(f"{name}.{number}", scaler(2))
        with pytest.raises(pw.StorageFull, match="max_bytes"):
            client.push_model(f"{name}.one-more", scaler(2))


def test_the_client_waits_for_a_low_rate_between_the_requests_of_one_call(server, name, tmp_path):
    content = Network(8, width=128).content
    with tenant(server, name, push=True, requests_per_second=1) as client:
        client.push_model(f"{name}.net", content)
        client.pull_model(f"{name}.net", tmp_path / "net.onnx")
    assert (tmp_path / "net.onnx").read_bytes() == content
