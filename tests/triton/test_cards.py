"""Instance groups, optimisation and memory pools, on emulated cards."""

import shutil

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from examples.resnet50.client import preprocess, sample_photograph
from tests.support.emulator import Emulator
from tests.support.real_models import client_folder, resnet_model
from tests.support.server import failed_start, wait_until
from tests.support.stock import StockClient
from tests.support.stock_env.once import Unavailable, built_once
from tests.support.triton import GATED, TRANSPORTS, Client, ensemble, row, tensor, x_to_y

ESPRESSO = 967
TOKENIZE = """
    def initialize(self, arguments):
        from tokenizers import Tokenizer
        self.tokenizer = Tokenizer.from_file(os.path.join(pb.get_model_dir(), "tokenizer.json"))
        self.tokenizer.enable_padding(length=16)

    def execute(self, requests):
        replies = []
        for request in requests:
            coded = self.tokenizer.encode_batch([t.decode() for t in get(request, "text").flat])
            replies.append(reply(input_ids=[c.ids for c in coded],
                                 attention_mask=[c.attention_mask for c in coded],
                                 token_type_ids=[c.type_ids for c in coded]))
        return replies
"""


@pytest.fixture
def emulator(tmp_path):
    made = Emulator(tmp_path / "host", "310P:4,5")
    yield made
    assert made.report() == []


def on_cards(repository, emulator, *flags):
    cache = ("--cache_dir", repository.root.with_name("cache"))
    return repository.serving(*cache, *flags, prefix=emulator.prefix)


def devices(server):
    return {each["name"]: each["devices"] for each in server.status()["models"]}


def test_groups_written_for_nvidia_land_on_cards(repository, emulator):
    repository.scale("every", config="instance_group [{ kind: KIND_GPU count: 3 }]")
    repository.scale("second", config="instance_group [{ kind: KIND_GPU gpus: [1] }]")
    repository.scale(
        "mixed", config="instance_group [{ kind: KIND_NPU gpus: 0 }, { kind: KIND_CPU }]"
    )
    repository.scale("host", config="instance_group [{ kind: KIND_CPU }]")
    where = (
        "def initialize(self, a): pb.Logger.log_info('on ' + a['model_instance_kind'] + "
        "a['model_instance_device_id'])\n"
    )
    repository.python(
        "script",
        where + GATED.replace("\n    ", "\n"),
        x_to_y() + "instance_group { kind: KIND_GPU gpus: 1 }",
    )

    with on_cards(repository, emulator, "--use_ascend_cl") as server:
        client = Client(server, "grpc")
        assert devices(server) == {
            "every": ["npu:4", "npu:5"],
            "second": ["npu:5"],
            "mixed": ["npu:4", "cpu"],
            "host": ["cpu"],
            "script": ["npu:5"],
        }
        assert "on NPU1" in server.log
        for name in ("every", "second", "mixed"):
            assert client.run(name, {"x": row(3, rows=3)})["y"].tolist() == [[6] * 4] * 3
        assert emulator.loads(4) == emulator.loads(5) == 3 + 2
        assert server.metric("nv_gpu_memory_used_bytes", gpu_uuid="npu:5") > 0

        emulator.fail(5, 507010)
        assert all(
            each["y"][0, 0] == 2 for each in client.run_together("every", [{"x": row(1)}] * 12)
        )
        assert client.run("second", {"x": row(1)})["y"][0, 0] == 2
        emulator.clear()
        wait_until(lambda: devices(server)["second"] == ["npu:5"])


@pytest.mark.slow
def test_a_config_counts_the_cards_that_the_flags_name(repository, emulator):
    repository.scale("m", config="instance_group { kind: KIND_GPU gpus: 0 }")
    with on_cards(repository, emulator, "--npu_ids", "5") as server:
        assert devices(server) == {"m": ["npu:5"]}

    repository.add("m", "instance_group { kind: KIND_GPU gpus: 2 }")
    error = failed_start(
        "--model-repository", repository.root, "--use_ascend_cl", prefix=emulator.prefix
    )
    assert "names device 2, but those here are 0 (npu:4), 1 (npu:5)" in error


@pytest.mark.slow
def test_huaweis_configs_are_read(repository, emulator):
    parameters = "".join(
        f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'
        for key, value in (("device_ids", 1), ("static_model", 1))
    )
    file = repository.scale(
        "m", config=f'backend: "npu_ge"\n{x_to_y()}{parameters} instance_group {{ count: 1 }}'
    )
    file.rename(file.with_name("resnet.onnx"))

    with on_cards(
        repository, emulator, "--backend-config=npu_ge,ge.aicoreNum=4", "--no_fallback"
    ) as server:
        before = emulator.executions(5)
        assert Client(server, "http").run("m", {"x": row(1, rows=3)})["y"].tolist() == [[2] * 4] * 3
        assert (devices(server), emulator.executions(5) - before) == ({"m": ["npu:5"]}, 3)
    assert "--aicore_num=4" in emulator.atc_calls()[-1]


