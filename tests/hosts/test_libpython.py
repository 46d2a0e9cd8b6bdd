"""atc embeds Python. These hosts have no python3-config, as Huawei's 8.3.rc1 images have none."""

import os
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.hosts.pythons import conda_python
from tests.packaging.installing import ONES, run
from tests.support.emulator import Emulator
from tests.support.paddle_models import linear_answer, linear_model
from tests.support.server import failed_start, serving

pytestmark = pytest.mark.slow


@pytest.fixture
def host(tmp_path):
    host = Emulator(tmp_path / "host", "310P:62", cann="8.3.RC1")  # No other test claims it.
    host.prefix.insert(-1, "--no-python-config")
    return host


@pytest.fixture
def flags(tmp_path):
    return ["--model", linear_model(), "--use_ascend_cl", "--no_fallback", "--cache_dir", tmp_path]


def first_on_path(folder):
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


def python3_with_library_in(folder):
    """The variables under which python3 is this version, and says that its library is there."""
    folder.mkdir()
    version = sysconfig.get_python_version()
    script = f'#!/bin/sh\n[ "$1" = -V ] && echo Python {version}.0 || echo {folder}\n'
    (folder / "python3").write_text(script)
    (folder / "python3").chmod(0o755)
    return first_on_path(folder)


def library_name():
    return f"libpython{sysconfig.get_python_version()}.so.1.0"


def test_atc_by_itself_does_not_find_the_library(host, affine_model, tmp_path):
    atc = [
        "atc",
        f"--model={affine_model}",
        "--framework=5",
        "--output=m",
        "--soc_version=Ascend310P3",
    ]

    done = run(*host.prefix, *atc, cwd=tmp_path, env={"LD_LIBRARY_PATH": ""}, check=False)

    assert done.returncode and "E40001" in done.stdout


def own_python():
    if not Path(sysconfig.get_config_var("LIBDIR"), library_name()).exists():
        pytest.skip("this Python has no shared library")
    return Path(sys.executable)


@pytest.mark.parametrize("python", [own_python, lambda: conda_python().path], ids=["own", "conda"])
def test_the_server_leads_atc_to_the_library_of_the_first_python3(host, flags, python):
    env = first_on_path(python().parent)

    with serving(*flags, prefix=host.prefix, env=env) as server:
        assert server.predict({"x": ONES})["price"] == pytest.approx(linear_answer(ONES), rel=1e-2)


def test_the_library_of_atcs_python_never_replaces_that_of_the_servers(host, flags, tmp_path):
    env = python3_with_library_in(tmp_path / "other")
    (tmp_path / "other" / library_name()).write_text("no Python of ours could start with this")

    with serving(*flags, prefix=host.prefix, env=env):
        assert host.compiles() == 1


def test_a_python_with_no_shared_library_is_refused_with_atcs_code(host, flags, tmp_path):
    env = python3_with_library_in(tmp_path / "static") | {"LD_LIBRARY_PATH": ""}

    assert "E40001" in failed_start(*flags, prefix=host.prefix, env=env)
