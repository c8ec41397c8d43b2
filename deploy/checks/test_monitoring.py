"""Every query finds its data in a real Prometheus that scrapes a real server."""

import json
import math
import re
import shutil
import threading
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

import pytest
import yaml
from programs import background, eventually, free_port, run

from conceptserve import Client
from conceptserve.bundle.reading import open_bundle
from conceptserve.errors import ConceptServeError
from servers import COMMAND, metric, serve_command
from test_deploy import DEPLOY, ROOT, adapter_rule, alert_rules, dashboard_targets

CONFIGS = DEPLOY / "prometheus"
# These appear with their first event, and a rate needs a second scrape after that.
LATE_SERIES = [
    "conceptserve_drift",
    "delta(conceptserve_feedback_correct[1m])",
    "rate(conceptserve_comparisons_total[1m])",
    "rate(conceptserve_failed_batch_inputs_total[1m])",
    "rate(conceptserve_refusals_total[1m])",
    "rate(conceptserve_request_duration_seconds_count[1m])",
    'rate(conceptserve_requests_total{code="RESOURCE_EXHAUSTED"}[1m])',
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Has an idle model, a busy one, a damaged version, a shadow and a queue that overflows."""
    folder = tmp_path_factory.mktemp("server")
    for name in ("fashion", "penguins"):
        shutil.copytree(ROOT / "exported" / name / "1", folder / "models" / name / "1")
    damaged = shutil.copytree(folder / "models/penguins/1", folder / "models/penguins/2")
    (damaged / "model.onnx").write_bytes(b"damaged")
    shutil.copytree(ROOT / "tests/formats/2/models/mass", folder / "models/mass")
    shutil.copytree(folder / "models/mass/1", folder / "models/mass/2")
    run(COMMAND, "promote", folder / "models/mass", "1")
    run(COMMAND, "promote", folder / "models/mass", "2", "--shadow")
    flags = ["--max-queue-requests=1", f"--decision-log={folder}/decisions", "--log-level=info"]
    with serve_command(folder / "models", *flags) as (process, addresses, _):
        threading.Thread(target=process.stderr.read, daemon=True).start()
        yield addresses


def send_traffic(server):
    bundle = open_bundle(ROOT / "exported/penguins/1")
    rows = list(bundle.replay()[bundle.manifest.input.tensor_name])
    batch = [{"no such column": 1}, *(rows[i % len(rows)] for i in range(250))]

    def call(_):
        with suppress(ConceptServeError):  # some are refused, as intended
            client.predict_batch("penguins", batch)

    with Client(server.grpc) as client, ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(4)))
        answer = client.predict("penguins", rows[0])
        client.feedback("penguins", answer.request_id, label=answer.label)
        (row, *_) = open_bundle(ROOT / "tests/formats/2/models/mass").replay()["features"]
        client.feedback("mass", client.predict("mass", row).request_id, value=4000)


@contextmanager
def scraping(config, server, folder):
    """Yields a function that calls Prometheus' API, once every counter has risen."""

    def api(path, **parameters):
        url = f"http://{address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        with urllib.request.urlopen(url) as reply:
            return json.load(reply)["data"]

    def counters_rose():
        send_traffic(server)
        return all(query(api, f"{series} > 0") for series in LATE_SERIES)

    config["scrape_configs"][0]["scrape_interval"] = "1s"
    (folder / "config.yml").write_text(yaml.safe_dump(config))
    shutil.copy(CONFIGS / "alerts.yml", folder)
    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=config.yml", "--storage.tsdb.path=data", "--log.level=warn"]
    with background("prometheus", *flags, f"--web.listen-address={address}", cwd=folder):
        eventually(lambda: query(api, "up == 1"))
        eventually(counters_rose, seconds=30)
        yield api


def query(api, expression):
    result = api("query", query=expression)["result"]
    return [(series["metric"], float(series["value"][1])) for series in result]


@pytest.fixture(scope="module")
def prometheus(server, tmp_path_factory):
    text = (CONFIGS / "prometheus.yml").read_text()
    text = text.replace("conceptserve:8002", server.metrics.removeprefix("http://"))
    with scraping(yaml.safe_load(text), server, tmp_path_factory.mktemp("prometheus")) as api:
        yield api


def test_each_alert_fires_when_it_should():
    cases = DEPLOY / "checks/alerts_test.yml"
    run("promtool", "test", "rules", cases)
    tests = yaml.safe_load(cases.read_text())["tests"]
    fired = {c["alertname"] for t in tests for c in t["alert_rule_test"] if "exp_alerts" in c}
    assert fired == {rule["alert"] for rule in alert_rules()}


@pytest.mark.parametrize("target", dashboard_targets(), ids=lambda target: target["expr"])
def test_a_dashboard_query_has_data_and_the_labels_that_it_shows(prometheus, target):
    expression = target["expr"].removesuffix(" or vector(0)").replace("$model", ".*")
    series = query(prometheus, re.sub(r"\$__(rate_interval|range)", "5m", expression))
    assert any(math.isfinite(value) for _, value in series)
    shown = re.findall(r"\{\{(\w+)\}\}", target.get("legendFormat", ""))
    if target.get("format") == "table":
        shown = re.search(r"by \((.*?)\)", expression)[1].split(", ")
    assert all(labels.keys() >= set(shown) for labels, _ in series)


@pytest.mark.parametrize("rule", alert_rules(), ids=lambda rule: rule["alert"])
def test_an_alert_watches_series_that_exist(prometheus, rule):
    query(prometheus, rule["expr"])
    # A healthy server can't be made to fail, so client errors stand in for server errors.
    watched = rule["expr"].replace("INTERNAL", "RESOURCE_EXHAUSTED|INVALID_ARGUMENT")
    watched = watched.replace('code="', 'code=~"').replace("absent", "").replace("!=", "==")
    series = query(prometheus, re.sub(r"(>|==) [\d.]+", "", watched))
    assert any(math.isfinite(value) for _, value in series)
    named = set(re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"]))
    assert all(labels.keys() >= named for labels, _ in series)


def test_the_autoscalers_metric_is_found_through_the_pod(
    server, kubeconfig, kubectl, pod_of, tmp_path
):
    # With no kubelet, the pod's record is pointed at the server by hand.
    pod = pod_of(DEPLOY / "kubernetes/base")
    (port,) = (port for port in pod["spec"]["containers"][0]["ports"] if port["name"] == "metrics")
    port["containerPort"] = urllib.parse.urlsplit(server.metrics).port
    kubectl("create", "-f-", input=json.dumps(pod))
    status = {"status": {"phase": "Running", "podIP": "127.0.0.1"}}
    kubectl("patch", "pod/replica", "--subresource=status", "-p", json.dumps(status))
    config = yaml.safe_load((CONFIGS / "kubernetes.yml").read_text())
    config["scrape_configs"][0]["kubernetes_sd_configs"][0]["kubeconfig_file"] = str(kubeconfig)

    rule = adapter_rule()
    template = rule["metricsQuery"].replace("<<.GroupBy>>", "pod")
    for_pod = partial(template.replace, "<<.LabelMatchers>>")
    with scraping(config, server, tmp_path) as api:
        assert len(query(api, "up")) == 1
        assert query(api, rule["seriesQuery"])
        ((labels, wait),) = query(api, for_pod('namespace="conceptserve",pod=~"replica"'))
        idle = query(api, for_pod('model="fashion"'))
    kubectl("delete", "pod/replica")
    waited, inputs = (
        metric(server, f"stage_duration_seconds_{part}", stage="queue") for part in ("sum", "count")
    )
    assert labels == {"pod": "replica"}
    assert 0.1 < wait / (waited / inputs) < 10  # the server's own mean is over a longer time
    assert idle == [({"pod": "replica"}, 0)]
