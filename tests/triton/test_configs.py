"""Reading `config.pbtxt`, and what is said of a mistake in it."""

import codecs

import pytest
from google.protobuf import descriptor_pb2
from tritonclient.grpc import model_config_pb2, service_pb2

from npu_serving.formats.triton.schema import new_config
from npu_serving.protocols.kserve.messages import message
from tests.support.triton import GATED, Client, Repository, ensemble, row, tensor, x_to_y

X, Y = tensor("input", "x"), tensor("output", "y")
ROWS = "max_batch_size: 8\n"
CONTROL = (
    "control_input { name: 'c' control { kind: CONTROL_SEQUENCE_%s fp32_false_true: [0, 1] } }"
)
STEP = ("fine", {"x": "x"}, {"y": "y"})

# Each is a config, and what its error must hold after "config.pbtxt".
MISTAKES = {
    "unknown_field": (
        f"{ROWS}# input {{\ninput {{\n  nme: 'x'\n}}",
        ':4: input[0].nme: Message type "ModelInput" has no field named "nme"',
    ),
    "unknown_type": (ROWS + X + tensor("output", "y", "FLOAT"), ":3: output[0]"),
    "cut_off": (ROWS + 'input { name: "x"', ":2: input[0].name:"),
    "two_schedulers": ("dynamic_batching {}\nsequence_batching {}", ":2: sequence_batching:"),
    "other_name": ('\nname: "another"', ":2: name: it must be the folder's name"),
    "zero_dim": (
        f"{ROWS}input [\n{{ name: 'x'\n  data_type: TYPE_FP32\n  dims: [ 0 ] }}\n]",
        ":5: input[0].dims: each size must be 1 or more",
    ),
    "second_in_a_list": (
        f"{ROWS}input [\n{{ name: 'x' }},\n{{\n name: 'x' }}\n]",
        ":5: input[1].name: 'x' is listed twice",
    ),
    "wrong_dims": (
        ROWS + tensor("input", "x", dims=[5]) + Y,
        ":2: input[0].dims: 'x' is [-1, 4] in the model, but [-1, 5] here",
    ),
    "wrong_type": (
        ROWS + X + tensor("output", "y", "INT32"),
        ":3: output[0].data_type: 'y' is TYPE_FP32 in the model",
    ),
    "wrong_name": (ROWS + X + tensor("output", "z"), ":3: output[0].name: the model has no 'z'"),
    "not_optional": (x_to_y(more="optional: true"), ":2: input[0].optional:"),
    "bad_reshape": (x_to_y(more="reshape { shape: [3] }"), ":2: input[0].reshape:"),
    "preferred": (
        x_to_y() + "dynamic_batching {\n preferred_batch_size: [9] }",
        ":5: dynamic_batching.preferred_batch_size:",
    ),
    "no_default_level": (
        x_to_y() + "dynamic_batching { priority_levels: 2 }",
        ":4: dynamic_batching.default_priority_level:",
    ),
    "cpu_with_gpus": (
        "instance_group { kind: KIND_CPU\n gpus: [0] }",
        ":2: instance_group[0].gpus:",
    ),
    "contradiction": (
        'platform: "onnxruntime_onnx"\nbackend: "python"',
        ":2: backend: it contradicts",
    ),
    "one_name_for_two_controls": (
        x_to_y() + f"sequence_batching {{\n{CONTROL % 'START'}\n{CONTROL % 'END'} }}",
        ":6: sequence_batching.control_input[1]: an earlier one has the same name",
    ),
    "cached_sequence": (
        x_to_y() + "sequence_batching {}\nresponse_cache { enable: true }",
        ":5: response_cache:",
    ),
    "label_above": (
        ROWS + X + tensor("output", "y", more='label_filename: "../../secret"'),
        ":3: output[0].label_filename: '../../secret' must name a file inside",
    ),
    "label_link": (
        ROWS + X + tensor("output", "y", more='label_filename: "link"'),
        ":3: output[0].label_filename: 'link' is a link that leads outside",
    ),
    "file_above": (
        'default_model_filename: "../../fine/1/model.onnx"',
        ":1: default_model_filename:",
    ),
    "unknown_agent": (
        'model_repository_agents { agents { name: "nobody" } }',
        ":1: model_repository_agents.agents[0]:",
    ),
    "unknown_backend": ('backend: "nothing"', ":1: backend: 'nothing' is none of onnxruntime"),
    "tensorflow": ('platform: "tensorflow_savedmodel"', "tf2onnx.convert"),
    "tensorrt": ('backend: "tensorrt"', "Serve the ONNX file that it was built from"),
    "dali": ('backend: "dali"', "Convert its steps to a model.py"),
    "made_twice": (
        x_to_y(rows=4) + ensemble(STEP, STEP),
        ":7: ensemble_scheduling.step[1].output_map: 'y' is produced twice",
    ),
    "never_made": (
        x_to_y(rows=4) + ensemble(("fine", {"x": "x"}, {"y": "t"})),
        ":3: output[0]: no input or step produces 'y'",
    ),
    "unmapped": (
        x_to_y(rows=4) + ensemble(("fine", {}, {"y": "y"})),
        "nothing is mapped to input 'x'",
    ),
    "clash": (
        x_to_y("INT32", rows=4) + ensemble(STEP),
        "'x' is TYPE_INT32 [-1, 4] from the ensemble, but TYPE_FP32",
    ),
    "larger_batch": (
        x_to_y(rows=5) + ensemble(STEP),
        ":1: max_batch_size: it is 5, but model 'fine' takes",
    ),
    "placed_ensemble": (
        x_to_y(rows=4) + ensemble(STEP) + "instance_group { count: 2 }",
        "instance_group: an ensemble has none",
    ),
    "looping_steps": (
        x_to_y(rows=4)
        + ensemble(STEP, ("fine", {"x": "a"}, {"y": "b"}), ("fine", {"x": "b"}, {"y": "a"})),
        "form a cycle",
    ),
}
SAVED_AS = {
    "bom": codecs.BOM_UTF8 + x_to_y().encode(),
    "crlf": x_to_y().replace("\n", "\r\n").encode(),
    "utf16": x_to_y().encode("utf-16"),
    "latin1": f"# caf\xe9\n{x_to_y()}".encode("latin-1"),
    "gbk": f"# 模型\n{x_to_y()}".encode("gbk"),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = Repository(tmp_path_factory.mktemp("configs"))
    models.scale("fine")
    for name, (config, _) in MISTAKES.items():
        models.scale(name, config=config)
    (secret := models.root.with_name("secret")).write_text("hidden")
    (models.root / "label_link" / "link").symlink_to(secret)
    for name, data in SAVED_AS.items():
        (models.scale(name).parents[1] / "config.pbtxt").write_bytes(data)
    file = models.scale("capitals")
    file.rename(file.with_name("MODEL.ONNX")).parents[1].joinpath("Config.PBTXT").write_text(
        x_to_y()
    )
    (models.root / "no_version").mkdir()
    models.add("lost_member", x_to_y() + ensemble(("absent", {"x": "x"}, {"y": "y"})))
    for name, other in (("hen", "egg"), ("egg", "hen")):
        models.add(name, x_to_y() + ensemble((other, {"x": "x"}, {"y": "y"})))
    models.python("typo", "def execute(self:", x_to_y())
    models.python(
        "idle",
        GATED,
        x_to_y() + "optimization { cuda { graphs: true } } response_cache { enable: true }",
    )
    for name, policy in (
        ("every", "all {}"),
        ("two", "latest { num_versions: 2 }"),
        ("named", "specific { versions: [1, 3, 9] }"),
    ):
        for version in (1, 2, 3):
            models.scale(name, version, f"version_policy {{ {policy} }}", version)
    with models.serving("--exit-on-error=false", "--strict-readiness=false") as server:
        yield server
    assert "Traceback" not in server.log.replace("was never closed\n  | Traceback", "", 1)


def error_of(server, name):
    return server.status()["repository"]["errors"][name]


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_reported_with_its_file_line_and_field(server, name):
    assert f"{name}/config.pbtxt" in error_of(server, name)
    assert MISTAKES[name][1] in error_of(server, name)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("no_version", "at least one version must be available"),
        ("lost_member", "its member 'absent' is not available"),
        ("hen", "the ensembles form a cycle"),
        ("typo", "1/model.py: SyntaxError"),
    ],
)
def test_a_model_that_cannot_load_says_why(server, name, words):
    assert words in error_of(server, name)


