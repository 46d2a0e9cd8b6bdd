"""Two network namespaces joined by a cable: a server in one, and its callers in both."""

import json
import subprocess
import sys

import pytest

from tests.support.namespace import Namespace
from tests.support.paths import CACHE, ROOT
from tests.support.server import SERVE
from tests.support.triton import Repository, x_to_y

TOKEN = "t" * 32
SERVER, PORT = "10.9.0.1", 9292
MANAGEMENT = ["unload", "load", "log", "register", "unregister"]
CALLER = """
import json, sys, time
import numpy as np, tritonclient.grpc, tritonclient.http
from tritonclient.utils import InferenceServerException

def outcomes(library, headers):
    client = library.InferenceServerClient(sys.argv[1])
    while not client.is_server_ready():
        time.sleep(0.05)
    given = library.InferInput("x", [1, 4], "FP32")
    given.set_data_from_numpy(np.ones((1, 4), np.float32))
    calls = {
        "infer": (client.infer, "double", [given]),
        "unload": (client.unload_model, "double"),
        "load": (client.load_model, "double"),
        "log": (client.update_log_settings, {"log_verbose_level": 0}),
        "register": (client.register_system_shared_memory, "r", "/absent", 16),
        "unregister": (client.unregister_system_shared_memory,),
    }
    for name, (call, *arguments) in calls.items():
        try:
            call(*arguments, headers=headers)
            yield name, "ok"
        except InferenceServerException as error:
            yield name, error.status()

print(json.dumps({
    f"{name} {token}": dict(outcomes(getattr(tritonclient, name), headers))
    for name in ("http", "grpc")
    for token in sys.argv[2:]
    for headers in [{} if token == "none" else {"authorization": f"Bearer {token}"}]
}))
"""


@pytest.fixture
def hosts():
    """The server's namespace, and the words that run a command on the other host."""
    with Namespace() as home:
        hold = [*home.prefix, "unshare", "--net", "sh", "-c", "echo up && exec cat"]
        with subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            holder.stdout.readline()
            away = ["nsenter", "--net", f"--target={holder.pid}"]
            home.run("sh", "-c", f"ip link add near type veth peer name far netns {holder.pid}")
            home.run("sh", "-c", f"ip addr add {SERVER}/24 dev near && ip link set near up")
            home.run(*away, "sh", "-c", "ip addr add 10.9.0.2/24 dev far && ip link set far up")
            yield home, away


def test_any_host_may_infer_but_manages_only_with_the_token(hosts, tmp_path):
    home, away = hosts
    repository = Repository(tmp_path)
    repository.scale("double", config=x_to_y())
    (tmp_path / "token").write_text(TOKEN)
    flags = ["--model-repository", repository.root, "--model-control-mode=explicit", "--port", PORT]
    flags += ["--load-model=double", "--admin_token_file", tmp_path / "token", "--allow-client-shm"]
    home.start([*SERVE, *flags, "--cache_dir", CACHE / "served"], [PORT], cwd=ROOT)

    def outcomes(*where, address, tokens):
        words = [*where, "env", "no_proxy=*", sys.executable, "-c", CALLER, f"{address}:{PORT}"]
        return json.loads(home.run(*words, *tokens))

    far = outcomes(*away, address=SERVER, tokens=["none", "u" * 32, TOKEN])
    near = outcomes(address="127.0.0.1", tokens=["none", TOKEN])

    for transport, forbidden, absent in [
        ("http", "403", "400"),
        ("grpc", "StatusCode.PERMISSION_DENIED", "StatusCode.INVALID_ARGUMENT"),
    ]:
        refused = {"infer": "ok", **dict.fromkeys(MANAGEMENT, forbidden)}
        taken = {**dict.fromkeys(refused, "ok"), "register": absent}
        assert far[f"{transport} none"] == far[f"{transport} {'u' * 32}"] == refused
        assert near[f"{transport} none"] == refused
        assert far[f"{transport} {TOKEN}"] == near[f"{transport} {TOKEN}"] == taken
