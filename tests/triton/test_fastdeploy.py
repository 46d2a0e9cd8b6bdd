"""Repositories written for FastDeploy 1, on the CPU and on emulated cards."""

import shutil

import numpy as np
import pytest
from google.protobuf import text_format

from npu_serving.core.spec import Signature, TensorSpec
from npu_serving.formats.triton.reading import ConfigError
from npu_serving.formats.triton.schema import new_config
from npu_serving.models.kinds.groups import complete_groups
from npu_serving.models.kinds.load_context import Defaults, LoadContext
from npu_serving.models.kinds.tuning import tuned
from tests.support.emulator import Emulator
from tests.support.paddle_models import linear_answer, linear_model
from tests.support.triton import Client, ensemble, row, tensor, x_to_y

BACKEND = 'backend: "fastdeploy"\n'
ON_CPU, ON_GPU, ON_CARD = (f"instance_group {{ kind: KIND_{k} }}" for k in ("CPU", "GPU", "NPU"))
IMAGES = x_to_y(dims=[3, -1, -1], rows=2)
GRAPH = Signature(*((TensorSpec(name, np.dtype("f"), (-1, 3, -1, -1)),) for name in "xy"))


def accelerators(side, **engines):
    def entry(name, parameters):
        pairs = (f'parameters {{ key: "{k}" value: "{v}" }}' for k, v in parameters.items())
        return f'{{ name: "{name}" {" ".join(pairs)} }}'

    listed = ", ".join(entry(*each) for each in engines.items())
    return (
        f"optimization {{ execution_accelerators {{ {side}_execution_accelerator: [{listed}] }} }}"
    )


def profile(least, usual, most, **engine):
    shapes = {"min_shape": {"x": least}, "opt_shape": {"x": usual}, "max_shape": {"x": most}}
    return accelerators("gpu", tensorrt=engine, **shapes)


def read(config, tmp_path):
    """The engine's options, and the names of the settings that have no effect."""
    parsed = text_format.Parse(BACKEND + IMAGES + config, new_config())
    context = LoadContext(parsed, 1, tmp_path, tmp_path, Defaults())
    complete_groups(context)
    return tuned(context, GRAPH, reads_parameters=False), sorted(context.ignored)


@pytest.mark.parametrize(
    ("config", "expected", "ignored"),
    [
        (
            ON_CPU + accelerators("cpu", paddle={"cpu_threads": 3, "use_mkldnn": 1}),
            {"threads": 3},
            ["paddle's use_mkldnn"],
        ),
        (ON_CPU * 2 + accelerators("cpu", onnxruntime={"cpu_threads": 6}), {"threads": 6}, []),
        (ON_CPU * 2 + accelerators("cpu", openvino={"cpu_threads": 6}), {"threads": 3}, []),
        (ON_CPU + accelerators("cpu", paddle={"cpu_threads": -1}), {"threads": 1}, []),
        (
            ON_GPU + accelerators("gpu", tensorrt={"precision": "TRT_FP16", "workspace_size": 99}),
            {"use_trt": True, "precision": "fp16", "trt_workspace_size": 99},
            [],
        ),
        (
            ON_GPU + accelerators("gpu", paddle={"use_paddle_trt": 1, "precision": "pd_fp16"}),
            {"use_trt": True, "precision": None},
            ["paddle's precision"],
        ),
        (
            ON_CPU + accelerators("gpu", tensorrt={"precision": "trt_fp16"}),
            {"use_trt": False, "precision": None},
            ["the accelerator tensorrt"],
        ),
        (
            ON_CARD + profile("1 3 8 8", "1 3 8 8", "2 3 8 8", precision="trt_fp32"),
            {"shape_gears": ({"x": (-1, 3, 8, 8)},), "precision": "fp32"},
            [],
        ),
        (
            ON_CARD + profile("1 3 4 4", "1 3 8 8", "2 3 8 8"),
            {"shape_gears": (), "likely_shapes": ({"x": (-1, 3, 4, 4)}, {"x": (-1, 3, 8, 8)})},
            [],
        ),
    ],
)
def test_accelerators_become_engine_options(config, expected, ignored, tmp_path):
    options, unused = read(config, tmp_path)

    assert ({name: getattr(options, name) for name in expected}, unused) == (expected, ignored)


@pytest.mark.parametrize(
    ("config", "fragment"),
    [
        (accelerators("cpu", lite={}), "'lite' is none of paddle"),
        (accelerators("cpu", paddle={"cpu_threads": "many"}), "cpu_threads: expected a whole"),
        (ON_CARD + profile("1 3 4 4", "1,3,8,8", ""), "x: expected a whole number"),
        (ON_CARD + profile("1 3 4 4", "1 3 8", "1 3 8 8"), "opt_shape gives 'x' [1, 3, 8]"),
        (ON_CPU + accelerators("gpu", paddle={"encryption_key": "hush"}), "npu-serving encrypt"),
    ],
)
def test_a_wrong_accelerator_is_refused_with_its_cause(config, fragment, tmp_path):
    with pytest.raises(ConfigError) as caught:
        read(config, tmp_path)

    assert fragment in caught.value.message
    assert "hush" not in caught.value.message


