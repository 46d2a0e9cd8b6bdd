"""`bench --tune`, and the judgements that it rests on."""

import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from npu_serving.cli.main import main
from npu_serving.formats.triton.reading import read_config
from npu_serving.settings.config_file import read_settings
from npu_serving.tools.bench.load import Arrivals, Clients
from npu_serving.tools.bench.results import Failures, LoadStep, Percentiles, fastest_within
from npu_serving.tools.bench.tuning import TuningTrial, winner
from npu_serving.tools.bench.tuning_targets import TuningSetting, tuning_target_at
from tests.support import onnx_models
from tests.support.triton import Repository, ensemble, x_to_y


@pytest.fixture
def tune(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NPU_SERVING_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def run(model, *flags, p99="60s"):
        brief = ["--duration", "50ms", "--concurrency", "1,4", "--instances", "2", "--json"]
        status = main(["bench", "--tune", "--p99", p99, "--model", str(model), *brief, *flags])
        out, err = capsys.readouterr()
        return status, json.loads(out) if out else None, err

    return run


def step(rate, p99_ms=1.0, **more):
    return LoadStep(Clients(1), 1.0, rate, Percentiles.of([p99_ms / 1e3]), **more)


@pytest.mark.slow
def test_a_lone_model_gets_a_config_file_with_the_servers_flags(tune, tmp_path):
    model = onnx_models.affine(tmp_path)
    status, document, err = tune(model, "--batch_sizes", "4", "--thread", "1", "--plot", "t.svg")

    assert status == 0, err
    tried = [trial["setting"] for trial in document["trials"]]
    assert tried == [None, {"instances": 2, "batch_size": 4, "delay_ms": 0}]
    chosen = {"runtime_thread_num": [2], "batch_infer_size": [4]}
    expected = {"model": [model], "thread": 1, **(chosen if document["best"]["setting"] else {})}
    assert read_settings(tmp_path / "tuned.yml") == expected
    ElementTree.parse(tmp_path / "t.svg")


@pytest.mark.slow
def test_a_repositorys_model_is_left_alone_and_a_missed_limit_writes_nothing(tune, tmp_path):
    config = x_to_y(rows=4)
    folder = Repository(tmp_path).scale("double", config=config).parents[1]
    flags = ("--batch_sizes", "64", "--queue_delays", "1ms")
    status, document, err = tune(folder, *flags, p99="1us")

    assert status == 1
    assert "no setting kept p99" in err.splitlines()[-1]
    assert document["trials"][1]["setting"] == {"instances": 2, "batch_size": 4, "delay_ms": 1}
    assert document["trials"][1]["steps"][0]["succeeded"]
    assert (folder / "config.pbtxt").read_text() == config
    assert not (tmp_path / "config.pbtxt").exists()


@pytest.mark.slow
def test_a_model_with_no_config_may_pass_the_batch_size_that_the_server_assumed(tune, tmp_path):
    folder = Repository(tmp_path).scale("double").parents[1]
    status, document, err = tune(folder, "--batch_sizes", "16", "--queue_delays", "0")

    assert status == 0, err
    assert document["trials"][1]["setting"]["batch_size"] == 16
    assert document["trials"][1]["best"]
    config, _ = read_config(tmp_path / "config.pbtxt")
    assert config.max_batch_size == (16 if document["best"]["setting"] else 0)


def test_a_written_pbtxt_keeps_all_that_was_not_tuned(tmp_path):
    more = "instance_group { kind: KIND_GPU gpus: 1 } dynamic_batching { preserve_ordering: true }"
    folder = Repository(tmp_path).add("model", x_to_y(rows=16) + more).parent
    (tmp_path / "new.pbtxt").write_text(
        tuning_target_at(folder, {}).config(TuningSetting(3, 8, 0.5))
    )

    config, _ = read_config(tmp_path / "new.pbtxt")
    [group], batching = config.instance_group, config.dynamic_batching
    assert (config.max_batch_size, group.count, group.gpus) == (16, 3, [1])
    assert (batching.preferred_batch_size, batching.max_queue_delay_microseconds) == ([8], 500)
    assert batching.preserve_ordering


def test_what_cannot_be_tuned_or_written_gets_one_line(tune, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(b"\x08\x08\x3a\xff")
    (tmp_path / "mine.yml").write_text("mine")
    whole = Repository(tmp_path).add("whole", ensemble(("part", {"x": "x"}, {"y": "y"}))).parent

    for words, fragment in [
        (["absent"], "there is no model"),
        (["cut.onnx"], "the server did not start"),
        (["cut.onnx", "-o", "mine.yml"], "--overwrite"),
        ([whole], "is an ensemble"),
    ]:
        status, _, err = tune(*words)
        assert status == 1
        assert fragment in err.splitlines()[-1]
    assert (tmp_path / "mine.yml").read_text() == "mine"


def test_the_best_step_is_the_fastest_that_meets_the_limit_with_no_failure():
    failing = step(900, failures=(Failures("overloaded", 1, "full"),))

    assert fastest_within([step(100), step(300), step(500, p99_ms=30), failing], 20) == step(300)


def test_a_dearer_setting_must_gain_more_than_noise():
    cheap, dear = (
        TuningTrial(TuningSetting(n), best=step(rate)) for n, rate in [(1, 1000), (2, 1010)]
    )
    faster = replace(dear, best=step(1100))

    assert winner([TuningTrial(None), cheap, dear]) == cheap
    assert winner([TuningTrial(None), cheap, faster]) == faster


def test_a_busy_or_late_generator_is_warned_of():
    assert not [*step(1000, generator_busy=0.3).warnings()]
    assert "may be the limit" in next(step(1000, generator_busy=0.95).warnings())
    assert "late" in next(step(1000, 10, send_delay=Percentiles.of([0.008])).warnings())


def test_random_arrivals_keep_the_rate_on_average():
    assert len([*Arrivals(1000, is_poisson=True).schedule(10)]) == pytest.approx(10_000, rel=0.05)
