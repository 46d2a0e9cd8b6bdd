"""`configs/monitoring`, and our `/metrics`, as a real Prometheus takes them. Cards are emulated."""

import json
import re
import shutil
import subprocess
from contextlib import suppress
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
import yaml

from tests.deploy.programs import reserved_ports, started
from tests.fast_path.bursts import kserve
from tests.support.emulator import Emulator
from tests.support.language import tiny
from tests.support.paths import ROOT
from tests.support.pipelines import ask, running_script, write_script
from tests.support.triton import Repository, x_to_y

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (shutil.which("prometheus") and shutil.which("promtool")),
        reason="prometheus and promtool are not on PATH",
    ),
]

DIRECT = build_opener(ProxyHandler({}))
FOLDER = ROOT / "configs/monitoring"
[GROUP] = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"]
ALERTS = {rule["alert"].removeprefix("NpuServing"): rule["expr"] for rule in GROUP["rules"]}
DASHBOARD = json.loads((FOLDER / "dashboard.json").read_text())

# Half an hour of samples, a minute apart.
ZERO, ONE, RISING = "0x30", "1x30", "0+60x30"
A_BLIP = "1x27 0 0 1"


def failing(cause, a_minute):
    return {
        f'npu_serving_failures_total{{cause="{cause}"}}': f"0+{a_minute}x30",
        "pd_query_request_failure_total": f"0+{a_minute}x30",
        "pd_query_request_success_total": "0+1000x30",
    }


def taking(name, seconds):
    """Each request, of the histogram `name`."""
    return {
        f'npu_serving_{name}_seconds_bucket{{le="{bound}"}}': ZERO
        if float(bound) < seconds
        else RISING
        for bound in ("0.5", "1", "2.5", "5", "10", "+Inf")
    }


def holding(requests, answered):
    return {
        "npu_serving_requests_in_flight": requests,
        "npu_serving_request_seconds_count": answered,
    }


def using(share):
    return {
        "npu_serving_device_memory_used_bytes": f"{share}x30",
        "npu_serving_device_memory_total_bytes": ONE,
    }


def of(series, *values):
    return [{series: each} for each in values]


# For each alert, series on which it fires, and then those on which it stays quiet.
CASES = {
    "Down": [
        *of('up{job="npu-serving"}', ZERO, ONE, A_BLIP),
        {'up{job="other"}': ZERO},
    ],
    "ModelNotReady": of("npu_serving_ready", ZERO, ONE, "1x20 0x9"),
    "Fallback": of("npu_serving_fallback", ONE, ZERO, "0x28 1 1"),
    "Errors": [failing("crash", 20), failing("crash", 5), failing("invalid_input", 500)],
    "Overloaded": [failing("overloaded", 1), failing("overloaded", 0), failing("crash", 1)],
    "Slow": [
        taking("request", 2),
        taking("request", 0.9),
        taking("request", 2) | {"npu_serving_streams": ONE},
    ],
    "SlowFirstToken": [taking("time_to_first_token", 8), taking("time_to_first_token", 4)],
    "Stuck": [
        holding(ONE, ONE),
        holding(ZERO, ONE),
        holding(ONE, RISING),
        holding(ONE, ONE) | {"npu_serving_generated_tokens_total": RISING},
    ],
    "Misfits": of("npu_serving_misfits_total", RISING, ONE),
    "AuditFault": of("npu_serving_audit_turned_off", ONE, ZERO),
    "DeviceDown": of("npu_serving_device_up", ZERO, ONE, A_BLIP),
    "DeviceFaults": of("npu_serving_device_errors_total", "0+1x30", "9x25 11x4"),
    "CardUnhealthy": [
        {'npu_serving_device_health{health="Alarm"}': ONE},
        {'npu_serving_device_health{health="OK"}': ONE},
    ],
    "CardMemory": [using(0.96), using(0.94)],
    "OpRestarts": of("npu_serving_op_restarts_total", "0+1x30", "9x25 10x4"),
}


def promtool(*arguments, text=None):
    command = ["promtool", *map(str, arguments)]
    return subprocess.run(command, input=text, capture_output=True, text=True, timeout=120)


def test_promtool_accepts_the_config_and_its_rules():
    checked = promtool("check", "config", FOLDER / "prometheus.yml")

    assert checked.returncode == 0, checked.stdout + checked.stderr
    assert f"{len(ALERTS)} rules found" in checked.stdout


