"""The files that an operator writes, as far as a plan or a checked config."""

import json
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml
from google.protobuf import text_format

from npu_serving.core import values
from npu_serving.core.errors import Cause
from npu_serving.core.yaml_file import read_mapping
from npu_serving.formats import prototxt
from npu_serving.formats.triton import reading, rules
from npu_serving.formats.triton.schema import SCHEMA, as_document, new_config
from npu_serving.models.contract import Contract
from npu_serving.pipeline import Op, RequestOp, ResponseOp
from npu_serving.pipeline.config import DagConfig, LocalConfig, OpConfig, TopConfig
from npu_serving.pipeline.planning import plan_pipeline
from npu_serving.settings.config_file import read_settings
from npu_serving.settings.ignored_flags import ALL_FLAGS
from npu_serving.settings.resolve import as_settings, placement_of
from tests.fuzz.mutations import mutate_message, mutate_tree, reshaping_json
from tests.fuzz.oracles import unless_refused
from tests.fuzz.targets import Form, config_seeds

COVERS = [
    *("core/yaml_file.py", "core/text.py", "core/values.py", "settings/config_file.py"),
    *("pipeline/config.py", "formats/prototxt.py", "formats/triton/*.py"),
]
_SECTIONS = (TopConfig, DagConfig, OpConfig, LocalConfig)
_KEYS = [name for section in _SECTIONS for name in section.__annotations__]
_SETTINGS = [*ALL_FLAGS, "0,1", "4-5", "all", "x:-1,3;y:1", "5%", "0:9", "a=b", "~nobody_", "fp16"]
_FIELDS = sorted(
    {
        each if isinstance(each, str) else each[2].rpartition(".")[2]
        for members in SCHEMA.values()
        for each in members
    }
)
WORDS = [
    *_KEYS,
    *_FIELDS,
    *("&a ", "*a", "<<: *a", "---\n", "? ", "- ", ": ", "|\n", "#", "\t", "~", ".inf", "1:30"),
    *("!!set ", "!!binary ", "!!int ", "!!float ", "!!bool ", "!!timestamp ", "!!omap ", "0x"),
    *("2001-02-30", '"\\ud800"', '"\\xff"', "\\U7fffffff", b"\xff\xfe", b"\xef\xbb\xbf", b"\x81"),
]
_KEPT_OUT = {name for name, flag in ALL_FLAGS.items() if flag.read is values.path} - {"model"}


@cache
def _folder():
    return TemporaryDirectory()


def _from_file(read, data):
    path = Path(_folder().name, "config")
    path.write_bytes(data)
    return unless_refused([Cause.BAD_SETUP], read, path) is not None


def _serve_config(path):
    given = read_settings(path)
    return placement_of(as_settings(given), 0)


def _pipeline_config(path):
    document = _harmless(read_mapping(path), path.parent)
    last = Op("b", [Op("a", [RequestOp()])])
    return plan_pipeline("test", ResponseOp([last]), document, str(path))


def _harmless(value, model):
    """Planning acts on settings that name a file or change the log, so those are left out."""
    if not isinstance(value, dict):
        return value
    return {
        key: str(model) if key == "model_config" and type(each) is str else _harmless(each, model)
        for key, each in value.items()
        for name in [str(key).lower().replace("-", "_")]
        if name not in _KEPT_OUT and not name.startswith("log_")
    }


def _checked(config, source):
    try:
        rules.check_before_loading(config, "m")
        rules.check_whole(config)
    except reading.ConfigError as mistake:
        raise source.explain(mistake) from None
    json.dumps(as_document(config))
    return Contract(config, True, ())


def _check_json_config(data):
    def read():
        return _checked(*reading.config_from_json(data.decode(errors="replace"), "the config"))

    return unless_refused([Cause.BAD_SETUP], read) is not None


def _reshape_yaml(names, data, random):
    with _needing_syntax():
        return yaml.dump(mutate_tree(yaml.safe_load(data), random, names), width=9999).encode()


def _reshape_pbtxt(data, random):
    with _needing_syntax():
        mutate_message(config := text_format.Parse(data, new_config()), random, ["x", "y", "m"])
        return text_format.MessageToString(config).encode()


@contextmanager
def _needing_syntax():
    try:
        yield
    except Exception as error:
        raise ValueError from error


FORMS = [
    Form(partial(_from_file, _serve_config), config_seeds.SERVE, partial(_reshape_yaml, _SETTINGS)),
    Form(
        partial(_from_file, _pipeline_config),
        config_seeds.PIPELINE,
        partial(_reshape_yaml, [*_KEYS * 4, *_SETTINGS]),
    ),
    Form(partial(_from_file, prototxt.read_config), config_seeds.PROTOTXT),
    Form(
        partial(_from_file, lambda path: _checked(*reading.read_config(path))),
        config_seeds.PBTXT,
        _reshape_pbtxt,
    ),
    Form(
        _check_json_config,
        [
            json.dumps(as_document(text_format.Parse(seed, new_config()))).encode()
            for seed in config_seeds.PBTXT
        ],
        reshaping_json(_FIELDS),
    ),
]
