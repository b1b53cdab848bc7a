"""The metrics, and the dashboard and alert rules evaluated by Prometheus and promtool."""

import json
import re
import shutil
import subprocess

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from app.telemetry.metrics import MAX_LABELS, ServiceMetrics
from testkit.servers import (
    REPO_ROOT,
    find_free_port,
    start_server,
    start_server_process,
    wait_until,
)

RULES_PATH = REPO_ROOT / "deploy/prometheus/alerts.yaml"
PANELS = json.loads((REPO_ROOT / "deploy/grafana/dashboard.json").read_text())["panels"]
PANEL_TARGETS = [target for panel in PANELS for target in panel["targets"]]
ALERT_RULES = yaml.safe_load(RULES_PATH.read_text())["groups"][0]["rules"]


def require_program(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not on PATH")


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("prometheus")
    port = find_free_port()
    model_directory = REPO_ROOT / "tests/fixtures/format-2"
    with start_server("--model", model_directory, env={"MIXSERVE_API_KEY": "key"}) as server:
        server.client.headers["authorization"] = "Bearer key"
        server.predict_image((REPO_ROOT / "docs/chelsea.png").read_bytes())
        server.post("/predict", content=b"no image")
        scrape_config = {
            "job_name": "mixserve",
            "scrape_interval": "200ms",
            "authorization": {"credentials": "key"},
            "static_configs": [{"targets": [f"127.0.0.1:{server.port}"]}],
        }
        config = {"rule_files": [str(RULES_PATH)], "scrape_configs": [scrape_config]}
        (directory / "config.yaml").write_text(yaml.safe_dump(config))
        command = [
            "prometheus",
            f"--config.file={directory}/config.yaml",
            f"--storage.tsdb.path={directory}/data",
            f"--web.listen-address=127.0.0.1:{port}",
        ]
        with start_server_process(command, port, ready_path="/-/ready") as prometheus:
            wait_until(lambda: run_query(prometheus, "sum_over_time(up[1m]) > 1"))
            yield prometheus


def run_query(prometheus, query):
    """Substitute the Grafana variables in the PromQL `query`, and return the resulting series."""
    query = query.replace("$model", ".*").replace("$__rate_interval", "1m")
    response = prometheus.get("/api/v1/query", params={"query": query})
    assert response.status_code == 200, response.text
    return response.json()["data"]["result"]


def assert_rule_tests_pass(directory, test_cases, **options):
    """Run `promtool test rules` on `test_cases`. `options` are top-level keys of the test file."""
    path = directory / "tests.yaml"
    document = {"rule_files": [str(RULES_PATH)], "tests": test_cases, **options}
    path.write_text(yaml.safe_dump(document))
    assert subprocess.run(["promtool", "test", "rules", path]).returncode == 0


@require_program("prometheus")
@pytest.mark.slow
def test_queries_reference_only_existing_metrics_and_labels(prometheus):
    for definition in PANEL_TARGETS + ALERT_RULES:
        query = definition["expr"]
        # This fails if the query is invalid.
        run_query(prometheus, query)
        grouping_clauses = " ".join(re.findall(r"(?:by|on)\s+\((.*?)\)", query))
        grouping_labels = re.findall(r"\w+", grouping_clauses)
        matcher_labels = re.findall(r'(\w+)(?:=~?|!=|!~)"', query)
        template_labels = re.findall(r"(?:{{|\$labels\.)(\w+)", str(definition))
        existing_labels = set()
        for metric_name in re.findall(r"\b(?:mixserve_\w+|up)\b", query):
            series = run_query(prometheus, metric_name)
            assert series, metric_name
            existing_labels.update(series[0]["metric"])
        assert existing_labels, query
        assert {*grouping_labels, *matcher_labels, *template_labels} <= existing_labels, query


@require_program("prometheus")
@pytest.mark.slow
def test_panel_queries_without_offset_return_data(prometheus):
    queries = [target["expr"] for target in PANEL_TARGETS if "offset" not in target["expr"]]
    assert [query for query in queries if not run_query(prometheus, query)] == []


@require_program("promtool")
def test_alert_rules_pass_promtool_check():
    assert subprocess.run(["promtool", "check", "rules", RULES_PATH]).returncode == 0


@require_program("promtool")
def test_drift_alerts_fire_only_for_drifted_model(tmp_path):
    # The samples are 10 minutes apart, so the drift starts after 24 hours, at sample 145.
    values_by_series = {
        'predictions_total{model="stable",label="cat"}': "0+600x170",
        'unfamiliar_total{model="stable"}': "0+600x170",
        'predictions_total{model="drifted",label="cat"}': "0+600x144 86400x26",
        'predictions_total{model="drifted",label="dog"}': "_x145 600+600x25",
        'unfamiliar_total{model="drifted"}': "0x144 600+600x25",
    }
    expected_samples = [
        {"labels": f'{{alertname="{alert_name}",model="drifted"}}', "value": 1}
        for alert_name in ("MixserveLabelDrift", "MixserveUnfamiliarDrift")
    ]
    query = 'count by (alertname, model) (ALERTS{alertstate="firing",severity="info"})'
    test_case = {
        "interval": "10m",
        "input_series": [
            {"series": f"mixserve_{series}", "values": values}
            for series, values in values_by_series.items()
        ],
        "promql_expr_test": [{"expr": query, "eval_time": "27h", "exp_samples": expected_samples}],
    }
    assert_rule_tests_pass(tmp_path, [test_case], evaluation_interval="10m")


@require_program("promtool")
@pytest.mark.parametrize(
    ("up_values", "should_fire"),
    [("1x10", False), ("1 0x9", True), ("1 stale", True)],
    ids=["healthy", "unresponsive", "no pods"],
)
def test_down_alert_matches_job_of_documented_pod_monitor(tmp_path, up_values, should_fire):
    manual = (REPO_ROOT / "docs/deployment.md").read_text()
    yaml_blocks = re.findall(r"```yaml\n(.*?)```", manual, re.DOTALL)
    [pod_monitor] = [yaml.safe_load(block) for block in yaml_blocks if "PodMonitor" in block]
    deployment = yaml.safe_load((REPO_ROOT / "deploy/kubernetes/deployment.yaml").read_text())
    pod_labels = deployment["spec"]["template"]["metadata"]["labels"]
    job_name = pod_labels[pod_monitor["spec"]["jobLabel"]]
    query = 'count(ALERTS{alertname="MixserveDown",alertstate="firing"})'
    expected_samples = [{"value": 1}] if should_fire else []
    test_case = {
        "interval": "1m",
        "input_series": [{"series": f'up{{job="{job_name}"}}', "values": up_values}],
        "promql_expr_test": [{"expr": query, "eval_time": "9m", "exp_samples": expected_samples}],
    }
    assert_rule_tests_pass(tmp_path, [test_case])


def count_predictions(labels):
    """Record one prediction per item of `labels`, and return the exported counts by label."""
    metrics = ServiceMetrics()
    for label in labels:
        metrics.record_prediction(
            "model", label, (0, 1, 2, 3), confidence=0.5, is_fixed_label=True, is_ood=False
        )
    return {
        sample.labels["label"]: sample.value
        for family in text_string_to_metric_families(metrics.render_exposition().decode())
        for sample in family.samples
        if sample.name == "mixserve_predictions_total"
    }


def test_label_cardinality_is_bounded():
    counts = count_predictions(f"class {index}" for index in range(21_000))
    assert len(counts) == MAX_LABELS + 1
    assert sum(counts.values()) == 21_000


def test_label_values_are_escaped_in_exposition():
    labels = ['say "cat"', "two\nlines", "back\\slash", 'x"} 1\nup{a="', "猫"]
    assert count_predictions(labels) == dict.fromkeys(labels, 1)
