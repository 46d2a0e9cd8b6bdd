"""A Python model's own environment: `EXECUTION_ENV_PATH`."""

import io
import json
import os
import shutil
import sysconfig
import tarfile
import venv
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from npu_serving.core.tar_files import BadArchive, unpack
from npu_serving.encryption.archive import encrypt_archive
from npu_serving.formats.folder import ENCRYPTED_ARCHIVE
from tests.support.paths import ROOT
from tests.support.server import wait_until
from tests.support.stock_env.once import built_once, set_up
from tests.support.triton import Client, Repository, refused, row, streaming, tensor, x_to_y

KEY = b"9f2c41d07be35a68c1e4f7a2d5b80369"
TELLS = """
    def execute(self, requests):
        import importlib.util, sys
        names = ["npu_serving", "onnxruntime", "launcher", "from_python_path"]
        facts = {"prefix": sys.prefix, "word": os.environ.get("WORD"),
                 "versions": [sys.version_info[:2], np.__version__[0]],
                 "found": [name for name in names if importlib.util.find_spec(name)]}
        if get(requests[0])[0, 0] < 0:
            os._exit(1)
        return [reply(y=np.array([json.dumps(facts)], object))]
"""
X_TO_TEXT = tensor("input", "x", dims=[-1, 4]) + tensor("output", "y", "STRING", [1])
SITE_PACKAGES = f"lib/python{sysconfig.get_python_version()}/site-packages"


def in_environment(path):
    return f'parameters {{ key: "EXECUTION_ENV_PATH" value {{ string_value: "{path}" }} }}\n'


def as_json(path):
    """The config of a load call."""
    config = {
        "backend": "python",
        "parameters": {"EXECUTION_ENV_PATH": {"string_value": str(path)}},
    }
    config["input"] = [{"name": "x", "data_type": "TYPE_FP32", "dims": [-1, 4]}]
    config["output"] = [{"name": "y", "data_type": "TYPE_STRING", "dims": [1]}]
    return json.dumps(config)


def make_venv(folder, word="", has_numpy=True):
    venv.create(folder, symlinks=True)
    (folder / "bin/activate").write_text(f"export WORD={word}\n")
    for each in Path(np.__file__).parents[1].glob("numpy*") if has_numpy else ():
        (folder / SITE_PACKAGES / each.name).symlink_to(each)
    return folder


def make_archive(path, word):
    folder = make_venv(path.with_name("unpacked"), word)
    with tarfile.open(path, "w:gz") as archive:
        archive.add(folder, ".")
    shutil.rmtree(folder)
    return path


def facts(client, model):
    return json.loads(client.run(model, {"x": row(1)})["y"][0])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("environments")
    for name in ("tmp", "path"):
        (home / name).mkdir()
    (home / "path/from_python_path.py").touch()
    (home / "key").write_bytes(KEY)
    models = Repository(home)
    env = {"TMPDIR": str(home / "tmp"), "PYTHONPATH": f"{ROOT}:{home / 'path'}"}
    flags = ["--model-control-mode=explicit", f"--model_key_file={home / 'key'}"]
    with models.serving(*flags, env=env) as server:
        server.models, server.tmp = models, home / "tmp"
        yield server


@pytest.fixture
def client(server):
    return Client(server, "http")


def add(server, name, path, more=""):
    """Returns the model's folder."""
    return server.models.python(name, TELLS, X_TO_TEXT + in_environment(path) + more).parents[1]


def test_a_model_runs_in_its_folder_and_sees_none_of_the_servers_packages(server, client):
    folder = add(server, "folder", "$$TRITON_MODEL_DIRECTORY/env")
    make_venv(folder / "env", "activated")
    client.load_model("folder")
    with refused(500, "exited with status 1"):
        client.run("folder", {"x": row(-1)})

    told = facts(client, "folder")  # From the process that replaced the first.

    assert (told["prefix"], told["word"]) == (str(folder / "env"), "activated")
    assert told["found"] == ["from_python_path"]


