"""The dashboard, the alert rules and the compose file, with a real Prometheus."""

import json
import math
import re
import sys
from contextlib import ExitStack, suppress

import httpx
import pytest
import yaml

import packwell as pw
from packwell.server.monitoring.prometheus import FAMILIES
from packwell.store import pack
from tests.formats.huggingface.small_bert import bert_folder
from tests.ops.support import free_port, program, run, running
from tests.server.samples import IMAGE, scaler
from tests.support.paths import ROOT
from tests.support.server import PATIENCE, Server, wait_until

DOCKER = ROOT / "docker"
RULES = DOCKER / "prometheus/alerts.yml"
PANELS = json.loads((DOCKER / "grafana/dashboard.json").read_text())["panels"]
QUERIES = {
    (panel["title"], target["legendFormat"]): target["expr"]
    for panel in PANELS
    for target in panel.get("targets", ())
}
MERGED = [name for name, expression in QUERIES.items() if "packwell_run_" in expression]
REMOTE = [name for name, query in QUERIES.items() if re.search("packwell_(remote|store)_", query)]
TOKENS = {"PACKWELL_TOKEN": "reader", "PACKWELL_ADMIN_TOKEN": "admin"}


def read_yaml(name):
    return yaml.safe_load((DOCKER / name).read_text())


def test_queries_and_rules_name_only_metrics_that_exist():
    suffixes = {"counter": ["_total"], "gauge": [""], "histogram": ["_bucket", "_count", "_sum"]}
    served = {name + end for name, (kind, _) in FAMILIES.items() for end in suffixes[kind]}
    for path in (RULES, DOCKER / "grafana/dashboard.json"):
        named = set(re.findall(r"packwell_(\w+)", path.read_text()))
        assert named
        assert named <= served


def test_every_alert_has_a_case_and_is_documented():
    alerts = set(re.findall(r"alert: (\w+)", RULES.read_text()))
    for path in ("tests/ops/alerts.yml", "docs/monitoring.md"):
        assert set(re.findall(r"Packwell[A-Z]\w+", (ROOT / path).read_text())) == alerts


def test_the_compose_file_mounts_what_each_service_is_told_to_read():
    services = read_yaml("compose.yaml")["services"]
    mounts = [mount.split(":") for service in services.values() for mount in service["volumes"]]
    files = {inside: DOCKER / outside for outside, inside, *_ in mounts if outside[0] == "."}
    assert all(file.is_file() for file in files.values())
    published = {name: service["ports"][0].split(":") for name, service in services.items()}
    assert {address for address, _, _ in published.values()} == {"127.0.0.1"}
    listening = [f"{name}:{port}" for name, (_, _, port) in published.items()]

    config = read_yaml("prometheus/prometheus.yml")
    (job,) = config["scrape_configs"]
    assert job["static_configs"][0]["targets"][0] in listening
    assert files[f"/etc/prometheus/{config['rule_files'][0]}"] == RULES
    token = f"/etc/prometheus/{job['authorization']['credentials_file']}"
    assert services["prometheus"]["configs"][0]["target"] == token

    (source,) = read_yaml("grafana/datasource.yml")["datasources"]
    assert source["url"].removeprefix("http://") in listening
    home = services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert files[home].name == "dashboard.json"
    assert home.startswith(read_yaml("grafana/provider.yml")["providers"][0]["options"]["path"])


@pytest.mark.cluster
def test_the_compose_file_fits_the_specification():
    pytest.importorskip("check_jsonschema", reason="install the cluster extra")
    schema = ("--builtin-schema", "vendor.compose-spec")
    run(sys.executable, "-m", "check_jsonschema", *schema, *DOCKER.glob("compose*.yaml"))


@pytest.mark.cluster
def test_each_alert_fires_for_its_fault_and_then_clears():
    promtool = program("promtool", "prometheus")
    run(promtool, "check", "rules", "--lint-fatal", RULES)
    run(promtool, "test", "rules", ROOT / "tests/ops/alerts.yml")


