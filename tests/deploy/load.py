"""Steady callers that check each reply against their own request, and never send one twice."""

import http.client
import itertools
import json
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager

import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc

_CALLERS_EACH = 4
_MOST_REQUESTS = 200_000
_MOST_SECONDS = 300
_PATIENCE = 60
_PAUSE = 0.01  # It leaves a core for the replica that is starting.


class Load:
    """The model must answer `x` [1, 1] with an equal `y`."""

    def __init__(self, port, model):
        self._port, self._model = port, model
        self._numbers = itertools.count(1)
        self._stopped = threading.Event()
        self._give_up = time.monotonic() + _MOST_SECONDS
        self._answered = []
        self.failures = []

    @property
    def answered(self):
        """The count of right replies, by protocol."""
        return Counter(self._answered[:])

    @contextmanager
    def running(self):
        callers = [
            threading.Thread(target=each)
            for each in (self._over_http, self._over_grpc) * _CALLERS_EACH
        ]
        for caller in callers:
            caller.start()
        try:
            yield self
        finally:
            self._stopped.set()
            for caller in callers:
                caller.join()

    def _over_http(self):
        def ask(number):
            tensor = {"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [number]}
            path, body = f"/v2/models/{self._model}/infer", json.dumps({"inputs": [tensor]})
            try:
                connection.request("POST", path, body.encode())
                reply = connection.getresponse()
                text = reply.read()
            except (OSError, http.client.HTTPException) as error:
                connection.close()
                return repr(error)
            return json.loads(text)["outputs"][0]["data"] if reply.status == 200 else text

        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=_PATIENCE)
        with closing(connection):
            self._keep_asking("http", ask)

    def _over_grpc(self):
        def ask(number):
            request = service_pb2.ModelInferRequest(model_name=self._model)
            request.inputs.add(name="x", datatype="FP32", shape=[1, 1])
            request.raw_input_contents.append(np.float32(number).tobytes())
            try:
                reply = stub.ModelInfer(request, timeout=_PATIENCE)
            except grpc.RpcError as error:
                return f"{error.code().name}: {error.details()}"
            return np.frombuffer(reply.raw_output_contents[0], np.float32).tolist()

        options = [("grpc.enable_retries", 0), ("grpc.enable_http_proxy", 0)]
        with grpc.insecure_channel(f"127.0.0.1:{self._port}", options) as channel:
            stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
            self._keep_asking("grpc", ask)

    def _keep_asking(self, protocol, ask):
        while not self._stopped.wait(_PAUSE):
            number = next(self._numbers)
            if number > _MOST_REQUESTS or time.monotonic() > self._give_up:
                self.failures.append((protocol, number, "the load ended before the test did"))
                return
            try:
                answer = ask(number)
            except Exception as error:  # A thread's own end would go unnoticed.
                answer = repr(error)
            if answer == [number]:
                self._answered.append(protocol)
            else:
                self.failures.append((protocol, number, answer))