def test_each_alert_fires_when_it_should_and_only_then(tmp_path):
    def case(alert, number, series):
        firing = f'count(ALERTS{{alertname="NpuServing{alert}",alertstate="firing"}})'
        expected = [] if number else [{"labels": "{}", "value": 1}]
        return {
            "name": f"{alert} {number}",
            "interval": "1m",
            "input_series": [{"series": name, "values": each} for name, each in series.items()],
            "promql_expr_test": [{"expr": firing, "eval_time": "30m", "exp_samples": expected}],
        }

    for alert, rule in zip(ALERTS, GROUP["rules"], strict=True):
        (tmp_path / alert).write_text(json.dumps({"groups": [GROUP | {"rules": [rule]}]}))
        tests = [case(alert, *each) for each in enumerate(CASES[alert])]
        (tmp_path / f"{alert}.test").write_text(json.dumps({"rule_files": [alert], "tests": tests}))

    tested = promtool("test", "rules", *tmp_path.glob("*.test"))

    assert tested.returncode == 0, tested.stdout + tested.stderr
    assert tested.stdout.count("SUCCESS") == len(ALERTS)


@pytest.fixture(scope="module")
def ports():
    """Prometheus's, and then its targets'."""
    with reserved_ports(3) as ports:
        yield ports


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory, ports):
    folder = tmp_path_factory.mktemp("prometheus")
    config = yaml.safe_load((FOLDER / "prometheus.yml").read_text())
    config["global"] |= {"scrape_interval": "1s"}
    config["rule_files"] = [str(FOLDER / each) for each in config["rule_files"]]
    [targets] = config["scrape_configs"][0]["static_configs"]
    targets["targets"] = [f"127.0.0.1:{port}" for port in ports[1:]]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    with started(
        "prometheus",
        f"--config.file={folder}/prometheus.yml",
        f"--storage.tsdb.path={folder}/data",
        f"--web.listen-address=127.0.0.1:{ports[0]}",
    ) as prometheus:
        yield prometheus


@pytest.fixture(scope="module")
def servers(tmp_path_factory, ports, prometheus):
    """Between them, they have every metric. Prometheus starts first, as it idles for 5 s."""
    folder = tmp_path_factory.mktemp("scraped")
    host, repository = Emulator(folder / "host", "910:15"), Repository(folder)
    host.set_health(15, "Warning")
    repository.scale("double", 2, x_to_y(rows=1) + "instance_group { kind: KIND_GPU }")
    repository.copy("llama", tiny(), 'backend: "llm" instance_group { kind: KIND_CPU }')
    script = write_script(folder, 'serve(Op("echo", [read]))')
    with (
        running_script(script, "--port", ports[1], wait=False) as pipeline,
        repository.serving("--use_ascend_cl", "--port", ports[2], prefix=host.prefix) as models,
    ):
        pipeline.wait_until_ready()
        assert models.status()["models"][0]["devices"] == ["npu:15"]
        yield models, pipeline


def send_some_of_everything(models, pipeline):
    assert models.post_json(kserve(1, 2, 3, 4), "/v2/models/double/infer")[0] == 200
    assert models.post_json(kserve(1), "/v2/models/double/infer")[0] == 400
    completion = {"model": "llama", "prompt": "Hello", "max_tokens": 2}
    assert models.post_json(completion, "/v1/completions")[0] == 200
    assert ask(pipeline, {"x": 1}) == {"x": "1"}


def test_promtool_faults_no_metric_but_those_with_stock_names(servers):
    send_some_of_everything(*servers)

    for server in servers:
        text = server.request("GET", "/metrics")[1].decode()
        checked = promtool("check", "metrics", text=text)
        faults = (checked.stdout + checked.stderr).splitlines()

        assert any(each.startswith("pd_") for each in faults), "it did not read them"
        assert [each for each in faults if not each.startswith(("pd_", "nv_"))] == []


def dashboard_queries():
    for panel in DASHBOARD["panels"]:
        yield from (target["expr"] for target in panel.get("targets", ()))
    for variable in DASHBOARD["templating"]["list"]:
        if match := re.fullmatch(r"label_values\((.+), \w+\)", variable["query"]):
            yield match[1]


def with_variables_filled(query):
    return re.sub(r"\$(instance|model)", ".+", query.replace("$__rate_interval", "1m"))


def without_thresholds(alert):
    """It then gives every series that it watches, and not only those in trouble."""
    return re.sub(r"(==|>) [\d.]+", "!= -1", alert)


def test_every_query_finds_its_series_in_what_prometheus_scrapes(prometheus, servers, ports):
    unfound = [
        *map(with_variables_filled, dashboard_queries()),
        *map(without_thresholds, ALERTS.values()),
    ]

    def finds(query):
        url = f"http://127.0.0.1:{ports[0]}/api/v1/query?{urlencode({'query': query})}"
        with DIRECT.open(url, timeout=60) as reply:
            return json.load(reply)["data"]["result"]

    def has_found_all():
        send_some_of_everything(*servers)
        unfound[:] = [query for query in unfound if not finds(query)]
        return not unfound

    prometheus.wait_for(lambda: "Server is ready to receive" in prometheus.log)
    prometheus.wait_for(lambda: len(finds("up == 1")) == len(servers))
    with suppress(AssertionError):  # The list says more.
        prometheus.wait_for(has_found_all, 30)

    assert unfound == []
