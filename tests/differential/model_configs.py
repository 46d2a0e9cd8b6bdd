"""Configs of a Python model for the `control` family: some to complete, and some to refuse."""

from tests.differential.model_states import ENDS, ON_CPU
from tests.support.triton import tensor, x_to_y

X, Y = tensor("input", "x"), tensor("output", "y")


def _sequences(settings):
    return f"{ENDS}sequence_batching {{ {settings} }}"


def _control(kind, values, name="c"):
    return (
        f'control_input {{ name: "{name}" control {{ kind: CONTROL_SEQUENCE_{kind} {values} }} }}'
    )


def _batching(settings):
    return f"{ENDS}dynamic_batching {{ {settings} }}"


_FLAGS = "int32_false_true: [0, 1]"
_STATE = 'state { input_name: "i" output_name: "o" data_type: TYPE_FP32 dims: 1 %s }'
# None names a file that is absent, since Triton 2.51 then waits for ever.
CONFIGS = {
    "plain": ENDS,
    "no batch axis": X + Y,
    "no tensors": "",
    "no outputs": X,
    "no inputs": Y,
    "default batching": _batching(""),
    "batching with no batch axis": X + Y + "dynamic_batching {}",
    "queues": _batching(
        "preferred_batch_size: [4, 2] priority_levels: 2 default_priority_level: 2 "
        "priority_queue_policy { key: 1 value { timeout_action: DELAY max_queue_size: 3 } }"
    ),
    "default sequences": _sequences(""),
    "oldest": _sequences(f"oldest {{ max_candidate_sequences: 2 }} {_control('END', _FLAGS)}"),
    "reshapes": x_to_y(dims=[1], more="reshape { shape: [] }"),
    "parameters": ENDS + 'parameters { key: "a" value { string_value: "b" } }',
    "decoupled": ENDS + "model_transaction_policy { decoupled: true }",
    "image": x_to_y(dims=[3, 2, 2], more="format: FORMAT_NCHW optional: true"),
    "named group": ENDS + 'instance_group { name: "mine" kind: KIND_CPU count: 1 }',
    "no version at all": ENDS + "version_policy { latest { num_versions: 0 } }",
    "no listed version": ENDS + "version_policy { specific {} }",
    "absent version": ENDS + "version_policy { specific { versions: 2 } }",
    "syntax": ENDS + "input {",
    "unknown field": ENDS + "mine: 1",
    "field twice": ENDS + "max_batch_size: 2",
    "other name": ENDS + 'name: "another"',
    "other platform": ENDS + 'platform: "onnxruntime_onnx"',
    "negative batch size": x_to_y(rows=-1),
    "no type": 'input { name: "x" dims: 1 }' + Y,
    "no name": "input { data_type: TYPE_FP32 dims: 1 }" + Y,
    "no dims": x_to_y(dims=[]),
    "dim of 0": x_to_y(dims=[0]),
    "dim of -2": x_to_y(dims=[-2]),
    "input twice": X + X + Y,
    "output twice": X + Y + Y,
    "reshape of another size": x_to_y(more="reshape { shape: [3] }"),
    "reshape to a scalar": x_to_y(dims=[1], rows=0, more="reshape { shape: [] }"),
    "reshape across an open axis": x_to_y(dims=[2, -1, 3], more="reshape { shape: [3, -1, 2] }"),
    "flat image": x_to_y(more="format: FORMAT_NHWC"),
    "shape tensor": x_to_y("INT32", more="is_shape_tensor: true"),
    "absent labels": X + tensor("output", "y", more='label_filename: "none.txt"'),
    "two schedulers": _batching("") + "sequence_batching {}",
    "preferred size of 0": _batching("preferred_batch_size: 0"),
    "preferred size past the most": _batching("preferred_batch_size: 5"),
    "no default priority": _batching("priority_levels: 2"),
    "default priority with no levels": _batching("default_priority_level: 2"),
    "order with priorities": _batching(
        "preserve_ordering: true priority_levels: 2 default_priority_level: 1"
    ),
    "control with one value": _sequences(_control("START", "int32_false_true: 1")),
    "control with two types": _sequences(_control("START", f"{_FLAGS} fp32_false_true: [0, 1]")),
    "control twice": _sequences(_control("END", _FLAGS) + _control("END", _FLAGS, "d")),
    "one name for two controls": _sequences(_control("END", _FLAGS) + _control("START", _FLAGS)),
    "id as a fraction": _sequences(_control("CORRID", "data_type: TYPE_FP32")),
    "slots over full": _sequences("direct { minimum_slot_utilization: 2 }"),
    "state of another type": _sequences(
        _STATE % 'initial_state { name: "a" data_type: TYPE_INT32 dims: 1 zero_data: true }'
    ),
    "cached sequences": _sequences("") + "response_cache { enable: true }",
    "cpu with gpus": ENDS + "instance_group { kind: KIND_CPU gpus: 0 }",
    "negative count": ENDS + "instance_group { kind: KIND_CPU count: -1 }",
    "batch input with no source": ENDS + 'batch_input { target_name: "n" data_type: TYPE_INT32 }',
    "warm-up of an unknown input": ENDS
    + """model_warmup { name: "w" batch_size: 1
        inputs { key: "z" value { data_type: TYPE_FP32 dims: 1 zero_data: true } } }""",
}
CONFIGS = {name: ON_CPU * ("instance_group" not in c) + c for name, c in CONFIGS.items()}