def test_an_ensemble_runs_with_fastdeploys_file_names_and_start_line(repository):
    pixels, text = tensor("input", "x", "UINT8", [13]), tensor("output", "y", "STRING", [-1])
    rows = "max_batch_size: 16\n"
    repository.python(
        "preprocess",
        """def execute(self, requests):
            scaled = [(get(each) / 255).astype("f").__dlpack__() for each in requests]
            return [pb.InferenceResponse([pb.Tensor.from_dlpack("y", s)]) for s in scaled]""",
        rows + pixels + tensor("output", "y", dims=[13]),
    )
    ends = tensor("input", "x", dims=[13]) + tensor("output", "price", dims=[1])
    engine = accelerators("cpu", openvino={"cpu_threads": 1, "num_streams": 1})
    folder = repository.copy("runtime", linear_model(), BACKEND + rows + ends + ON_CPU + engine)
    for suffix in (".pdmodel", ".pdiparams"):
        next(folder.glob(f"*{suffix}")).rename(folder / f"model{suffix}")
    repository.python(
        "postprocess",
        """def execute(self, requests):
            texts = [[json.dumps(each.tolist()) for each in get(r)] for r in requests]
            return [reply(y=np.array(each, object)) for each in texts]""",
        rows + tensor("input", "x", dims=[-1]) + text,
    )
    shutil.copy(folder / "model.pdmodel", repository.scale("both", config=BACKEND).parent)
    steps = ensemble(
        ("preprocess", {"x": "x"}, {"y": "scaled"}),
        ("runtime", {"x": "scaled"}, {"price": "prices"}),
        ("postprocess", {"x": "prices"}, {"y": "y"}),
    )
    repository.add("whole", rows + pixels + text + steps)
    # FastDeploy compares neither the batch axis nor an output's dims with the model.
    loose = tensor("input", "x") + tensor("output", "y", dims=[2, 7])
    fixed = "(float[1, 4] x) => (float[1, 4] y) { y = Neg(x) }"
    repository.onnx("loose", fixed, BACKEND + rows + loose)

    with repository.serving("--backend-config=python,shm-default-byte-size=10485760") as server:
        client, sent = Client(server, "grpc"), np.arange(26, dtype=np.uint8).reshape(2, 13)
        answers = [float(each[1:-1]) for each in client.run("whole", {"x": sent})["y"].flat]
        assert np.allclose(answers, linear_answer(sent / 255).ravel(), atol=1e-5)
        assert client.document("get_model_metadata", "runtime")["platform"] == "fastdeploy"
        assert "openvino's num_streams" in server.log
        assert client.run("both", {"x": row(1)})["y"].tolist() == [[2] * 4]
        assert client.run("loose", {"x": row(1)})["y"].tolist() == [[-1] * 4]


@pytest.mark.slow
@pytest.mark.parametrize(("chip", "takes_any_size"), [("310P", True), ("310", False)])
def test_configs_for_tensorrt_and_kunlun_land_on_cards(chip, takes_any_size, repository, tmp_path):
    emulator = Emulator(tmp_path / "host", f"{chip}:4,5")
    graph = "(float[N, 3, H, W] x) => (float[N, 3, H, W] y) { y = Neg(x) }"
    group = "instance_group { kind: KIND_GPU gpus: 0 count: 1 }"
    sizes = profile("1 3 4 4", "1 3 8 8", "2 3 16 16", precision="trt_fp16")
    repository.onnx("trt", graph, BACKEND + IMAGES + group + sizes)
    xpu = accelerators("cpu", paddle_xpu={"kunlunxin_id": 1, "precision": "int16"})
    repository.scale("xpu", config=BACKEND + x_to_y() + ON_CPU + xpu)
    flags = ("--use_ascend_cl", "--cache_dir", tmp_path / "cache")

    with repository.serving(*flags, prefix=emulator.prefix) as server:
        client = Client(server, "http")
        devices = {each["name"]: each["devices"] for each in server.status()["models"]}
        assert devices == {"trt": ["npu:4"], "xpu": ["npu:5"]}
        assert client.run("xpu", {"x": row(3)})["y"].tolist() == [[6] * 4]
        for side, is_on_card in ((8, True), (16, True), (6, takes_any_size)):
            before, image = emulator.executions(4), np.ones((1, 3, side, side), "f")
            assert np.array_equal(client.run("trt", {"x": image})["y"], -image)
            assert emulator.executions(4) - before == is_on_card
    assert emulator.report() == []