def test_an_archive_is_unpacked_once_again_when_it_changes_and_removed_at_the_end(
    server, client, tmp_path
):
    archive = make_archive(tmp_path / "env.tar.gz", "old")
    for name in "ab":
        add(server, name, archive, "instance_group { count: 2 }")
        client.load_model(name)
    [first] = server.tmp.glob("npu_serving-env-*")
    assert {facts(client, name)["prefix"] for name in "abab"} == {str(first)}

    make_archive(archive, "new")
    client.load_model("a")
    assert [facts(client, name)["word"] for name in "ab"] == ["new", "old"]

    for name in "ab":
        client.unload_model(name)
    wait_until(lambda: not list(server.tmp.glob("npu_serving-env-*")))


def test_an_encrypted_archive_is_unpacked_only_in_memory(server, client, tmp_path):
    version = add(server, "sealed", "$$TRITON_MODEL_DIRECTORY/1/env.tar.gz") / "1"
    make_archive(version / "env.tar.gz", "secret")
    plain = Path(shutil.move(version, tmp_path))
    version.mkdir()
    encrypt_archive(plain, plain.iterdir(), version / ENCRYPTED_ARCHIVE, KEY)

    if os.statvfs("/dev/shm").f_flag & os.ST_NOEXEC:
        with pytest.raises(Exception, match=r"/dev/shm/.* is mounted with noexec"):
            client.load_model("sealed")
        return
    client.load_model("sealed")
    told = facts(client, "sealed")
    client.unload_model("sealed")

    assert told["word"] == "secret" and told["prefix"].startswith("/dev/shm/")
    wait_until(lambda: not Path(told["prefix"]).exists())


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "its bin/python is absent"),
        (lambda path: path.write_text("words"), "it is not a tar file"),
        (lambda p: p.write_bytes(make_archive(p, "").read_bytes()[:-20]), "damaged or cut off"),
        (lambda path: make_venv(path, has_numpy=False), "No module named 'numpy'"),
    ],
)
def test_a_bad_environment_fails_the_load_with_its_cause(server, client, tmp_path, make, words):
    add(server, "bad", tmp_path / "env")
    make(tmp_path / "env")

    with pytest.raises(Exception, match=f"EXECUTION_ENV_PATH: .*{tmp_path}/env.*{words}"):
        client.load_model("bad")

    assert not list(server.tmp.glob("npu_serving-env-*"))


def test_a_load_call_may_not_choose_an_environment_from_anywhere(server, client, tmp_path):
    add(server, "chosen", make_venv(tmp_path / "own", "own"))

    for path in (make_venv(tmp_path / "other"), "$$TRITON_MODEL_DIRECTORY/../other"):
        with pytest.raises(Exception, match="--allow_model_upload"):
            client.load_model("chosen", config=as_json(path))
    client.load_model("chosen", config=as_json(tmp_path / "own"))

    assert facts(client, "chosen")["word"] == "own"


def test_an_uploaded_model_brings_its_environment(repository, tmp_path):
    script = repository.python("m", TELLS, "").read_bytes()
    archive = make_archive(tmp_path / "env.tar.gz", "uploaded").read_bytes()
    files = {"file:1/model.py": script, "file:1/env.tar.gz": archive}
    config = as_json("$$TRITON_MODEL_DIRECTORY/1/env.tar.gz")

    with repository.serving("--model-control-mode=explicit", "--allow_model_upload") as server:
        client = Client(server, "grpc")
        client.load_model("new", config=config, files=files)
        told = facts(client, "new")

    assert told["word"] == "uploaded"
    wait_until(lambda: not Path(told["prefix"]).exists())


