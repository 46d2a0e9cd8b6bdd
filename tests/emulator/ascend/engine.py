"""The cards' arithmetic. Each loaded model is a connection; copies of one share a session.

It is a process of its own, so the program under test gains no threads, memory or children by it.
"""

import os
import socket
import sys
import threading
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

from . import aipp, om, wire
from .arena import adopt
from .install import ARCH_VARIABLE, release_of
from .machine import STATE_VARIABLE, Machine
from .sessions import open_session

_DAMAGED, _GRAPH_ENGINE_FAILED, _EXECUTION_FAILED = 145006, 500002, 507011
_NOT_AN_OM = 100013

_programs = WeakValueDictionary()
_programs_lock = threading.Lock()


class Program:
    def __init__(self, description, graph):
        self.description = description
        self.inputs = [port for port in description["inputs"] if not port.get("is_gear")]
        self._graph, self._session, self._lock = graph, None, threading.Lock()
        self._dry_results = {}

    def session(self):
        with self._lock:
            if self._session is None:
                self._session, self._graph = open_session(self._graph), None
        return self._session

    def run(self, shapes, contents):
        given = zip(self.inputs, shapes, contents, strict=True)
        return self.session().run(None, {port["name"]: _tensor(port, *t) for port, *t in given})

    def dry_run(self, shapes, sizes):
        if shapes not in self._dry_results:
            results = self.run(shapes, [bytes(size) for size in sizes])
            self._dry_results[shapes] = [np.zeros(r.shape, r.dtype) for r in results]
        return self._dry_results[shapes]


def main(arguments):
    listener = socket.socket(fileno=sys.stdin.fileno())
    while True:
        connection, _ = listener.accept()
        threading.Thread(target=_serve, args=(connection, arguments[0]), daemon=True).start()


def _serve(connection, version):
    with connection, suppress(EOFError, ConnectionError):
        purpose, files, _, _ = socket.recv_fds(connection, 1, 2)
        if not files:
            return
        arena = adopt(files[1])
        program = _load(connection, files[0], purpose, version)
        while program:
            _execute(connection, program, arena)


def _load(connection, om_file, purpose, version):
    content, folder = b"", Path(f"/proc/self/fd/{om_file}").readlink().parent
    try:
        with os.fdopen(om_file, "rb") as file:
            file.seek(0)
            content = file.read()
        description, graph = om.read(content)
    except (OSError, ValueError) as error:
        code = _DAMAGED if content.startswith(b"IMOD") else _NOT_AN_OM
        return connection.sendall(wire.verdict(code, str(error)))
    if text := _why_not_here(description, folder, version):
        return connection.sendall(wire.verdict(_GRAPH_ENGINE_FAILED, text))
    with _programs_lock:
        program = _programs.setdefault(description["digest"], Program(description, graph))
    if purpose == b"\1":
        program.session()
        _keep_warm(program)
    connection.sendall(wire.verdict() + wire.layout(description))
    return program


def _why_not_here(description, folder, version):
    """The sources are in github.com/hicann/ge: model_helper.cc, and the manual's CLI_options."""
    if release_of(description["cann"]) > release_of(version):
        return f"the model is from CANN {description['cann']}, and this run time is {version}"
    made_for, here = description.get("host_cpu"), os.environ[ARCH_VARIABLE]
    if made_for not in (None, here):  # CheckOsCpuInfoAndOppVersion
        return f"the model's cpu type is [{made_for}], and the system's is [{here}]"
    is_virtual = any(b"vir" in chip.name for chip in Machine(os.environ[STATE_VARIABLE]).chips)
    if is_virtual and not description.get("is_virtual"):  # --virtual_type.md
        return "the model was not compiled for a virtual device"
    if (name := description.get("weight_file")) and not (folder / name).exists():
        return f"the model's weight file {name} does not exist"  # --external_weight.md
    return None


@lru_cache(maxsize=2)
def _keep_warm(program):
    """The cache holds on to the latest, so that a restarted worker loads quickly."""


def _execute(connection, program, arena):
    (is_dry,) = wire.FLAG.unpack(_receive(connection, wire.FLAG.size))
    shapes, contents = [], []
    for _ in program.inputs:
        shape, size = wire.read_extent(_receive(connection, wire.EXTENT.size))
        shapes.append(shape)
        contents.append(size if is_dry else _content(connection, arena, size))
    try:
        results = (program.dry_run if is_dry else program.run)(tuple(shapes), contents)
    except Exception as error:  # ONNX Runtime's errors have no other common base.
        return connection.sendall(wire.verdict(_EXECUTION_FAILED, f"Model execute failed: {error}"))
    parts = [part for r in results for part in (wire.extent(r.shape, r.nbytes), r.tobytes())]
    return connection.sendall(b"".join([wire.verdict(), *parts]))


def _content(connection, arena, size):
    (place,) = wire.FLAG.unpack(_receive(connection, wire.FLAG.size))
    return _receive(connection, size) if place == wire.NOWHERE else arena.read(place, size)


def _tensor(port, shape, content):
    values = np.frombuffer(content, port["dtype"])
    return aipp.apply(port["aipp"], values, shape[0]) if "aipp" in port else values.reshape(shape)


def _receive(connection, size):
    content = bytearray(size)
    rest = memoryview(content)
    while rest:
        if not (count := connection.recv_into(rest)):
            raise EOFError
        rest = rest[count:]
    return content
