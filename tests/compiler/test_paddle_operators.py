"""The quick form of the sweep over Paddle's operators: many cases share one model."""

import json
import os
import subprocess
import sys

import pytest

from npu_serving.compiler.paddle_faults import known_fault
from npu_serving.compiler.to_onnx import to_onnx
from npu_serving.core.errors import Cause
from npu_serving.formats.paddle_model import read_nodes
from tests.compiler.sweep.programs import saved
from tests.support.engines import refusal, spec_of, use_pir_converter
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow

CORRECTED = [
    "F.hardtanh(wide(), -0.5, 2.0)",
    "F.hardshrink(wide())",
    "F.softplus(wide(), 2, 1)",
    "F.log_sigmoid(wide())",
    "F.log_softmax(x(2, 4, 5) * 50, 1)",
    "F.gelu(x(2, 99), approximate=True) - F.relu(same())",
    "P.log2(positive(2, 9) * 1e-9 + 1e-7)",
    "(x(2, 9, dtype='float64') + 1e9) - 1e9",
    "P.scale(big(2, 9), 3.0, 1.0, False)",
    "P.floor_divide(big(2, 9), ints(-9, -1, 2, 9))",
    "big(2, 9) % 1000000007",
    "P.clip(big(2, 9), 3, None)",
    "P.pow(ints(5000, 30000, 2, 9), 3)",
    "P.add_n([big(2, 9), big(2, 9)])",
    "P.dot(x(2, 4), x(2, 4))",
    "P.gather(x(4, 5, 6), ints(0, 4, 3, 1))",
    "F.adaptive_avg_pool2d(x(2, 2, 8, 12), 5)",
    "F.adaptive_avg_pool2d(sized(2, 2, 8, 12), [4, 3])",
    "F.adaptive_avg_pool3d(x(2, 2, 4, 6, 8), [1, 4, 5])",
    "V.deform_conv2d(x(2, 4, 6, 7), x(2, 36, 6, 7), w(4, 4, 3, 3), padding=1, "
    "deformable_groups=2, mask=positive(2, 18, 6, 7))",
]
RECURRENT = [
    "recurrent('LSTM', 2, 'bidirect', lengths=True)",
    "recurrent('GRU', 1, 'forward', lengths=True, state=True)",
    "recurrent('SimpleRNN', 2, 'forward', activation='relu')",
]
"""A model each, since Paddle cannot load a PIR model that it saved with two of them."""
IN_ONE_FORM = {
    "pdmodel": [
        "op('roll', X=sized(2, 4, 5), shifts=[7], axis=[1])",
        "op('norm', {'Out': 'float32', 'Norm': 'float32'}, X=x(2, 4) * 1e-5, axis=1)[0]",
    ],
    "pir": ["P.roll(sized(2, 4, 5), 7, 1)", "P.expand_as(x(2, 1), x(2, 5))"],
}
NEAR_A_FAULT = [
    "F.avg_pool2d(sized(2, 2, 7, 9), 2, 2, ceil_mode=True)",
    "F.max_pool2d(sized(2, 2, 8, 9), 3, 2, 1, ceil_mode=True)",
    "F.avg_pool2d(x(2, 2, 8, 9), 3, 2, 1, exclusive=False)",
    "F.adaptive_max_pool2d(x(2, 2, 8, 12), [4, 3])",
    "F.conv2d(sized(2, 4, 8, 9), w(4, 4, 3, 2), stride=2, padding='SAME')",
    "F.conv2d_transpose(x(2, 4, 5, 6), w(4, 1, 3, 3), stride=2, output_size=[11, 13])",
    "F.interpolate(sized(2, 2, 6, 9), scale_factor=[1.5, 1.7], mode='bilinear')",
    "F.embedding(ints(0, 5, 2, 9), w(5, 3), padding_idx=2)",
    "P.static.nn.while_loop(lambda n, y: n < 3, lambda n, y: [n + 1, y * 2], "
    "[P.zeros([1], 'int64'), x(2, 3) * 1.5])[1]",
]
LEFT_TO_PADDLE = {
    "F.batch_norm(x(2, 4, 4, 4), w(4), w(4), w(4), w(4), data_format='NHWC')": "batch_norm",
    "F.conv2d(x(2, 4, 8, 9), w(4, 4, 3, 3), padding='SAME', dilation=2)": "conv2d has",
    "F.conv2d_transpose(x(2, 4, 5, 6), w(4, 2, 3, 3), stride=2, padding='SAME')": "has SAME",
    "F.conv2d_transpose(x(2, 4, 5, 6), w(4, 1, 3, 3), stride=2, output_size=[12, 14])": "adds",
    "F.max_pool2d(sized(2, 2, 8, 8), 2, 2, 1, ceil_mode=True)": "pool2d may have a window",
    "F.avg_pool2d(x(2, 2, 8, 9), 3, 2, 'SAME', exclusive=False)": "pool2d counts padding",
    "F.adaptive_max_pool2d(x(2, 2, 8, 12), 3)": "adaptive windows",
    "F.interpolate(x(2, 2, 6, 9), size=[1, 1], mode='bilinear')": "shrinks an axis",
    "V.roi_align(x(2, 2, 12, 14), regions(6), given(np.int32([2, 4])), 3)": "roi_align",
    "P.linalg.norm(x(2, 4, 5), float('inf'), 1)": "p_norm",
    "P.unsqueeze(x(2, 4), [2, 0])": "axes that are out of order",
}
JUDGE = """
import json, pathlib, sys
from tests.compiler.sweep import judging
from tests.support.engines import use_pir_converter
use_pir_converter()
for number, (cases, corrects) in enumerate(json.loads(sys.argv[2])):
    (folder := pathlib.Path(sys.argv[1], str(number))).mkdir()
    *_, outcome = judging.stages(cases, folder, corrects)
    (folder / "outcome").write_text(outcome)
"""
FORMS = ["pdmodel", "pir"]


