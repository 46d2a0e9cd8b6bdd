"""The checks of CANN, on toolkits that are broken one way each."""

import sys
from dataclasses import replace

import pytest

from npu_serving.cann import abi
from npu_serving.cann.toolkit import Toolkit
from npu_serving.tools.doctor.atc import (
    Interpreter,
    check_atc,
    check_atc_libpython,
    check_atc_python,
    judge_interpreter,
)
from npu_serving.tools.doctor.cann import check_features, check_libraries, check_toolkit
from tests.devices.hosts import build_library, needs_bare_host

pytestmark = needs_bare_host

SOUND = Interpreter("/bin/python3", [3, 10], [], "1.24.0", has_compiler=True, compiler_fault=None)


@pytest.fixture
def toolkit(tmp_path):
    home = tmp_path / "Ascend/latest"
    (home / "opp").mkdir(parents=True)
    (home / "bin").mkdir()
    return Toolkit(home, "8.1.RC1", home / "bin/atc")


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def test_a_wrong_home_variable_is_named(monkeypatch):
    monkeypatch.setenv("ASCEND_HOME_PATH", "/no/such/cann")

    assert "/no/such/cann (ASCEND_HOME_PATH)" in check_toolkit(None).detail


def test_a_library_that_wants_the_driver_is_given_the_mount(toolkit):
    build_library(toolkit.home / "lib64/libascendcl.so", lost_dependency="libascend_hal.so")

    check = check_libraries(toolkit)

    assert check.status == "fail"
    assert "libascend_hal.so" in check.detail
    assert "-v /usr/local/Ascend/driver:/usr/local/Ascend/driver" in check.fix


def test_a_call_that_the_library_lacks_is_named(toolkit):
    functions = set(abi.FUNCTIONS) - {"aclmdlQuerySize", "aclrtGetPhyDevIdByUserDevId"}
    build_library(toolkit.home / "lib64/libascendcl.so", functions)

    check = check_libraries(toolkit)

    assert (check.status, check.detail) == ("fail", "AscendCL lacks aclmdlQuerySize")


@pytest.mark.parametrize(
    ("folder", "status"), [("Ascend/latest/devlib", "fail"), ("other/lib64", "warn")]
)
def test_a_folder_that_hides_the_real_library_is_named(
    toolkit, tmp_path, monkeypatch, folder, status
):
    for place in (toolkit.home / "lib64", tmp_path / folder):
        build_library(place / "libascendcl.so", abi.FUNCTIONS)
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path / folder}:{toolkit.home}/lib64", prepend=":")

    check = check_libraries(toolkit)

    assert (check.status, check.fix) == (status, f"take {tmp_path / folder} off LD_LIBRARY_PATH")


def test_an_atc_that_cannot_start_is_quoted(toolkit):
    script(toolkit.atc, "echo 'atc.bin: libpython3.7m.so.1.0: cannot open' >&2; exit 127")

    check = check_atc(toolkit)

    assert check.status == "fail"
    assert "libpython3.7m.so.1.0" in check.detail


def test_the_toolkits_own_package_is_tried_in_the_python3_on_its_path(toolkit):
    script(toolkit.home / "bin/python3", f'exec {sys.executable} -S "$@"')
    packages = toolkit.home / "python/site-packages"
    packages.mkdir(parents=True)
    for module in ("attr", "decorator", "numpy", "psutil", "scipy"):
        (packages / f"{module}.py").touch()
    (packages / "tbe.py").write_text("import absl")

    check = check_atc_python(toolkit)

    assert check.status == "fail"
    assert check.fix == f"{toolkit.home}/bin/python3 -m pip install sympy absl-py 'numpy<2'"


@pytest.fixture
def python_prefix(toolkit, tmp_path):
    """A Python 3.99, whose library no machine has on its loader's path, and no python3-config."""
    prefix = tmp_path / "python"
    script(
        toolkit.home / "bin/python3", f'[ "$1" = -V ] && echo Python 3.99.0 || echo {prefix}/lib'
    )
    script(toolkit.home / "bin/python3-config", "exit 127")
    return prefix


def test_a_python_with_no_shared_library_is_told_the_package(toolkit, python_prefix):
    check = check_atc_libpython(toolkit)

    assert check.status == "fail"
    assert "libpython3.99.so.1.0" in check.detail
    assert check.fix.startswith("install libpython3.99 ")


def test_a_libpython_off_the_loaders_path_loads_as_it_will_for_the_server(toolkit, python_prefix):
    build_library(python_prefix / "lib/libpython3.99.so.1.0")

    check = check_atc_libpython(toolkit)

    assert (check.status, check.detail) == ("ok", "libpython3.99.so.1.0 loads")


def test_a_libpython_is_looked_for_under_the_prefix_of_python3_config(
    toolkit, python_prefix, tmp_path
):
    build_library(tmp_path / "other/lib/libpython3.99.so.1.0")
    script(toolkit.home / "bin/python3-config", f"echo {tmp_path}/other")

    assert check_atc_libpython(toolkit).detail == f"{tmp_path}/other/lib/libpython3.99.so.1.0 loads"


def test_a_libpython_that_is_there_and_does_not_load_fails(toolkit, python_prefix):
    build_library(python_prefix / "lib/libpython3.99.so.1.0", lost_dependency="libgone.so")

    check = check_atc_libpython(toolkit)

    assert check.status == "fail"
    assert "libgone.so" in check.detail


@pytest.mark.parametrize(
    ("cann", "status", "named", "unnamed"),
    [
        ("6.0.1", "warn", "6.3.RC1 for working memory", "serving"),
        ("6.3.RC1", "warn", "6.3.RC2 for language models", "working memory"),
        ("6.3.RC2", "ok", "6.3.RC2 for language models", "too old"),
        ("unknown", "skip", "6.0.1 for serving", "too old"),
        ("1.84.15.1.310", "skip", "6.0.1 for serving", "too old"),
    ],
)
def test_an_old_toolkit_is_told_which_features_need_which_release(
    toolkit, cann, status, named, unnamed
):
    check = check_features(replace(toolkit, version=cann))

    assert check.status == status
    assert named in check.detail and unnamed not in check.detail


@pytest.mark.parametrize(
    ("changes", "cann", "status", "fix"),
    [
        ({}, "8.1.RC1", "ok", None),
        ({"numpy": "2.1.0", "python": [3, 12]}, "9.0.0", "ok", None),
        ({"numpy": "2.1.0", "compiler_fault": "np.float_"}, "8.1.RC1", "fail", "'numpy<2'"),
        ({"python": [3, 12]}, "8.1.RC1", "warn", "3.7 to 3.11 first on PATH"),
        ({"missing": ["attr"]}, "9.0.0", "fail", "-m pip install attrs"),
        ({"missing": ["attr"], "has_compiler": False}, "9.0.0", "warn", "install attrs"),
    ],
)
def test_what_atc_needs_of_python_depends_on_the_toolkit(changes, cann, status, fix):
    check = judge_interpreter(replace(SOUND, **changes), cann)

    assert check.status == status
    assert check.fix is None if fix is None else check.fix.endswith(fix)
