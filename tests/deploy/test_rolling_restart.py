"""Three replicas behind HAProxy, with the shipped config. Neither it nor the callers retry."""

import socket
from contextlib import ExitStack, closing, suppress

import pytest
from tritonclient.grpc.service_pb2 import LogSettingsRequest

from npu_serving.transport.brpc_frames import RpcMeta, frame
from tests.deploy.load import Load
from tests.deploy.programs import reserved_ports, started
from tests.packaging.installing import need
from tests.support import onnx_models
from tests.support.paths import ROOT
from tests.support.server import SERVE, Server, wait_until
from tests.support.wire import brpc_replies, connected, encoded, first_floats, floats, over_brpc

pytestmark = pytest.mark.slow


class Fleet:
    def __init__(self, model, port, replica_ports, stack):
        self.port, self._model, self._stack = port, model, stack
        self.replicas = [self.start(each) for each in replica_ports]
        for replica in self.replicas:
            replica.wait_until_ready()
        env = {f"REPLICA_{n}": f"127.0.0.1:{each}" for n, each in enumerate(replica_ports, 1)}
        env |= {"LISTEN": f"127.0.0.1:{port}", "CHECK_EVERY": "100ms"}
        proxy = started("haproxy", "-db", "-f", ROOT / "configs/haproxy.cfg", env=env)
        stack.enter_context(proxy).wait_for(self._is_open)

    def start(self, port):
        flags = ["--model", self._model, "--host", "127.0.0.1", "--port", port, "--thread", 1]
        flags += ["--drain_delay=1", "--trust_loopback=false"]
        return self._stack.enter_context(closing(Server([*SERVE, *flags])))

    def _is_open(self):
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", self.port)):
            return True


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    need("haproxy")
    # Slow enough that every stop finds requests under way.
    model = onnx_models.slow(tmp_path_factory.mktemp("model"), size=128, depth=20)
    with reserved_ports(4) as (port, *replica_ports), ExitStack() as stack:
        yield Fleet(model, port, replica_ports, stack)


def wait_until_in_use(replica):
    replica.wait_until_ready()
    replica.wait_for(lambda: (replica.metric("npu_serving_requests_total") or 0) >= 20)


def test_brpc_passes_through_the_same_port(fleet):
    reply = over_brpc(fleet, encoded(floats(7, shape=[1, 1])))

    assert first_floats(reply) == [7]


def test_a_caller_of_the_proxy_cannot_change_a_replica(fleet):
    """brpc has no header in which the proxy could say that it calls for another."""
    method = {"service_name": "inference.GRPCInferenceService", "method_name": "LogSettings"}
    change = LogSettingsRequest(settings={"log_verbose_level": {"uint32_param": 1}})

    with connected(fleet) as connection:
        connection.sendall(frame(RpcMeta(request=method), change.SerializeToString()))
        [(meta, _)] = brpc_replies(connection, 1)

    assert "admin token" in meta.response.error_text


def test_restarting_each_replica_in_turn_fails_no_request(fleet, record_property):
    with Load(fleet.port, "slow").running() as load:
        for index, old in enumerate(fleet.replicas):
            wait_until_in_use(old)
            before = load.answered
            assert old.stop() == 0, old.log
            assert (load.answered - before).keys() == {"http", "grpc"}
            fleet.replicas[index] = fleet.start(old.port)
            wait_until_in_use(fleet.replicas[index])

    record_property("answered", dict(load.answered))
    assert load.failures == []


def test_a_replica_that_is_killed_does_fail_requests_on_both_protocols(fleet):
    """So nothing between the callers and the replicas could have hidden a failure above."""
    with Load(fleet.port, "slow").running() as load:
        wait_until(lambda: load.answered.keys() == {"http", "grpc"})
        for replica in fleet.replicas[:2]:
            replica.close()
        wait_until(lambda: {protocol for protocol, _, _ in load.failures} == {"http", "grpc"})

    assert "the load ended" not in str(load.failures)
