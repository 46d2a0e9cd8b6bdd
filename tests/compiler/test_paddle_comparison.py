"""The comparison with Paddle, on the converters' real faults and on conversions that are right."""

import pytest

from tests.compiler.comparing import verdicts_of
from tests.compiler.sweep.programs import saved
from tests.support.engines import RUN_CACHE, use_pir_converter

pytestmark = pytest.mark.slow

NEVER = "F.relu(P.tanh(x(2, 1, 4)) - 5)"
"""Zero for every input."""
ONE_IMAGE = "given(np.zeros((1, 1, 4), 'float32'), [1, 1, 4])"
WRONG = {
    "negative values": ("pir", "F.hardtanh(x(2, 4), 0.0, 1.0)", "hardtanh"),
    "large values": ("pdmodel", "F.log_sigmoid(x(2, 4))", "logsigmoid"),
    "large integers": ("pdmodel", "big(2, 4) // 7", "elementwise_floordiv"),
    "large integers beside ids": (
        "pir",
        "F.embedding(ints(0, 5, 2, 1), w(50, 3)), (big(2, 4) + 1) % 10",
        "scale",
    ),
    "short lengths": ("pdmodel", "recurrent('GRU', 1, 'forward', lengths=True)[0]", "rnn"),
    "odd sizes": ("pdmodel", "F.max_pool2d(sized(2, 2, 8, 8), 2, 2, 1, ceil_mode=True)", "pool2d"),
    "several rows": ("pdmodel", "nms(x(2, 1, 4), 10)", "fails on inputs that Paddle takes"),
    "no boxes": ("pdmodel", f"nms(F.relu(P.tanh({ONE_IMAGE}) - 5), -1)", "multiclass_nms3"),
    "no boxes in PIR": ("pir", f"nms(F.relu(P.tanh({ONE_IMAGE}) - 5), -1)", "multiclass_nms3"),
    "a constant output": ("pir", f"F.hardtanh({NEVER}, 0.0, 6.0)", "hardtanh"),
    "a fault before a constant output": (
        "pdmodel",
        "F.softplus(P.tanh(x(2, 4)), beta=2) > 50",
        "softplus",
    ),
}
"""What alone shows the fault; and the form, the model and the operator that is named."""
TWO_WAYS = "F.linear(x(2, 64), v := w(64, 64)), F.linear(same() * 3, v) / 3"
RIGHT = {
    "near ties": ("pir", f"P.argmax(P.stack([{TWO_WAYS}], 1), 1)"),
    "exact ties": ("pdmodel", "P.topk(F.relu6(x(2, 99) * 50), 9)[1]"),
    "magnified rounding": ("pir", "P.sin(F.linear(P.erf(x(2, 64)), w(64, 64)) * 1e6)"),
    "cancellation": ("pdmodel", f"P.subtract({TWO_WAYS}) * 1e6"),
    "no boxes": ("pdmodel", f"nms({NEVER}, -1)"),
    "boxes with no area": ("pdmodel", "nms(P.tanh(x(2, 1, 4)), 10, size=0)"),
    "a tensor that two operators read": ("pir", "F.relu(v := P.tanh(x(2, 4)) - 5) * P.exp(v)"),
    "lengths, which Paddle does not check": ("pir", "recurrent('LSTM', 1, 'forward', True)"),
    "a threshold that is never reached": ("pir", f"{NEVER} > 5000"),
    "an id that is never drawn": ("pdmodel", "big(2, 4) == 123457"),
    "an integer that is a size": ("pir", "P.arange(ints(1, 9, 2).max()) * 2"),
    "an integer that divides": ("pdmodel", "big(2, 4) % ints(1, 9, 2, 4)"),
}
UNCHECKED = {
    "results are random": ("pdmodel", "x(2, 4) + P.randn([4])"),
    "Paddle took none of the inputs": ("pdmodel", "sized(2, 37, 1).reshape([0, 37])"),
    "greater_than": ("pir", f"({NEVER} > 1).astype('float32') * 0"),
}


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    use_pir_converter()
    root, cases = (
        tmp_path_factory.mktemp("compared"),
        [*WRONG.values(), *RIGHT.values(), *UNCHECKED.values()],
    )
    folders = [root / str(number) for number in range(len(cases))]
    for form in ("pdmodel", "pir"):
        saved(
            {f: [case[1]] for f, case in zip(folders, cases, strict=True) if case[0] == form}, form
        )
    found = verdicts_of(folders[: len(WRONG)], RUN_CACHE, corrects=False)
    found += verdicts_of(folders[len(WRONG) :], RUN_CACHE, corrects=True)
    return dict(zip(cases, found, strict=True))


@pytest.mark.parametrize("shown_by", WRONG)
def test_a_wrong_conversion_is_found_and_its_operator_named(verdicts, shown_by):
    outcome, reason = verdicts[WRONG[shown_by]]

    assert outcome == "wrong"
    assert WRONG[shown_by][2] in reason


@pytest.mark.parametrize("in_spite_of", RIGHT)
def test_a_right_conversion_passes(verdicts, in_spite_of):
    assert verdicts[RIGHT[in_spite_of]] == ["passed", None]


@pytest.mark.parametrize("cause", UNCHECKED)
def test_a_conversion_with_no_evidence_does_not_pass(verdicts, cause):
    outcome, reason = verdicts[UNCHECKED[cause]]

    assert outcome == "unchecked"
    assert cause in reason