@pytest.mark.parametrize("name", [*SAVED_AS, "capitals"])
def test_a_config_saved_another_way_is_read(server, name):
    assert Client(server, "http").config(name)["max_batch_size"] == 8


def test_fields_with_no_effect_are_named_in_one_warning(server):
    [warning] = [
        line for line in server.log.splitlines() if "no effect" in line and "'idle'" in line
    ]

    assert "optimization.cuda (" in warning and "response_cache (" in warning


@pytest.mark.parametrize(("name", "versions"), [("every", "123"), ("two", "23"), ("named", "13")])
def test_the_version_policy_chooses_and_the_highest_answers_by_default(client, name, versions):
    assert client.document("get_model_metadata", name)["versions"] == list(versions)
    for version in ("", *versions):
        assert client.run(name, {"x": row(1)}, model_version=version)["y"][0, 0] == int(
            version or 3
        )


def test_strict_configs_are_not_completed(repository):
    repository.scale("bare")
    repository.scale("whole", config=f'backend: "onnxruntime"\n{x_to_y()}')

    flags = ("--strict-model-config=true", "--exit-on-error=false", "--strict-readiness=false")
    with repository.serving(*flags) as server:
        assert "has no config.pbtxt" in error_of(server, "bare")
        assert "dynamic_batching" not in Client(server, "http").config("whole")


