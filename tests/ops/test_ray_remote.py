"""Two Ray nodes on loopback, each with its own cache of one bucket."""

import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import packwell as pw
from tests.manual.pages import commands
from tests.ops.support import loopback_only, running
from tests.ops.test_ray import Cluster, load_on
from tests.server.samples import IMAGE, scaler
from tests.support import s3
from tests.support.server import wait_until

SCRIPT = commands("docs/ray.md", "sh", "$PACKWELL_REMOTE")
DEPLOY, PUSH = SCRIPT.splitlines()
# Each node has one CPU, so each gets one replica. Each has its own temporary folder.
TWO_NODES = """
import os, signal, sys, ray
from ray import serve
from ray.cluster_utils import Cluster

os.mkdir("ray")
cluster = Cluster()
for node in ("first", "second"):
    cluster.add_node(
        num_cpus=1, object_store_memory=2**27, include_dashboard=False, node_ip_address="127.0.0.1",
        temp_dir=os.path.abspath(node),
    )
ray.init(address=cluster.address, _node_ip_address="127.0.0.1")
serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": int(sys.argv[1])})
print("address", cluster.address, flush=True)
signal.pause()
"""


@pytest.mark.cluster
def test_a_tenant_pushed_under_load_answers_from_both_nodes_and_no_request_fails():
    pytest.importorskip("ray.serve", reason="Ray is missing: install the ray extra")
    with (
        loopback_only(),
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary,
        s3.moto() as port,
    ):
        folder = Path(temporary)
        cluster, log = Cluster(folder), folder / "driver.log"
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        cluster.env |= s3.credentials(port) | {"RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING": "0"}
        cluster.env |= {"PACKWELL_REMOTE": s3.new_url(), "PACKWELL_ADMIN_TOKEN": "admin"}

        def address():
            assert cluster.leader.poll() is None, log.read_text()
            return re.search(r"^address (\S+)\n", log.read_text(), re.MULTILINE)

        def nodes_with(name):
            found = folder.glob(f"*/packwell/*/caches/{name}.*/entries/*/*")
            return {path.relative_to(folder).parts[0] for path in found}

        driver = [sys.executable, "-c", TWO_NODES, str(cluster.port)]
        with running(driver, log, cwd=folder, env=cluster.env) as cluster.leader:
            cluster.env["RAY_ADDRESS"] = wait_until(address, "Ray")[1]
            cluster.env["RAY_AUTH_TOKEN_PATH"] = str(folder / ".ray/auth_token")
            cluster.shell(DEPLOY)
            admin = pw.Client(cluster.url, "admin")
            with pytest.raises(pw.Forbidden):
                cluster.client.push_model("net", scaler(2))
            admin.push_model("net", scaler(2))
            admin.create_cache("own")
            with load_on(cluster) as results:
                cluster.shell(f"{PUSH} --cache own")
                for _ in range(20):  # With no header for routing, either replica answers.
                    curl = "curl -fsS --data-binary @input.npy -o output.npy"
                    cluster.shell(f"{curl} localhost:8000/v2/models/tenant/infer?output=scaled")
                    np.testing.assert_array_equal(np.load(folder / "output.npy"), 3 * IMAGE)
            assert set(results) == {2}
            assert nodes_with("own") == {"first", "second"}, [*folder.glob("*/packwell")]
