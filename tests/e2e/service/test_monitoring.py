"""The metrics, the alerts and the dashboard, against a real Prometheus."""

import json
import math
import re
import shutil
import time
import urllib.parse
import urllib.request

import pytest
import yaml
from certificates import by_name, new_authority, tls
from programs import ROOT, Server, run
from tools import daemon, free_ports, output

MONITORING = ROOT / "deploy/components/monitoring"
RULES = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["spec"]
ALERTS = {rule["alert"]: rule["expr"] for group in RULES["groups"] for rule in group["rules"]}
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
# What the operator adds to a ServiceMonitor's targets.
LABELS = {"namespace": "experts", "service": "expertd-v1", "pod": "expertd-v1-0"}


def fetch(url):
    with urllib.request.urlopen(url, timeout=20) as page:
        return page.read().decode()


class Prometheus:
    def __init__(self, address):
        self.address = address

    def query(self, expression):
        query = urllib.parse.urlencode({"query": expression})
        return json.loads(fetch(f"http://{self.address}/api/v1/query?{query}"))["data"]["result"]

    def has(self, expression):
        try:
            return bool(self.query(expression))
        except OSError:  # It is still starting.
            return False


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return new_authority(tmp_path_factory.mktemp("tls") / "files")


@pytest.fixture(scope="module")
def server(authority):
    flags = ["--cpu_threads=1", "--expert_metrics", *tls(authority, "server")]
    with Server("--demo", "--device=cpu", *flags) as server:
        yield server


@pytest.fixture(scope="module")
def prometheus(server, authority, tmp_path_factory):
    """It has the alerts, and has scraped the server before, during and after a load."""
    folder = tmp_path_factory.mktemp("prometheus")
    target = {"targets": [server.metrics_url.split("/")[2]], "labels": LABELS}
    configuration = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": ["rules.yaml"],
        "scrape_configs": [{"job_name": "expertd", "static_configs": [target]}],
    }
    (folder / "prometheus.yaml").write_text(yaml.dump(configuration))
    (folder / "rules.yaml").write_text(yaml.dump(RULES))
    prometheus = Prometheus(f"127.0.0.1:{free_ports(1)[0]}")
    with daemon(
        folder,
        "prometheus",
        "--config.file=prometheus.yaml",
        "--storage.tsdb.path=data",
        f"--web.listen-address={prometheus.address}",
        ready=lambda: prometheus.has("up == 1"),
    ):
        load = ["--callers=4", "--tokens=1,8,512", "--duration=2s", "--walk"]
        result = run("expertctl", "load", by_name(server), *tls(authority, "client"), *load)
        assert result.returncode == 0, result.stderr
        loaded = time.time()
        while not prometheus.query(f"timestamp(expertd_ready) > {loaded}"):
            assert time.time() < loaded + 30, "Prometheus has stopped scraping"
            time.sleep(0.1)
        yield prometheus


def expand(expression):
    """Fills in the variables, as Grafana does when every pod is chosen."""
    values = LABELS | {"pod": ".*", "__rate_interval": "1m"}
    return re.sub(r"\$(\w+)", lambda name: values[name[1]], expression)


def test_promtool_passes_the_alerts_and_their_tests(tmp_path):
    (tmp_path / "rules.yaml").write_text(yaml.dump(RULES))
    output("promtool", "check", "rules", "--lint-fatal", tmp_path / "rules.yaml")
    output("promtool", "test", "rules", shutil.copy(MONITORING / "alerts_test.yaml", tmp_path))


def test_every_alert_has_a_test_and_a_remedy():
    tests = (MONITORING / "alerts_test.yaml").read_text()
    assert set(re.findall(r'alertname="(\w+)"', tests)) == ALERTS.keys()
    manual = (ROOT / "docs/deploying.md").read_text()
    assert set(re.findall(r"^\| `(Expertd\w+)`", manual, re.M)) == ALERTS.keys()


def test_promtool_passes_the_metrics(server, prometheus):
    output("promtool", "check", "metrics", stdin=fetch(server.metrics_url))


def test_every_dashboard_query_returns_data(prometheus):
    targets = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
    assert targets
    for target in targets:
        series = prometheus.query(expand(target["expr"]))
        assert any(math.isfinite(float(s["value"][1])) for s in series), target["expr"]
        for label in re.findall(r"{{(\w+)}}", target.get("legendFormat", "")):
            assert all(label in s["metric"] for s in series), target["expr"]
        assert "expertd_expert_tokens_total" not in target["expr"], "it is off by default"


def test_every_dashboard_variable_has_a_value(prometheus):
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            selector, label = re.fullmatch(
                r"label_values\((.*), (\w+)\)", variable["query"]
            ).groups()
            (series,) = prometheus.query(expand(selector))
            assert series["metric"][label] == LABELS[variable["name"]]


def test_the_alerts_read_series_that_exist(prometheus):
    """A misspelt name or label would keep an alert silent for ever."""
    for expression in ALERTS.values():
        for name, label, values in re.findall(r'(expertd_\w+)(?:{(\w+)=~?"(.*?)"})?', expression):
            for value in values.split("|"):
                selector = f'{name}{{{label}="{value}"}}' if label else name
                assert prometheus.query(selector), selector


def test_a_healthy_server_fires_no_alert(prometheus):
    # How long calls queue depends on the machine.
    for name in ALERTS.keys() - {"ExpertdQueueSlow"}:
        assert not prometheus.query(ALERTS[name]), name


def test_an_idle_server_reports_its_layers():
    """ExpertdLayersMissing would otherwise fire for a new pod that has had no call."""
    with Server("--demo", "--device=cpu", "--layers=1-2") as server:
        page = fetch(server.metrics_url)
    assert sorted(re.findall(r'expertd_layer_batches_total{layer="(\d+)"}', page)) == ["1", "2"]