def test_a_name_in_two_repositories_is_unavailable(repository, tmp_path_factory):
    other = Repository(tmp_path_factory.mktemp("other"))
    for each, own in ((repository, "mine"), (other, "yours")):
        each.scale("shared")
        each.scale(own)

    flags = ("--model-store", other.root, "--exit-on-error=false", "--strict-readiness=false")
    with repository.serving(*flags) as server:
        assert [model["name"] for model in server.status()["models"]] == ["mine", "yours"]
        assert "model appears in two or more repositories" in error_of(server, "shared")


def outline(descriptor, skipped=()):
    """All that decides the bytes on the wire and the text form, and no type's name."""
    return {
        field.number: (
            field.name,
            descriptor_pb2.FieldDescriptorProto.Type.Name(field.type),
            field.is_repeated,
            bool(field.containing_oneof),
            field.enum_type
            and {v.name: v.number for v in field.enum_type.values if v.name != "KIND_NPU"},
            field.message_type and outline(field.message_type, skipped),
        )
        for field in descriptor.fields
        if field.name not in skipped
    }


def test_the_config_schema_is_tritons():
    assert outline(new_config().DESCRIPTOR) == outline(model_config_pb2.ModelConfig.DESCRIPTOR)


@pytest.mark.parametrize(
    "name",
    [
        *("ModelInferRequest", "ModelStreamInferResponse", "ModelMetadataResponse"),
        *("ModelStatisticsResponse", "RepositoryIndexResponse", "SystemSharedMemoryStatusResponse"),
    ],
)
def test_the_service_schema_is_tritons(name):
    never_sent = ("memory_usage", "response_stats")

    assert outline(message(name).DESCRIPTOR) == outline(
        getattr(service_pb2, name).DESCRIPTOR, never_sent
    )
