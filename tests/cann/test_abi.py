import os
import shutil
import subprocess
import sys

import pytest

from tests.support.paths import CACHE, ROOT

pytestmark = pytest.mark.slow

BINDING = "npu_serving/cann/abi.py"
DCMI_BINDING = "npu_serving/cann/dcmi.py"
HCCL_BINDING = "npu_serving/cann/hccl.py"
EMULATOR = "tests/emulator/src"


def check(root, *options, **variables):
    command = [sys.executable, root / "cmake" / "check_abi.py", *options]
    environment = {**os.environ, "ASCEND_HOME_PATH": "", **variables}
    return subprocess.run(command, capture_output=True, text=True, env=environment)


@pytest.fixture(scope="module")
def as_it_is():
    done = check(ROOT)
    if "cannot download" in done.stderr or "no C++ compiler" in done.stderr:
        pytest.skip(done.stderr)
    return done


@pytest.fixture
def headers(as_it_is):
    return max((CACHE / "acl-headers").glob("torch-npu-*"))


def changed_copy(folder, path, old, new):
    for part in ("cmake", "npu_serving", EMULATOR):
        shutil.copytree(ROOT / part, folder / part, ignore=shutil.ignore_patterns("__pycache__"))
    text = (folder / path).read_text()
    assert old in text
    (folder / path).write_text(text.replace(old, new, 1))
    return folder


def test_the_binding_and_the_emulator_agree_with_the_real_headers(as_it_is):
    assert as_it_is.returncode == 0, as_it_is.stdout
    assert "The emulated AscendCL, against" in as_it_is.stdout


def test_hccl_is_held_to_the_real_header(as_it_is, headers):
    if not (headers / "hccl").exists():
        pytest.skip("the cache predates HCCL, and the wheel cannot be downloaded")
    for subject in ("The HCCL binding", "The emulated HCCL"):
        assert f"{subject}, against {headers}/hccl/hccl.h" in as_it_is.stdout


def test_a_toolkit_without_hccl_passes_and_says_so(tmp_path, headers):
    (tmp_path / "acl").symlink_to(headers / "acl")

    done = check(ROOT, "--include", tmp_path)

    assert done.returncode == 0
    assert "HCCL is not checked" in done.stdout


def test_what_the_headers_lack_is_listed(as_it_is):
    lacking = next(line for line in as_it_is.stdout.splitlines() if "not in these" in line)
    assert all(name in lacking for name in ("aclmdlExecuteAsync", "107020", "507046"))


@pytest.mark.parametrize(
    ("path", "old", "new", "named"),
    [
        (BINDING, 'Unload": _checked("uint32_t")', 'Unload": _checked("uint64_t")', "aclmdlUnload"),
        (BINDING, '"aclrtFreeHost"', '"aclrtHostFree"', "aclrtHostFree"),
        (BINDING, '_DATASET, "aclrtStream")', '_DATASET, "int")', "aclmdlExecuteAsync"),
        (BINDING, '"int64_t", (128,)', '"int64_t", (64,)', "aclmdlIODims"),
        (BINDING, '"ACL_INT64": 9', '"ACL_INT64": 8', "ACL_INT64"),
        (BINDING, '"size_t": ctypes.c_size_t', '"size_t": ctypes.c_ssize_t', "size_t"),
        (BINDING, "ascend_mbatch_shape_data", "ascend_batch", "ACL_DYNAMIC_TENSOR_NAME"),
        (DCMI_BINDING, "(_INT_OUT, c_int, c_int)", "(c_int, c_int, _INT_OUT)", "logic_id"),
        (HCCL_BINDING, '"void *", "uint64_t"', '"void *", "uint32_t"', "HcclAllReduce"),
        (HCCL_BINDING, '_FP32": 4', '_FP32": 3', "HCCL_DATA_TYPE_FP32"),
        (HCCL_BINDING, "c_char * 4108", "c_char * 4096", "HcclRootInfo"),
        (f"{EMULATOR}/acl_calls.h", "int32_t value", "int64_t value", "aclrtMemset"),
        (f"{EMULATOR}/acl_types.h", "ACL_HOST = 1", "ACL_HOST = 2", "ACL_HOST"),
        (f"{EMULATOR}/acl_types.h", "size_t hwCount", "int hwCount", "hwCount"),
    ],
)
def test_one_change_fails_the_check_and_is_named(tmp_path, headers, path, old, new, named):
    done = check(changed_copy(tmp_path, path, old, new), "--include", headers)

    assert done.returncode == 1
    assert any("WRONG" in line and named in line for line in done.stdout.splitlines())


def test_a_toolkit_on_the_host_comes_before_the_wheel(tmp_path, headers):
    (tmp_path / "include").symlink_to(headers)

    done = check(ROOT, ASCEND_HOME_PATH=str(tmp_path))

    assert done.returncode == 0
    assert str(tmp_path / "include" / "acl" / "acl.h") in done.stdout


def test_dcmi_is_held_to_the_drivers_header_where_there_is_one(tmp_path, headers):
    header = tmp_path / "dcmi_interface_api.h"
    header.write_text("int dcmi_init(void);\nint dcmi_get_device_health(int, int, long *);\n")

    done = check(ROOT, "--include", headers, "--dcmi", header)

    assert done.returncode == 1
    assert "WRONG: int dcmi_get_device_health" in done.stdout


def test_a_folder_without_the_headers_is_an_error_in_one_line(tmp_path):
    done = check(ROOT, "--include", tmp_path)

    assert done.returncode == 1
    assert "has no acl/acl.h" in done.stderr
    assert len(done.stderr.splitlines()) == 1
