"""The commands for TLS, for keys and for buckets run as they are printed."""

import json
import shutil
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

from tests.manual.pages import commands, run_shell, serving
from tests.ops.support import free_port
from tests.server.process.certificates import make_certificates
from tests.server.samples import IMAGE, scaler
from tests.support import s3
from tests.support.server import Server

pytestmark = pytest.mark.breadth


@pytest.fixture(scope="module")
def bucket():
    """The variables that lead to moto, which has the manual's bucket."""
    with s3.moto() as port:
        httpx.put(f"http://127.0.0.1:{port}/my-bucket", trust_env=False).raise_for_status()
        yield s3.credentials(port)


def assert_serves_net(server):
    np.testing.assert_array_equal(server.client.infer("net", IMAGE)["scaled"], 2 * IMAGE)


def test_tls(tmp_path):
    make_certificates(tmp_path)
    shutil.copy(tmp_path / "chain.pem", tmp_path / "fullchain.pem")
    shutil.copy(tmp_path / "server.key", tmp_path / "key.pem")
    serve = commands("docs/deployment.md", "sh", "--tls-cert")
    with serving(serve, tmp_path, ca_file=tmp_path / "root.pem") as server:
        assert server.url.startswith("https://") and server.grpc
        assert server.client.models() == []


def test_starting_a_server_with_an_admin_token(tmp_path):
    port = free_port()
    address = SimpleNamespace(port=port, url=f"http://127.0.0.1:{port}")
    start = commands("docs/tenants.md", "sh", "packwell serve")
    script = f"trap 'kill $!; wait' EXIT\n{start}echo\npackwell keys create k --models k --json"
    printed = run_shell(script, address, tmp_path, PACKWELL_PORT=str(port))
    assert json.loads(printed.splitlines()[-1])["token"]  # Only an admin token can create a key.


def test_hosts_share_a_bucket_and_gc_keeps_what_they_use(bucket, tmp_path):
    serve = commands("docs/remote.md", "sh", "packwell serve")
    with serving(serve.replace("/var/cache/packwell", "first"), tmp_path, env=bucket) as server:
        server.client.push_model("net", scaler(2))
    printed = run_shell(commands("docs/remote.md", "sh", "packwell gc"), None, tmp_path, **bucket)
    assert printed.startswith("Removed 0 files")
    with serving(serve.replace("/var/cache/packwell", "second"), tmp_path, env=bucket) as server:
        assert_serves_net(server)


def test_a_backup_is_restored(bucket, tmp_path):
    script = commands("docs/remote.md", "sh", "packwell backup").replace("/var/lib/", "")
    with Server(tmp_path / "packwell") as server:
        server.client.push_model("net", scaler(2))
        run_shell(script, None, tmp_path, **bucket)
    with Server(tmp_path / "restored") as server:
        assert_serves_net(server)
