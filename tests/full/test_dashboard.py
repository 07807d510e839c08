"""The dashboard and the alert rules, against a real Prometheus that scrapes a real run."""

import json
import math
import re
import subprocess
import urllib.parse
import urllib.request

import pytest
import yaml

import forebay as fb
from support import data
from support.cluster import ROOT, Cluster, Server, eventually, free_port
from support.kubelet import fetch
from support.kubernetes import CHART
from support.paced import Trainer

MONITORING = ROOT / "deploy/monitoring"
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
(GROUP,) = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
ALERTS = {rule["alert"]: rule["expr"] for rule in GROUP["rules"]}
# What the chart's PodMonitor gives each target.
LABELS = {"namespace": "ml", "app_kubernetes_io_instance": "forebay"}


class Prometheus(Server):
    def __init__(self, folder, targets):
        scrape = {"job_name": "forebay", "static_configs": [{"targets": targets, "labels": LABELS}]}
        config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [scrape]}
        (folder / "prometheus.yml").write_text(json.dumps(config))
        self.address = f"127.0.0.1:{free_port()}"
        flags = [f"--web.listen-address={self.address}", f"--storage.tsdb.path={folder}/tsdb"]
        flags.append(f"--config.file={folder}/prometheus.yml")
        super().__init__(["prometheus", *flags], folder / "prometheus.log")
        eventually(lambda: fetch(f"http://{self.address}/-/ready"), "Prometheus")

    def query(self, expression):
        """Each series' labels and value, with Grafana's variables filled in."""
        for name, value in {"namespace": ".*", "job": "forebay", "__rate_interval": "1m"}.items():
            expression = expression.replace(f"${name}", value)
        url = f"http://{self.address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        with urllib.request.urlopen(url, timeout=30) as response:
            result = json.load(response)["data"]["result"]
        return [(series["metric"], float(series["value"][1])) for series in result]

    def values(self, expression):
        return [value for _, value in self.query(expression)]


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    """Watches two workers that make 200 records a second, for a trainer that wants 500."""
    folder = tmp_path_factory.mktemp("dashboard")
    targets = [f"127.0.0.1:{free_port()}" for _ in range(3)]
    pipeline = data.numbered(data.write_numbered(folder / "data", [2000] * 4, payload=1024))
    with Cluster(folder, folder) as cluster:
        cluster.start_dispatcher("--http", targets[0])
        for target in targets[1:]:
            cluster.start_worker("--http", target, fault="sleep=10000")
        cluster.servers.append(prometheus := Prometheus(folder, targets))
        batches = pipeline.shuffle(100).repeat().batch(10)
        with Trainer(fb.Loader(batches, service=cluster.address, run="demo"), step=0.02):
            eventually(lambda: prometheus.query("rate(forebay_worker_records_total[1m]) > 0"))
            yield prometheus


# It has series only while a worker is set aside, which tests/test_bad_workers.py brings about.
RARE = "forebay_fleet_set_aside"
# Reads from the page cache are not timed. tests/test_monitoring.py times those of a web server.
REMOTE = "forebay_storage_request_duration_seconds"


@pytest.mark.parametrize(
    "panel",
    [own for own in PANELS if RARE not in str(own) and REMOTE not in str(own)],
    ids=lambda panel: panel["title"],
)
def test_every_query_of_a_panel_has_data(prometheus, panel):
    for target in panel["targets"]:

        def drawn(expression=target["expr"]):
            found = prometheus.query(expression)
            return all(math.isfinite(value) for _, value in found) and found

        for labels, _ in eventually(drawn, target["expr"]):
            # This fleet has no teams, and Prometheus drops an empty label.
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= {"team", *labels}


def test_the_top_row_says_starved_for_cpu_and_how_many_workers_would_do(prometheus):
    top = [panel["targets"] for panel in PANELS if panel["gridPos"]["y"] == 0]
    (waiting,), (bottleneck,), (needed, serving) = [[t["expr"] for t in each] for each in top]
    eventually(lambda: prometheus.query(f"{waiting} > 0.4 < 0.9"), "starvation")
    eventually(lambda: prometheus.query(bottleneck) == [({"resource": "cpu"}, 1)], "the cause")
    eventually(lambda: prometheus.query(f"{needed} >= 4 <= 8"), "the workers needed")
    assert prometheus.values(serving) == [2]


def test_the_dashboard_s_variables_find_the_service(prometheus):
    found = {}
    for variable in DASHBOARD["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        found[variable["name"]] = {labels[label] for labels, _ in prometheus.query(series)}
    assert found == {"namespace": {"ml"}, "job": {"forebay"}}


def test_alerts_read_series_that_exist_and_notice_only_what_is_wrong(prometheus):
    for selector in set(re.findall(r"\w+{[^}]*}", " ".join(ALERTS.values()))):
        eventually(lambda own=selector: RARE in own or prometheus.query(own), selector)
    expected = {"ForebayTrainersStarved", "ForebayTooFewWorkers"}
    eventually(lambda: {name for name in ALERTS if prometheus.query(ALERTS[name])} == expected)


def test_the_autoscalers_queries_give_the_dispatcher_s_number(prometheus):
    values = "allow={/data},autoscaling.mode=keda,autoscaling.prometheusUrl=http://prometheus"
    command = ["helm", "template", "forebay", CHART, "--namespace=ml", f"--set={values}"]
    scaled = subprocess.check_output([*command, "--show-only=templates/autoscaling.yaml"])
    keda = yaml.safe_load(scaled)["spec"]["triggers"][0]["metadata"]["query"]
    (rule,) = yaml.safe_load((MONITORING / "adapter-values.yaml").read_text())["rules"]["external"]
    ((series, _),) = prometheus.query(rule["seriesQuery"])
    matchers = ",".join(f'{name}="{value}"' for name, value in LABELS.items())
    adapter = rule["metricsQuery"].replace("<<.Series>>", series["__name__"])
    for query in (keda, adapter.replace("<<.LabelMatchers>>", matchers)):
        assert prometheus.values(f"{query} - on () forebay_desired_workers") == [0]


@pytest.mark.parametrize("command", ["check config prometheus.yaml", "test rules alerts-test.yaml"])
def test_promtool_passes(command):
    subprocess.run(["promtool", *command.split()], cwd=MONITORING, check=True)


def test_every_alert_has_a_unit_test_and_a_remedy():
    tested = re.findall(r'alertname="(\w+)"', (MONITORING / "alerts-test.yaml").read_text())
    documented = re.findall(r"## (Forebay\w+)\n", (ROOT / "docs/alerts.md").read_text())
    assert set(tested) == set(documented) == set(ALERTS)
