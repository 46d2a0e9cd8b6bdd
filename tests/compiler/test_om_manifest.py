from dataclasses import replace

from npu_serving.compiler.gears import Padding
from npu_serving.compiler.om_manifest import CompiledModel, read_manifest, write_manifest
from npu_serving.core.batching import Objection, Unbatchable


def test_a_manifest_is_read_back_whole_from_a_folder_that_has_moved(tmp_path):
    before, after = tmp_path / "before", tmp_path / "after"
    padding = Padding(groups=((("ids", 1), ("mask", 1)),), crops=((("y", 1), ("ids", 1)),))
    reason = Unbatchable(Objection.UNPROVED, "random")
    compiled = CompiledModel((before / "0.om",), "fp32", {"in_0": "输入"}, ("y",), padding, reason)
    before.mkdir()
    write_manifest(before, compiled)
    before.rename(after)

    assert read_manifest(after) == replace(compiled, files=(after / "0.om",))
