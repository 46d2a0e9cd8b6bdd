import codecs

import pytest

from npu_serving.core.errors import ServingError
from npu_serving.pipeline import LocalServiceHandler, Op, PipelineServer, RequestOp, ResponseOp
from npu_serving.pipeline.planning import plan_pipeline
from npu_serving.settings.resolve import model_plans
from tests.support.paddle_models import linear_model


@pytest.fixture
def warnings(caplog):
    return lambda: [record.getMessage() for record in caplog.records]


def planned(last=None, **config):
    last = last or Op("a", [RequestOp()])
    return plan_pipeline("test", ResponseOp([last]), {"http_port": 1, **config}, "config.yml")


def model_plan(top=None, **local):
    conf = {"local_service_conf": {"model_config": str(linear_model()), **local}}
    plan, _ = planned(op={"a": conf}, **top or {})
    return model_plans(plan.nodes[0].model.settings)[0]


@pytest.mark.parametrize(
    ("device_type", "devices", "use_npu", "compiled_only", "ids"),
    [
        (None, "", False, False, ()),
        (-1, "1", False, False, (1,)),
        (0, "1", False, False, ()),
        (1, 2, False, False, (2,)),
        (3, "", False, False, ()),
        (5, "0", True, True, (0,)),
        (6, "0,1", True, False, (0, 1)),
        (6, None, True, False, ()),
    ],
)
def test_device_type_and_devices_place_the_model(device_type, devices, use_npu, compiled_only, ids):
    placement = model_plan(device_type=device_type, devices=devices).placement

    assert (placement.use_npu, placement.compiled_only) == (use_npu, compiled_only)
    assert placement.runtime_ids == ids


def test_flags_of_serve_are_keys_too_for_one_model_or_for_all():
    plan = model_plan({"no_fallback": True, "precision": "fp16"}, npu_ids="4-5", precision="FP32")

    assert (plan.placement.npu_ids, plan.placement.fallback) == ("4-5", False)
    assert plan.spec.options.precision == "fp32"


def test_arguments_win_over_the_config():
    handler = LocalServiceHandler(str(linear_model()), device_type=6)
    op = Op("a", [RequestOp()], concurrency=3, local_service_handler=handler)

    plan, _ = planned(op, dag={"is_thread_op": False}, op={"a": {"concurrency": 5}})

    assert len(plan.workers) == 3
    assert plan.nodes[0].model.settings.use_ascend_cl


def test_both_ports_and_the_metrics_port_are_opened():
    _, options = planned(rpc_port=2, dag={"enable_prometheus": True, "prometheus_port": 3})

    assert (options.ports, options.metrics_port) == ({"http_port": 1, "rpc_port": 2}, 3)


def test_a_mistyped_key_gets_a_warning_with_the_nearest_right_one(warnings):
    local = {"device_typ": 0}
    planned(
        workernum=2, dag={"is_thread": 1}, op={"a": {"concurency": 2, "local_service_conf": local}}
    )

    assert [each.removeprefix("config.yml: ") for each in warnings()] == [
        f"{wrong} is unknown, and is ignored; did you mean {right!r}?"
        for wrong, right in [
            ("workernum", "worker_num"),
            ("dag.is_thread", "is_thread_op"),
            ("op.a.concurency", "concurrency"),
            ("op.a.local_service_conf.device_typ", "device_type"),
        ]
    ]


def test_a_models_key_one_level_too_high_counts_unless_it_is_set_below(warnings):
    local = {"model_config": str(linear_model()), "devices": "2"}
    plan, _ = planned(op={"a": {"device_type": 6, "devices": "5", "local_service_conf": local}})

    placement = model_plans(plan.nodes[0].model.settings)[0].placement
    assert (placement.use_npu, placement.runtime_ids) == (True, (2,))
    assert warnings() == [
        f"config.yml: op.a.{key} belongs under op.a.local_service_conf, and is {fate}"
        for key, fate in [("device_type", "read as if it were there"), ("devices", "ignored")]
    ]


def test_another_key_at_the_wrong_level_is_told_its_place(warnings):
    model_plan({"is_thread_op": False}, concurrency=2)

    assert [each.partition("; ")[2] for each in warnings()] == [
        "it belongs under dag",
        "it belongs under op.NAME",
    ]


def test_true_and_false_may_be_quoted():
    plan, _ = planned(dag={"is_thread_op": "False"}, op={"a": {"concurrency": "3"}})

    assert len(plan.workers) == 3


def test_keys_with_no_effect_are_named_in_one_warning_unless_they_are_off(warnings):
    model_plan({"dag": {"channel_size": 4}}, use_mkldnn=True, use_calib=False, min_subgraph_size=3)

    [warning] = warnings()
    assert "dag.channel_size (" in warning and "use_mkldnn (" in warning
    assert "use_calib" not in warning


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"http_port": None}, "needs this, or rpc_port"),
        ({"worker_num": "many"}, "worker_num: expected a whole number, but got 'many'"),
        ({"dag": [1]}, "dag: expected lines of the form"),
        ({"op": {"a": {"batch_size": 0}}}, r"op\.a\.batch_size: expected a number from 1"),
        ({"op": {"A": {}}}, r"op\.A: the script has no such op, only \['a'\]; did you mean 'a'"),
        ({"op": {"a": {"local_service_conf": {"model_config": "gone"}}}}, "there is no 'gone'"),
        ({"op": {"a": {"local_service_conf": {"device_type": 9}}}}, "from -1 to 6, but got 9"),
        ({"op": {"a": {"server_endpoints": "a:1", "client_type": "x"}}}, "client_type: expected"),
    ],
)
def test_a_mistake_in_the_config_names_its_key(config, message):
    with pytest.raises(ServingError, match=f"config.yml: .*{message}"):
        planned(**config)


def test_a_cycle_is_named():
    first = Op("first", [RequestOp()])
    second = Op("second", [first])
    first.set_input_ops([*first.get_input_ops(), second])

    with pytest.raises(ServingError, match=r"cycle: '\w+' -> '\w+' -> '\w+'"):
        planned(second)


def test_so_are_a_repeated_name_an_op_with_no_input_and_a_jump_to_nowhere():
    read = RequestOp()
    for last, message in [
        (Op("a", [Op("a", [read])]), "two ops are named 'a'"),
        (Op("a", [read, Op("b")]), "op 'b' has no input_ops"),
        (Op("a", [read], jump_to_ops=[Op("c", [read])]), "jumps to 'c'"),
        (read, "no op between"),
    ]:
        with pytest.raises(ServingError, match=message):
            planned(last)


def test_a_file_with_a_bom_and_crlf_loads(tmp_path):
    text = "# 端口\r\nrpc_port: 9998\r\nop:\r\n  a:\r\n    fetch_list:\r\n"
    (tmp_path / "config.yml").write_bytes(codecs.BOM_UTF8 + text.encode())
    server = PipelineServer()
    server.set_response_op(ResponseOp([Op("a", [RequestOp()])]))

    server.prepare_server(str(tmp_path / "config.yml"))

    assert server._prepared[1].ports == {"rpc_port": 9998}