@pytest.mark.parametrize("form", FORMS)
def test_what_the_converter_gets_wrong_is_converted_rightly(tmp_path, form):
    use_pir_converter()
    environment = {**os.environ, "FLAGS_enable_pir_api": str(int(form == "pir"))}
    models = [CORRECTED + IN_ONE_FORM[form] + NEAR_A_FAULT, *([case] for case in RECURRENT)]
    jobs = [(RECURRENT[:1], False), *((cases, True) for cases in models)]
    command = [sys.executable, "-c", JUDGE, tmp_path, json.dumps(jobs)]

    subprocess.run(command, env=environment, cwd=ROOT, check=True)

    alone, *corrected = (path.read_text() for path in sorted(tmp_path.glob("*/outcome")))
    assert alone.startswith("WRONG")
    assert corrected == ["same"] * len(models)


@pytest.mark.parametrize("form", FORMS)
def test_what_is_not_corrected_is_left_to_paddle_by_name(tmp_path, form):
    use_pir_converter()
    models = {tmp_path / str(number): [case] for number, case in enumerate(LEFT_TO_PADDLE)}
    specs = list(map(spec_of, saved(models, form)))

    for spec, words in zip(specs, LEFT_TO_PADDLE.values(), strict=True):
        assert words in known_fault(read_nodes(spec.files.format, spec.files.graph))
    assert "batch_norm has the channels on the last" in refusal(
        Cause.UNSUPPORTED, to_onnx, specs[0]
    )


def test_a_converter_that_complains_and_goes_on_is_not_believed(tmp_path):
    [model] = saved({tmp_path: ["op('mish', X=wide(), threshold=5.0)"]}, "pdmodel")

    assert "its operators mish" in refusal(Cause.UNSUPPORTED, to_onnx, spec_of(model))
