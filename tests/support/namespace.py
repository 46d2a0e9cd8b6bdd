"""Namespaces of a test's own: a network with loopback alone, or small and read-only disks."""

import os
import pickle
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.paths import ROOT
from tests.support.server import wait_until

_HOLD = "ip link set lo up && echo up && exec cat"
_CALL = "import pickle, sys; pickle.dump(pickle.load(sys.stdin.buffer)(), sys.stdout.buffer)"


class Namespace:
    def __init__(self):
        try:
            self._holder = subprocess.Popen(
                ["unshare", "--map-root-user", "--net", "sh", "-c", _HOLD],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
        except FileNotFoundError:
            pytest.skip("a network namespace needs unshare")
        if not self._holder.stdout.readline():
            self._holder.communicate()
            pytest.skip("cannot make a network namespace; it needs user namespaces and iproute2")
        enter = ["nsenter", "--user", "--preserve-credentials", "--net"]
        self.prefix = [*enter, f"--target={self._holder.pid}"]
        self._started = []
        self._logs = tempfile.TemporaryDirectory()

    def start(self, command, ports, *, cwd, env=None):
        """Returns once the ports are open. The process leads a group, which `close` kills."""
        log = Path(self._logs.name, str(len(self._started)))
        with log.open("w") as file:
            process = subprocess.Popen(
                [*self.prefix, *map(str, command)],
                cwd=cwd,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        self._started.append(process)
        wait_until(lambda: process.poll() is not None or set(ports) <= self._open_ports(), 300)
        assert process.poll() is None, log.read_text(errors="replace")
        return process

    def run(self, *command, **options):
        """Its standard output."""
        words = [*self.prefix, *map(str, command)]
        done = subprocess.run(words, capture_output=True, text=True, timeout=60, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def call(self, function):
        """The result of a function that can be pickled, called inside the namespace."""
        words = [*self.prefix, sys.executable, "-c", _CALL]
        return pickle.loads(subprocess.check_output(words, input=pickle.dumps(function), cwd=ROOT))

    def curl(self, url, *options):
        """(status, body)"""
        if not shutil.which("curl"):
            pytest.skip("curl is not installed")
        printed = self.run("curl", "-sS", "--noproxy", "*", "-w", "\n%{http_code}", *options, url)
        body, _, status = printed.rpartition("\n")
        return int(status), body

    def _open_ports(self):
        tables = (Path(f"/proc/{self._holder.pid}/net/{name}") for name in ("tcp", "tcp6"))
        rows = [line.split() for t in tables if t.exists() for line in t.read_text().splitlines()]
        return {int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == "0A"}

    def close(self):
        for process in self._started:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        self._holder.communicate()
        self._logs.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def with_mounts(*mounts):
    """A command prefix, under which each (folder, options) is a new tmpfs that no other sees."""
    steps = [shlex.join(["mount", "-t", "tmpfs", "-o", how, "none", str(at)]) for at, how in mounts]
    script = " && ".join([*steps, 'exec "$@"'])
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("cannot make a mount namespace; it needs unshare and user namespaces")
    return prefix
