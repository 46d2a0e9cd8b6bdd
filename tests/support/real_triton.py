"""NVIDIA's Triton, as the `nvidia-pytriton` wheel holds it: release 2.51, with only the Python
backend. The benchmarks measure it, and the differential test takes its answers as right."""

import os
import shutil
import sys
import sysconfig
import uuid
from contextlib import contextmanager
from pathlib import Path

from tests.support.server import Server, free_ports
from tests.support.stock_env.once import pinned_environment

PINS = ("nvidia-pytriton==0.7.0", "numpy==1.26.4")
_PYTHON = "{}.{}".format(*sys.version_info)


class RealTriton:
    """How to start one Triton on loopback. `venv` is an environment that has `PINS`."""

    def __init__(self, venv):
        self._home = venv / f"lib/python{_PYTHON}/site-packages/pytriton/tritonserver"
        self._region = f"npu_serving_test_{uuid.uuid4().hex}"
        if not (stub := self._home / "backends/python/triton_python_backend_stub").exists():
            draft = stub.with_name(self._region)  # Another process may be doing the same.
            shutil.copy(self._home / "python_backend_stubs" / _PYTHON / stub.name, draft)
            draft.replace(stub)
        # The stub finds its packages by the first python on PATH, and links to libpython.
        self.env = {"PATH": f"{venv / 'bin'}:{os.environ['PATH']}"}
        self.env["LD_LIBRARY_PATH"] = sysconfig.get_config_var("LIBDIR")

    def command(self, repository, http_port, grpc_port):
        return [
            self._home / "bin/tritonserver",
            f"--model-repository={repository}",
            f"--backend-directory={self._home / 'backends'}",
            f"--backend-config=python,shm-region-prefix-name={self._region}",
            *["--http-address=127.0.0.1", f"--http-port={http_port}"],
            *["--grpc-address=127.0.0.1", f"--grpc-port={grpc_port}"],
            "--allow-metrics=false",
        ]

    def clean_up(self):
        """Removes the shared memory that a killed Triton leaves."""
        for left in Path("/dev/shm").glob(f"{self._region}*"):
            left.unlink(missing_ok=True)


@contextmanager
def real_triton(repository, *flags):
    """A `Server` that is starting, with a `grpc_port`. It answers once its models have loaded."""
    triton, ports = RealTriton(pinned_environment("triton", PINS)), free_ports()
    server = Server([*triton.command(repository, *ports), *flags], triton.env, port=ports[0])
    server.grpc_port = ports[1]
    try:
        yield server
    finally:
        server.close()
        triton.clean_up()
