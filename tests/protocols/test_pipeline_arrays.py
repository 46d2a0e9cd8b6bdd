from io import BytesIO

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from npu_serving.pipeline import Tensor, parse_array
from npu_serving.protocols.pipeline.tensors import read_npy, read_tensor, write_tensor
from npu_serving.protocols.pipeline.text_arrays import array_text

SEEDED = settings(max_examples=200, derandomize=True, deadline=None)
SHAPES = arrays.array_shapes(max_dims=4, max_side=3)
WHOLE = st.sampled_from(["bool", "int8", "uint8", "int16", "int32", "int64"])


@SEEDED
@given(arrays.arrays(WHOLE, SHAPES))
def test_the_text_of_whole_numbers_reads_back_exactly(array):
    np.testing.assert_array_equal(parse_array(array_text(array)), array, strict=True)


@SEEDED
@given(arrays.arrays(st.sampled_from(["float32", "float64"]), SHAPES))
def test_that_of_fractions_reads_back_to_the_digits_printed(array):
    np.testing.assert_allclose(parse_array(array_text(array)), array, 1e-7, 1e-8, strict=True)


@pytest.mark.parametrize("text", ["1, 2.5", " 1 2.5\n", "[1. 2.5]", "[1,2.5]", "array([1. , 2.5])"])
def test_the_usual_spellings_are_read(text):
    assert parse_array(text).tolist() == [1, 2.5]


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os')",
        "[[1], [2, 3]]",
        "[[1], 2]",
        "[1",
        "1]",
        "[1] [2]",
        "[1 ... 9]",
        "[" * 17 + "]" * 17,
        "9" * 30,
        "array([-inf], dtype=int32)",
        "array([1.5, 300.], dtype=uint8)",
        "array([2e256], dtype=float32)",
    ],
)
def test_anything_else_is_refused(text):
    with pytest.raises(ValueError, match="expected an array of numbers"):
        parse_array(text)


@SEEDED
@given(arrays.arrays(WHOLE | st.sampled_from(["float16", "float64"]), SHAPES), st.booleans())
def test_a_tensor_reads_back_in_either_form(array, as_npy):
    write_tensor(tensor := Tensor(), array.T, as_npy)

    np.testing.assert_array_equal(read_tensor(tensor), array.T, strict=True)


def test_a_npy_file_of_objects_is_never_unpickled():
    np.save(file := BytesIO(), np.array([print], object))

    with pytest.raises(ValueError, match="pickled objects"):
        read_npy(file.getvalue())


def test_a_npy_header_cannot_claim_more_than_came():
    header = {"descr": "<f8", "fortran_order": False, "shape": (2**31,)}
    np.lib.format.write_array_header_1_0(file := BytesIO(), header)

    with pytest.raises(ValueError, match="but got 8"):
        read_npy(file.getvalue() + bytes(8))


def test_values_that_do_not_fill_their_shape_name_the_tensor():
    with pytest.raises(ValueError, match=r"tensor 'x': its 1 values in float_data .* \[2, 2\]"):
        read_tensor(Tensor(name="x", elem_type=1, shape=[2, 2], float_data=[1]))