@pytest.mark.parametrize(
    "entries",
    [
        [("../outside/file", tarfile.REGTYPE, "")],
        [("{outside}/file", tarfile.REGTYPE, "")],
        [("link", tarfile.SYMTYPE, "{outside}"), ("link/file", tarfile.REGTYPE, "")],
        [("link", tarfile.SYMTYPE, "{outside}"), ("link/new", tarfile.SYMTYPE, "file")],
        [("link", tarfile.SYMTYPE, "{outside}/file"), ("link", tarfile.REGTYPE, "")],
        [("link", tarfile.LNKTYPE, "../outside/file"), ("link", tarfile.REGTYPE, "")],
        [("pipe", tarfile.FIFOTYPE, "")],
    ],
)
def test_an_archive_writes_nothing_outside_its_folder(tmp_path, entries):
    outside, inside = tmp_path / "outside", tmp_path / "inside"
    for each in (outside, inside):
        each.mkdir()
    (outside / "file").write_text("kept")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for name, kind, target in entries:
            entry = tarfile.TarInfo(name.format(outside=outside))
            entry.type, entry.linkname = kind, target.format(outside=outside)
            archive.addfile(entry, io.BytesIO())

    with pytest.raises((BadArchive, FileExistsError)):
        unpack(tmp_path / "a.tar", inside)

    assert {each.name: each.read_text() for each in outside.iterdir()} == {"file": "kept"}


EVERYTHING = """
    def initialize(self, arguments):
        self.calls = pb.MetricFamily("calls", "Calls", pb.MetricFamily.COUNTER).Metric()

    async def execute(self, requests):
        [request] = requests
        self.calls.increment(1)
        x, half, text = (pb.get_input_tensor_by_name(request, n) for n in ("x", "half", "text"))
        call = pb.InferenceRequest("", 0, [x], ["y"], "double")
        doubled = await call.async_exec()
        sender = request.get_response_sender()
        async for each in await call.async_exec(decoupled=True):
            sender.send(each)
        same = [pb.Tensor.from_dlpack("half", half.to_dlpack()), pb.Tensor("text", text.as_numpy())]
        sender.send(pb.InferenceResponse(doubled.output_tensors() + same, parameters={"n": 1}))
        raise KeyError(self.calls.value())
"""


def _pack_python_3_8(folder):
    create = ["micromamba", "create", "--yes", "--quiet", "--channel", "conda-forge"]
    packages = ["python=3.8", "numpy", "libblas=*=*netlib", "conda-pack"]  # The smallest BLAS.
    set_up("install from conda-forge", *create, "--prefix", prefix := folder / "env", *packages)
    options = ["--prefix", prefix, "--output", folder / "env.tar.gz", "--compress-level", "1"]
    set_up("pack it", prefix / "bin/conda-pack", "--quiet", *options)
    shutil.rmtree(prefix)


@pytest.mark.slow
def test_a_conda_pack_archive_with_python_3_8_and_numpy_1_has_the_whole_api(server, client):
    archive = built_once("hosts/conda-pack-3.8", _pack_python_3_8) / "env.tar.gz"
    add(server, "packed", archive)
    server.models.scale("double")
    config = x_to_y() + in_environment(archive) + "model_transaction_policy { decoupled: true }"
    for side in ("input", "output"):
        config += tensor(side, "half", "BF16") + tensor(side, "text", "STRING", [1])
    server.models.python("everything", EVERYTHING, config)
    for name in ("double", "packed", "everything"):
        client.load_model(name)
    half, text = row(1.5, dtype=ml_dtypes.bfloat16), np.array([[b"\xff\0"]], object)

    told = facts(client, "packed")
    with streaming(server) as (send, receive):
        send("everything", {"x": row(1), "half": half, "text": text})
        (first, _), (second, _), (_, error) = (receive() for _ in range(3))

    assert told["versions"] == [[3, 8], "1"]
    assert first.as_numpy("y").tolist() == second.as_numpy("y").tolist() == [[2] * 4]
    assert second.as_numpy("half").tolist() == [[1.5] * 4]
    assert second.as_numpy("text").tolist() == text.tolist()
    assert "KeyError: 1.0" in error.message()
    for name in ("packed", "everything"):
        client.unload_model(name)
    wait_until(lambda: not list(server.tmp.glob("npu_serving-env-*")))
