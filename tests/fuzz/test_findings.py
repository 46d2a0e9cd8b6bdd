"""What fuzzing found in configs and tensors, and files as people really type them."""

import json

import numpy as np
import pytest

from npu_serving.core.errors import ServingError
from npu_serving.core.json_text import read_json
from npu_serving.core.yaml_file import read_mapping
from npu_serving.formats.triton.reading import config_from_json, read_config
from npu_serving.pipeline.config import ConfigReader, OpConfig
from npu_serving.protocols.paddle.json_codec import decode_request
from npu_serving.protocols.pipeline.tensors import read_npy
from npu_serving.settings.config_file import read_settings

ALIASES = "a0: &a0 [x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "config.yml").write_text(text, "utf-8")
        return tmp_path / "config.yml"

    return save


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("port: 1\nhost: !!float ''", "line 2: .*'' is not a valid float"),
        ("dry_run: !!bool 0.5", "'0.5' is not a valid bool"),
        ("host: !!timestamp x", "'x' is not a valid timestamp"),
        ('host: "\\ud800"', "is not a valid str"),
        ("port: 0x" + "f" * 5000, "port: expected a whole number"),
        ("model: ~no_such_user_/m", "model: expected a path whose ~ names a user"),
        ("format_version: &a [*a]", "holds itself by an alias"),
        (ALIASES, "over 100000 values"),
        ("port: 1\nhost:\xa0a\nmodel: m", "line 2: retype the no-break space"),
        ("dag:\n\u3000retry: 2", "line 2: retype the ideographic space"),
        ("port\uff1a1", "line 1: retype the fullwidth colon"),
    ],
    ids=range(11),
)
def test_a_mistake_in_yaml_is_named(saved, text, complaint):
    with pytest.raises(ServingError, match=complaint):
        read_settings(saved(text))


def test_look_alikes_in_a_value_are_the_users_text(saved):
    text = "prompt: |\n  Q\uff1aa\n  \u3000b\nlabels:\n- cat\uff1a1\nsaid: 'a\n  b\uff1ac'"

    assert read_mapping(saved(text)) == {
        "prompt": "Q\uff1aa\n\u3000b\n",
        "labels": ["cat\uff1a1"],
        "said": "a b\uff1ac",
    }


def test_a_number_is_neither_octal_nor_in_base_60(saved):
    given = read_settings(saved("format_version: '1'\nport: 010\ncuda_memory_pool_byte_size: 1:30"))

    assert given == {"port": 10, "cuda_memory_pool_byte_size": [(1, 30)]}


def test_a_key_set_twice_gets_a_warning_and_a_merged_one_none(saved, caplog):
    document = read_mapping(saved("a: &a {x: 1}\nb: {<<: *a, x: 2}\nc: 1\nc: 2"))

    assert document == {"a": {"x": 1}, "b": {"x": 2}, "c": 2}
    [warning] = caplog.messages
    assert "line 4: 'c' is set again" in warning


def test_a_pipelines_numbers_may_be_quoted(saved):
    config = ConfigReader("f").read(OpConfig, read_mapping(saved("retry: '2'\ntimeout: 1e3")))

    assert (config.retry, config.timeout) == (2, 1000)


@pytest.mark.parametrize("timeout", [float("nan"), float("inf"), 10**400], ids=range(3))
def test_a_pipelines_times_are_finite(timeout):
    with pytest.raises(ServingError, match="timeout: expected a number under"):
        ConfigReader("f").read(OpConfig, {"timeout": timeout})


def test_half_a_surrogate_pair_in_a_config_gives_a_message_that_can_be_sent():
    with pytest.raises(ServingError) as refusal:
        config_from_json(json.dumps({"cc_model_filenames": "\ud800"}), "the config")

    assert b"cc_model_filenames" in refusal.value.message.encode()


@pytest.mark.parametrize(("descr", "shape"), [("<i2", (True,)), (("|i1", (2,)), (1,))])
def test_a_npy_header_that_numpy_never_writes_is_refused(descr, shape):
    header = repr({"descr": descr, "fortran_order": False, "shape": shape}).encode()

    with pytest.raises(ValueError, match="no such header"):
        read_npy(np.lib.format.magic(1, 0) + len(header).to_bytes(2, "little") + header + b"ab")


def test_null_in_a_paddle_tensor_is_a_field_left_out():
    tensor = {"name": "x", "alias_name": None, "lod": None, "int_data": None, "float_data": [2]}

    [sent] = decode_request(json.dumps({"tensor": [tensor]}).encode()).tensors

    assert (sent.alias, sent.lod, sent.values.tolist()) == ("", [], [2])


def test_a_huge_whole_number_reads_the_same_beside_a_nan():
    numbers = b"18446744073709551615, 18446744073709551616]"

    beside = read_json(b"[NaN, " + numbers)[1:]

    assert list(map(repr, beside)) == list(map(repr, read_json(b"[" + numbers)))


def test_an_enum_past_32_bits_is_a_mistake_in_the_config(saved):
    with pytest.raises(ServingError, match="out of range: 4294967296"):
        read_config(saved("input { data_type: 4294967296 }"))
