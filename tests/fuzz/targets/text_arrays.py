"""Arrays written as text, which a pipeline's clients send."""

import json
import warnings

import numpy as np

from npu_serving.protocols.pipeline.text_arrays import array_text, parse_array
from tests.fuzz.mutations import reshaping_json
from tests.fuzz.oracles import bounded
from tests.fuzz.targets import Form

COVERS = ["protocols/pipeline/text_arrays.py"]
WORDS = [
    *("[", "]", "[]", ",", " ", "array(", ")", "...", "True", "false", "nan", "-inf", "1e400"),
    *("1_0", "٣", "1j", "shape=(0, 3), ", "dtype=", "dtype=float16)", "dtype=uint8)"),
    *("dtype=bool)", "dtype=int64)", "dtype=uint64)", "dtype=float32)", "dtype=object)"),
]
_ARRAYS = [
    np.array([[1.5, -2e10], [np.nan, np.inf]], np.float32),
    np.arange(8).reshape(2, 2, 2),
    np.array([255, 0], np.uint8),
    np.array([2**63], np.uint64),
    np.array([[True], [False]]),
    np.array(3.0, np.float16),
    np.zeros(0, np.int32),
]


def _parsed(text):
    """Its contract is ValueError, since users' ops call it. A warning means a garbled value."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        try:
            return parse_array(text)
        except ValueError as error:
            assert str(error).startswith("expected an array") or "(--max_" in str(error)
            return None


def check(data):
    if (array := _parsed(text := data.decode(errors="replace"))) is None:
        return False
    if 0 < array.size < 50:
        again = parse_array(array_text(array))
        assert (again.dtype, again.shape) == (array.dtype, array.shape)
        if array.dtype.kind != "f":
            assert again.tolist() == array.tolist()
    with bounded(max_tensor_elements=8, max_nesting=2, max_listed_values=80):
        assert _parsed(text) is None or (array.size <= 8 and array.ndim <= 2)
    return True


def check_against_json(data):
    """Where JSON reads a list too, and we accept it, the values are the same."""
    if (array := _parsed(text := data.decode(errors="replace"))) is None:
        return False
    try:
        expected = json.loads(text)
    except ValueError:
        return True
    if isinstance(expected, list):
        expected = np.array(expected, object)
        assert array.shape == expected.shape
        for ours, theirs in zip(array.ravel().tolist(), expected.flat, strict=True):
            assert ours == theirs or repr(ours) == repr(float(str(theirs)))
    return True


FORMS = [
    Form(
        check, [*(array_text(each).encode() for each in _ARRAYS), b"1, 2.5", b"[[1. 2.]\n [3 4]]"]
    ),
    Form(
        check_against_json,
        [json.dumps(each.tolist()).encode() for each in _ARRAYS[:3]],
        reshaping_json(["1"]),
    ),
]