@pytest.mark.slow
def test_dims_and_optimization_reach_the_compiler_and_its_om_serves_alone(repository, emulator):
    accelerators = """optimization { execution_accelerators { gpu_execution_accelerator [
        { name: "tensorrt" parameters { key: "precision_mode" value: "FP32" } },
        { name: "atc" parameters { key: "op_select_implmode" value: "high_precision" } } ] } }"""
    repository.onnx(
        "m",
        "(float[N, W] x) => (float[N, W] y) { y = Neg(x) }",
        x_to_y(dims=[6], rows=2) + accelerators,
    )
    with on_cards(repository, emulator, "--use_ascend_cl"):
        [words] = emulator.atc_calls()
    assert {
        "--precision_mode=force_fp32",
        "--op_select_implmode=high_precision",
        "--input_shape=x:-1,6",
    } <= set(words)

    [compiled] = repository.root.with_name("cache").glob("om/*/*.om")
    shutil.rmtree(repository.root / "m")
    shutil.copy(compiled, repository.add("supplied", "max_batch_size: 2") / "model.om")
    with on_cards(repository, emulator) as server:
        [negated] = Client(server, "http").run("supplied", {"x": row(1, 6, 2)}).values()
        assert np.array_equal(negated, row(-1, 6, 2))


@pytest.mark.slow
def test_the_pools_bound_all_models_together(repository, emulator):
    for name in "ab":
        config = "max_batch_size: 1 instance_group { kind: KIND_GPU gpus: 0 count: 1 }"
        repository.scale(name, config=config, width=250_000)
    pools = ("--cuda-memory-pool-byte-size=0:3000000", "--pinned-memory-pool-byte-size=1500000")
    control = ("--model-control-mode=explicit", "--load-model=a", "--use_ascend_cl")

    with on_cards(repository, emulator, *pools, *control) as server:
        client = Client(server, "grpc")
        client.load_model("b")
        assert devices(server) == {"a": ["npu:4"], "b": ["cpu"]}
        assert "--cuda-memory-pool-byte-size" in server.log
        assert np.array_equal(client.run("a", {"x": row(4, 250_000)})["y"], row(8, 250_000))

        for name in "ab":
            client.unload_model(name)
        wait_until(lambda: not server.workers)
        client.load_model("b")
        assert devices(server) == {"b": ["npu:4"]}


def text_encoder():
    def download(folder):
        for name in ("onnx/model.onnx", "tokenizer.json"):
            try:
                shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", name), folder)
            except Exception as error:
                raise Unavailable(f"cannot download {name}: {error}") from error

    return built_once("real/minilm-onnx", download)


@pytest.mark.slow
def test_real_models_on_two_cards_answer_both_the_stock_client_and_tritonclient(
    repository, emulator
):
    import onnxruntime

    source, on_both = (
        text_encoder(),
        "max_batch_size: 2 instance_group { kind: KIND_GPU count: 1 }\n",
    )
    tokens = ("input_ids", "attention_mask", "token_type_ids")
    text, hidden = (
        tensor("input", "text", "STRING", [1]),
        tensor("output", "last_hidden_state", dims=[16, 384]),
    )
    repository.copy("resnet", resnet_model(), on_both)
    takes = "".join(tensor("input", name, "INT64", [16]) for name in tokens)
    shutil.copy(source / "model.onnx", repository.add("encoder", on_both + takes + hidden))
    gives = takes.replace("input {", "output {")
    script = repository.python(
        "tokenize", TOKENIZE, f"max_batch_size: 2 {text}{gives} instance_group {{ kind: KIND_CPU }}"
    )
    shutil.copy(source / "tokenizer.json", script.parent)
    same = {name: name for name in tokens}
    steps = ensemble(
        ("tokenize", {"text": "text"}, same),
        ("encoder", same, {"last_hidden_state": "last_hidden_state"}),
    )
    repository.add("embed", f"max_batch_size: 2 {text}{hidden}{steps}")
    sentence, image = "A man is playing a guitar.", preprocess(sample_photograph())
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.enable_padding(length=16)
    coded = tokenizer.encode(sentence)
    feed = dict(
        zip(tokens, np.array([[coded.ids], [coded.attention_mask], [coded.type_ids]]), strict=True)
    )
    [expected] = onnxruntime.InferenceSession(source / "model.onnx").run(None, feed)
    (conf := repository.root.with_name("embed.prototxt")).write_text(
        'feed_var { name: "text" alias_name: "text" feed_type: 20 shape: 1 }\n'
        'fetch_var { name: "last_hidden_state" alias_name: "last_hidden_state" fetch_type: 1 }'
    )

    with repository.serving("--use_ascend_cl", "--no_fallback", prefix=emulator.prefix) as server:
        assert devices(server)["resnet"] == devices(server)["encoder"] == ["npu:4", "npu:5"]
        before = [emulator.executions(card) for card in (4, 5)]
        scores, embeddings = [], []
        for transport in TRANSPORTS:
            client = Client(server, transport)
            scores.append(client.run("resnet", {"image": image[None]})["score"])
            embeddings += client.run("embed", {"text": np.array([[sentence]], object)}).values()
            embeddings += client.run("encoder", feed).values()
        for mode in ("brpc", "http_json", "grpc"):
            with StockClient(mode, server.port, client_folder(resnet_model())) as stock:
                scores.append(stock.predict({"image": image}, ["score"])["score"])
        with StockClient("brpc", server.port, conf) as stock:
            embeddings += stock.predict({"text": sentence}, ["last_hidden_state"]).values()
        scores += [
            each["score"] for each in client.run_together("resnet", [{"image": image[None]}] * 4)
        ]
        assert all(emulator.executions(card) > n for card, n in zip((4, 5), before, strict=True))

    assert [each.argmax() for each in scores] == [ESPRESSO] * 9
    assert len(embeddings) == 5
    for each in embeddings:
        assert np.vdot(each, expected) / np.linalg.norm(each) / np.linalg.norm(expected) > 0.999
