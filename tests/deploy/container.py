"""A pod's container, acted out with bubblewrap on an emulated card.

It has the manifest's own arguments, variables, user, ports and mounts, on a read-only root, behind
the image's entry point. The programs are this checkout's, and not an image's.
"""

import os
import re
import signal
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from tests.packaging.dockerfile import instructions
from tests.packaging.installing import need, run
from tests.support.emulator import Emulator
from tests.support.namespace import Namespace
from tests.support.paths import ROOT
from tests.support.server import Server

SECRETS = {"npu-serving": {"admin-token": "the-admins-own-token", "api-keys": "a-callers-own-key"}}
_BIN = "/opt/npu-serving/bin"
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/sys", "/etc/ld.so.cache", "/etc/alternatives")


class Container:
    def __init__(self, pod, network, emulator, server):
        [self._spec] = pod["spec"]["containers"]
        self.network, self.emulator, self.server = network, emulator, server
        self.port = self._spec["ports"][0]["containerPort"]

    def get(self, path, key=None, port=None):
        """(status, body)"""
        options = ["--header", f"Authorization: Bearer {key}"] if key else []
        return self.network.curl(f"http://127.0.0.1:{port or self.port}{path}", *options)

    def passes(self, probe):
        """By the kubelet's rule."""
        asked = self._spec[probe]["httpGet"]
        named = {each["name"]: each["containerPort"] for each in self._spec["ports"]}
        status, _ = self.get(asked["path"], port=named.get(asked["port"], asked["port"]))
        return 200 <= status < 400

    def terminate(self):
        [process] = [each for each in self.server.descendants if _is_server(each)]
        process.send_signal(signal.SIGTERM)


@contextmanager
def container_of(pod, claims, folder, card):
    """`claims` gives a folder for each claim's name. Returns when the startup probe passes."""
    need("bwrap")
    [spec] = pod["spec"]["containers"]
    assert spec["resources"]["limits"]["huawei.com/Ascend910"] == 1
    emulator = Emulator(folder / "node", f"910:{card}")
    with Namespace() as network:
        refusal = run(*network.prefix, "bwrap", "--dev-bind", "/", "/", "true", check=False).stderr
        if refusal:
            pytest.skip(f"bubblewrap cannot run here: {refusal}")
        sandbox = [
            *_image(spec["image"], folder),
            *_identity(spec["securityContext"]),
            *_variables(spec["env"]),
            *_volumes(pod["spec"]["volumes"], spec["volumeMounts"], claims, folder),
            *_read_only([sys.base_prefix, sys.prefix, ROOT]),  # After /tmp, where they may lie.
            # What Huawei's device plugin and runtime add.
            *["--setenv", "ASCEND_VISIBLE_DEVICES", card],
            *["--bind", emulator.folder, emulator.folder],
            *["--remount-ro", "/"],
        ]
        entry = [f"{_BIN}/npu-serving-entrypoint", *spec["args"]]
        command = [*network.prefix, *emulator.prefix, "bwrap", *sandbox, *entry]
        path = {"PATH": f"{_BIN}:{os.environ['PATH']}"}
        with closing(Server(command, path)) as server:
            container = Container(pod, network, emulator, server)
            server.wait_for(lambda: "listening on" in server.log)
            server.wait_for(lambda: container.passes("startupProbe"), 300)
            yield container


def _image(name, folder):
    built = run(ROOT / "docker/build.sh", name.partition(":")[2], env={"DOCKER": "echo"}).stdout
    assert f"--tag {name} " in built
    config = re.search(r"CONFIG=(\S+)", built)[1]
    settings = dict(instructions())
    variables = dict(each.split("=") for each in settings["ENV"].split())
    assert variables.pop("PATH") == f"{_BIN}:${{PATH}}"
    entry = folder / "entrypoint"
    entry.write_bytes((ROOT / "docker/entrypoint.sh").read_bytes())
    entry.chmod(0o755)
    return [
        *_read_only(_SYSTEM),
        *["--ro-bind", "/proc", "/proc", "--dev", "/dev"],
        *["--size", 64 << 20, "--tmpfs", "/dev/shm"],
        *["--ro-bind", ROOT / f"configs/{config}.yml", "/etc/npu-serving/server.yml"],
        *["--ro-bind", entry, f"{_BIN}/npu-serving-entrypoint"],
        *["--symlink", Path(sys.executable).with_name("npu-serving"), f"{_BIN}/npu-serving"],
        *["--symlink", sys.executable, f"{_BIN}/python3"],  # For atc.
        *["--dir", settings["WORKDIR"], "--chdir", settings["WORKDIR"], "--unsetenv", "TMPDIR"],
        *(word for each in variables.items() for word in ("--setenv", *each)),
    ]


def _read_only(paths):
    return [word for path in paths for word in ("--ro-bind-try", path, path)]


def _identity(context):
    assert context["readOnlyRootFilesystem"] and context["capabilities"] == {"drop": ["ALL"]}
    user, group = context["runAsUser"], context["runAsGroup"]
    assert f"{user}:{group}" == dict(instructions())["USER"]
    return ["--unshare-user", "--uid", user, "--gid", group, "--cap-drop", "ALL"]


def _variables(entries):
    for entry in entries:
        if secret := entry.get("valueFrom", {}).get("secretKeyRef"):
            yield from ("--setenv", entry["name"], SECRETS[secret["name"]][secret["key"]])
        else:
            yield from ("--setenv", entry["name"], entry["value"])


def _volumes(volumes, mounts, claims, folder):
    sources = {}
    for volume in volumes:
        if "emptyDir" in volume:
            sources[volume["name"]] = folder / volume["name"]
            sources[volume["name"]].mkdir()
        else:
            sources[volume["name"]] = claims[volume["persistentVolumeClaim"]["claimName"]]
    for mount in mounts:
        source = sources[mount["name"]] / mount.get("subPath", "")
        yield from ("--ro-bind" if mount.get("readOnly") else "--bind", source, mount["mountPath"])


def _is_server(process):
    return process.cmdline()[1:3] == [f"{_BIN}/npu-serving", "serve"]
