"""Runs inside a network namespace: starts a server, asks it once, stops it, and prints a report."""

import json
import socket
import subprocess
import sys

import numpy as np
import psutil

from tests.support.server import running


def is_listening(process):
    return any(each.status == psutil.CONN_LISTEN for each in process.net_connections())


def main(server, health, env):
    def is_healthy():
        return bool(health) and subprocess.run(health, capture_output=True).returncode == 0

    report = {"interfaces": [name for _, name in socket.if_nameindex()]}
    with running(server, env=env) as started:
        report["port"] = started.port
        report["price"] = started.predict({"x": np.ones((1, 13), "float32")})["price"].item()
        report["model"] = started.status()["models"][0]
        report["healthy"] = is_healthy()
        # As `docker stop` does, signal the server itself. buildah would answer with SIGKILL.
        processes = [psutil.Process(started.process.pid), *started.descendants]
        next(filter(is_listening, processes)).terminate()
        assert started.process.wait(120) == 0, started.log
    report["healthy once stopped"] = is_healthy()
    print(json.dumps(report))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