class Watched:
    """Four servers and the Prometheus that scrapes them."""

    def __init__(self, servers, prometheus):
        self.servers, self._prometheus = servers, prometheus

    def query(self, expression):
        answer = self._prometheus.post("/api/v1/query", data={"query": expression})
        assert answer.status_code == 200, f"{expression}: {answer.text}"
        return answer.json()["data"]["result"]

    def dashboard(self, server):
        """Each query's finite values, with one server chosen."""
        self.servers[server].client.infer("first", IMAGE)
        instance = f"127.0.0.1:{self.servers[server].port}"
        chosen = {
            "job": ".*",
            "cache": ".*",
            "instance": instance,
            "__rate_interval": "1m",
            "__range": "1m",
        }
        shown = {}
        for name, expression in QUERIES.items():
            result = self.query(re.sub(r"\$(\w+)", lambda match: chosen[match[1]], expression))
            values = [float(series["value"][1]) for series in result]
            shown[name] = list(filter(math.isfinite, values))
            labels = set(re.findall(r"\{\{(\w+)\}\}", name[1]))
            assert all(labels <= series["metric"].keys() for series in result), name
        return shown

    def settled(self, server):
        """The dashboard, once Prometheus has seen runs."""
        wait_until(lambda: self.dashboard(server)["Latency", "p99"], "two scrapes")
        return self.dashboard(server)

    def alerts(self, server):
        firing = f'ALERTS{{instance="127.0.0.1:{self.servers[server].port}"}}'
        return {series["metric"]["alertname"] for series in self.query(firing)}


def start_prometheus(stack, folder, servers):
    """With the compose file's configuration, but for its targets and its pace."""
    config = read_yaml("prometheus/prometheus.yml")
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    targets = [f"127.0.0.1:{server.port}" for server in servers.values()]
    config["scrape_configs"][0]["static_configs"] = [{"targets": targets}]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    (folder / "packwell-token").write_text(TOKENS["PACKWELL_TOKEN"])
    (folder / RULES.name).symlink_to(RULES)
    run(program("promtool", "prometheus"), "check", "config", folder / "prometheus.yml")

    address, log = f"127.0.0.1:{free_port()}", folder / "prometheus.log"
    command = [program("prometheus", "prometheus"), f"--web.listen-address={address}"]
    command += [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
    process = stack.enter_context(running(command, log))
    http = httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=PATIENCE)

    def ready():
        assert process.poll() is None, log.read_text()
        with suppress(httpx.TransportError):
            return http.get("/-/ready").is_success

    wait_until(ready, "Prometheus")
    stack.callback(http.close)
    return http


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    program("prometheus", "prometheus")
    folder = tmp_path_factory.mktemp("monitoring")
    models = folder / "models"
    models.mkdir()
    for name, factor in (("first", 2), ("twin", 2), ("triplet", 2), ("other", 3)):
        (models / f"{name}.onnx").write_bytes(scaler(factor))
    pack(folder / "baked", models, finalize="hard")
    live = "--models", models, "--memory-budget", 1 << 20
    flags = {"live": live, "baked": ("--read-only",), "foreign": ("--read-only",)}
    with ExitStack() as stack:
        servers = {}
        for name, store in (("live", "live"), ("baked", "baked"), ("foreign", "baked")):
            env = TOKENS | ({"PACKWELL_TARGET": "generic"} if name == "foreign" else {})
            servers[name] = stack.enter_context(Server(folder / store, *flags[name], env=env))
        (bucket := folder / "bucket").mkdir()
        with_remote = Server(folder / "texts", "--remote", bucket.as_uri(), env=TOKENS)
        servers["texts"] = stack.enter_context(with_remote)
        servers["live"].client.create_cache("default", max_bytes=1 << 20)
        yield Watched(servers, start_prometheus(stack, folder, servers))


