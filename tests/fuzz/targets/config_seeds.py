"""Configs that between them use each kind of value and each scheduler."""

SERVE = [
    b"format_version: 1\nmodel: [a, b]\nport: 9292\nuse_ascend_cl: true\nnpu_ids: [[4], [6, 7]]\n",
    b"""\
model: a
gpu_ids: [0, 1]
precision: FP16
batch_gears: [1, 8]
shape_gears: ["x:-1,3;y:1"]
atc_options: [--a=b]
request_timeout: 1.5
accuracy_tolerance: 5%
""",
    b"model-repository: a\nlog_verbose: 1\ncuda_memory_pool_byte_size: '0:9'\nlora: [a=b]\n",
]
PIPELINE = [
    b"""\
http_port: 1
worker_num: 4
dag: {is_thread_op: false, use_profile: true, tracer: {interval_s: 2}}
op:
  a:
    concurrency: 2
    batch_size: 40
    auto_batching_timeout: 5
    local_service_conf: {model_config: m, device_type: 6, devices: [0], fetch_list: y}
  b: {server_endpoints: ["127.0.0.1:1"], timeout: 10}
""",
    b"""\
rpc_port: 1
build_dag_each_worker: true
no_fallback: true
op:
  a: &a {local_service_conf: {model_config: m, use_mkldnn: true, precision: fp32}}
  b: {<<: *a, retry: 2}
""",
]
PROTOTXT = [
    b"""\
feed_var { name: "x" alias_name: "rows" is_lod_tensor: false feed_type: 1 shape: 13 }
feed_var { name: "ids" is_lod_tensor: true feed_type: 0 shape: [-1, 1] }
fetch_var { name: "fc.tmp" alias_name: "y" fetch_type: 20 }
""",
]
_ENDS = b"""\
name: "m"
max_batch_size: 8  # rows
input [ { name: "x" data_type: TYPE_FP32 dims: [ 2, -1 ] reshape { shape: [ -1, 2 ] } } ]
output { name: "y", data_type: TYPE_STRING, dims: 1 }
"""
PBTXT = [
    _ENDS + rest
    for rest in [
        b"""\
dynamic_batching {
  preferred_batch_size: [ 4 ] priority_levels: 1 default_priority_level: 1 preserve_ordering: true
  priority_queue_policy { key: 1 value { max_queue_size: 2 } }
}
instance_group [ { count: 2 kind: KIND_GPU gpus: [ 0 ] } ]
version_policy { specific { versions: [ 1 ] } }
response_cache { enable: true }
""",
        b"""\
sequence_batching {
  oldest { max_candidate_sequences: 2 }
  control_input { name: "s" control { kind: CONTROL_SEQUENCE_START fp32_false_true: [ 0, 1 ] } }
  control_input { name: "i" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 } }
  state {
    input_name: "a" output_name: "b" data_type: TYPE_INT32 dims: -1
    initial_state { data_type: TYPE_INT32 dims: 1 zero_data: true }
  }
}
""",
        b"""\
batch_input { kind: BATCH_ELEMENT_COUNT target_name: "n" data_type: TYPE_FP32 source_input: "x" }
batch_output { kind: BATCH_SCATTER_WITH_INPUT_SHAPE target_name: "y" source_input: "x" }
ensemble_scheduling { step { model_name: "a" input_map { key: "x" value: "x" } } }
parameters { key: "k" value: < string_value: 'v' > }
""",
    ]
]
