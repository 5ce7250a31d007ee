"""Real servers on one bucket."""

import json
import shutil
import subprocess
import sys

import pytest

import packwell as pw
from tests.remote.chaos import Chaos, scale_of
from tests.server.samples import scaler
from tests.server.tenants.support import ADMIN, tenant
from tests.store.samples import Network
from tests.support import s3
from tests.support.server import Server, clean_environment, wait_until


def serving(path, url, proxy, *flags):
    return Server(path, "--remote", url, *flags, env=ADMIN | proxy.env)


def check_chaos(folder, url, proxy):
    counts = Chaos(folder, url, proxy).run(2000)
    print(dict(counts))
    assert all(counts[each] for each in ("kills", "collected", "answers", "in doubt"))


def test_three_hosts_lose_nothing_through_kills_wipes_faults_and_gc(tmp_path, url, proxy):
    check_chaos(tmp_path, url, proxy)


@pytest.mark.cluster
@pytest.mark.skipif(not shutil.which("minio"), reason="install conda-forge's minio-server")
def test_the_same_on_minio(tmp_path, monkeypatch):
    with s3.minio(tmp_path / "minio") as port, s3.Proxy(port, orders_writes=False) as proxy:
        for name, value in proxy.env.items():
            monkeypatch.setenv(name, value)
        check_chaos(tmp_path, s3.new_url(), proxy)


def test_a_tenant_is_added_once_and_revoked_everywhere(tmp_path, url, proxy):
    def is_revoked():
        try:
            return not elsewhere.models()
        except pw.Unauthorized:
            return True

    content = Network(1, width=128).content
    with (
        serving(tmp_path / "a", url, proxy) as first,
        serving(tmp_path / "b", url, proxy, "--workers", 2) as second,
        tenant(first, "acme", push=True) as client,
        pw.Client(second.url, client.token) as elsewhere,
    ):
        elsewhere.push_model("acme.net", scaler(2))
        assert scale_of(client, "acme.net") == scale_of(elsewhere, "acme.net") == 2
        client.push_model("acme.wide", content)
        assert elsewhere.push_model("acme.copy", content)["bytes_sent"] < 2000
        wait_until(lambda: sum(row["requests"] for row in client.usage()) == 2)
        first.client.revoke_key("acme")
        wait_until(is_revoked)


def test_with_the_bucket_down_what_is_here_answers_and_changes_get_503(tmp_path, url, proxy):
    with serving(tmp_path / "a", url, proxy) as first:
        first.client.push_model("elsewhere", scaler(3))
    with serving(tmp_path / "b", url, proxy) as server:
        for scale in (1, 2):
            server.client.push_model("net", scaler(scale))
        proxy.fault = lambda *_: "fail"
        for _ in range(2):
            wait_until(lambda: not server.metric("packwell_remote_reachable"))
            assert server.client.ready()
            assert [scale_of(server.client, "net", version) for version in (1, 2)] == [1, 2]
            for name in ("elsewhere", "unknown"):
                with pytest.raises(pw.Unavailable):
                    scale_of(server.client, name)
            with pytest.raises(pw.Unavailable):
                server.client.push_model("net", scaler(4))
            with pytest.raises(pw.Unavailable):
                server.client.delete_model("net")
            server.stop()
            server.start()
        proxy.fault = lambda *_: None
        wait_until(lambda: server.metric("packwell_remote_reachable"))
        assert scale_of(server.client, "elsewhere") == 3
        assert server.client.push_model("net", scaler(4))["version"] == 3


def test_the_commands_back_up_restore_and_collect(tmp_path):
    def run(*arguments):
        command = [sys.executable, "-m", "packwell", *map(str, arguments), "--json"]
        done = subprocess.run(command, env=clean_environment(), capture_output=True, check=True)
        return json.loads(done.stdout)

    url = (tmp_path / "backups").as_uri()
    with Server(tmp_path / "store") as server:
        for scale in (1, 2):
            server.client.push_model("net", scaler(scale), keep=1)
            assert run("backup", url, "--store", server.store)["versions"] == 1
    assert run("gc", url, "--grace-seconds", 0)["removed"] > 0
    assert run("restore", url, "--store", tmp_path / "new") == {"versions": 1}
    assert run("cache", "verify", "--store", tmp_path / "new") == {"problems": []}
    with Server(tmp_path / "new") as server:
        assert scale_of(server.client, "net") == 2


def test_a_password_in_the_remote_is_refused_and_never_logged(tmp_path, proxy):
    server = serving(tmp_path, "s3://user:hunter2@models/prefix", proxy)
    with pytest.raises(AssertionError, match="the server ended"):
        server.start()
    assert "usual variables" in server.log
    assert "hunter2" not in server.log