def empty_queries(shown):
    return [name for name, values in shown.items() if not values]


@pytest.mark.cluster
def test_the_size_of_merged_runs_is_shown(watched, tmp_path):
    client, tenants = watched.servers["texts"].client, ["billing", "login"]
    bert_folder(tmp_path, "SequenceClassification", ["ham", "spam"])
    client.push_model("first", scaler(2))
    for name in tenants:
        client.push_model(name, tmp_path)

    def after_a_run():
        client.classify(tenants, "a b c")
        shown = watched.dashboard("texts")
        return all(shown[name] for name in MERGED) and shown

    shown, tokens = wait_until(after_a_run, "two scrapes"), client.classify("login", "a b c").tokens
    means = {title: shown[title, legend][0] for title, legend in MERGED if legend != "p90"}
    expected = {"Tokens in a run": tokens, "Tenants in a run": 2, "Requests in a run": 1}
    assert means == pytest.approx(expected | {"Runs saved": 0.5})


@pytest.mark.cluster
def test_a_hosts_remote_is_shown(watched):
    shown = watched.settled("texts")
    reachable, behind, stored = (shown[name][0] for name in REMOTE)
    assert reachable == 1 and behind >= 0 and stored > 0


@pytest.mark.cluster
def test_every_other_query_has_data_for_a_writable_store(watched):
    client = watched.servers["live"].client
    client.unload("other")
    for name in ("other", "first", "twin", "triplet"):
        client.load(name)
    wait_until(
        lambda: empty_queries(watched.dashboard("live")) == MERGED + REMOTE, "the other data"
    )
    shown, cache = watched.dashboard("live"), client.cache("default")
    assert shown["Hit ratio", "Hit ratio"] == [0.5]
    assert shown["Stored", "Stored"] == [cache["bytes"]]
    assert shown["Memory saved", "Memory saved"] == [cache["bytes_saved"]] == [cache["bytes"]]
    assert shown["Memory budget", "loaded"] == [cache["bytes"]]
    assert shown["What a tenant adds", "stored"] == [cache["bytes"] / 4]
    assert not watched.alerts("live")

    client.finalize("soft")
    with pytest.raises(pw.InvalidState):
        client.push_model("new", scaler(4))
    wait_until(lambda: watched.dashboard("live")["Refusals", "{{cache}}"] == [1], "the refusal")
    assert wait_until(lambda: watched.alerts("live"), "an alert") == {"PackwellWeightsRejected"}


@pytest.mark.cluster
def test_a_baked_store_shows_its_restores_and_savings(watched):
    shown = watched.settled("baked")
    empty = [name for name in empty_queries(shown) if name not in MERGED + REMOTE]
    assert [legend for _, legend in empty] == ["{{cache}} limit", "budget", "loaded"]
    assert shown["Restores and rebuilds", "restored"] == [4]
    assert shown["Restored without packing", "Restored without packing"] == [1]
    assert shown["Hit ratio", "Hit ratio"] == [0.5]
    assert shown["Memory saved", "Memory saved"] == shown["Stored", "Stored"] != [0]
    assert shown["Time spent packing and compiling", "packing"] == [0]
    assert not watched.alerts("baked")


@pytest.mark.cluster
def test_a_store_baked_for_another_cpu_shows_its_rebuilds(watched):
    shown = watched.settled("foreign")
    assert sum(shown["Restores and rebuilds", "rebuilt: {{reason}}"]) == 2
    assert shown["Restored without packing", "Restored without packing"] == [0.5]
    assert wait_until(lambda: watched.alerts("foreign"), "an alert") == {"PackwellEntriesRepacked"}


@pytest.mark.cluster
def test_promtool_accepts_the_metrics(watched):
    metrics = watched.servers["live"].client.metrics()
    run(program("promtool", "prometheus"), "check", "metrics", input=metrics)
