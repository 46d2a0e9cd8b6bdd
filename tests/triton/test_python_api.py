"""The parts of `triton_python_backend_utils` that need no server."""

import pickle
import pickletools

import ml_dtypes
import numpy as np
import pytest

from npu_serving.backends.python import utils as pb
from npu_serving.backends.python.tensors import as_tensors, packed_tensors
from npu_serving.runtime.python_messages import pack_answer, unpack_tensors

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)
TYPES = [*"?bBhHiIlLefd", ml_dtypes.bfloat16]


def sent(message):
    data = pickle.dumps(message, 5)
    # A message that named a class would tie the two ends to one release of it.
    assert not [op for op, *_ in pickletools.genops(data) if "GLOBAL" in op.name]
    return pickle.loads(data)


def as_sent(tensor):
    return unpack_tensors(sent(packed_tensors([tensor])))[tensor.name()]


@pytest.mark.parametrize("dtype", [*TYPES, object])
def test_every_type_and_layout_crosses_the_channel_both_ways_in_built_in_types(dtype):
    whole = (VALUES.astype(bytes) if dtype is object else VALUES).astype(dtype)
    for array in (whole, whole.T, whole[:, ::-2], whole[:0], whole[0, 1, ...]):
        [received] = as_tensors(sent(pack_answer({"x": array}))[0])
        for back in (received.as_numpy(), as_sent(pb.Tensor("x", array)), as_sent(received)):
            assert (back.dtype, back.shape) == (array.dtype, array.shape)
            assert back.tolist() == array.tolist()


@pytest.mark.parametrize("dtype", TYPES)
def test_every_type_of_number_passes_through_dlpack(dtype):
    capsule = pb.Tensor("x", VALUES.astype(dtype)).to_dlpack()

    back = as_sent(pb.Tensor.from_dlpack("y", capsule))

    assert back.dtype == dtype and back.tolist() == VALUES.astype(dtype).tolist()
    with pytest.raises(pb.TritonModelException, match="only once"):
        pb.Tensor.from_dlpack("y", capsule)


def test_dlpack_takes_every_other_row_but_no_transposed_array():
    assert as_sent(pb.Tensor.from_dlpack("y", VALUES[0, ::2])).tolist() == [0, 2]
    with pytest.raises(pb.TritonModelException, match="not contiguous"):
        pb.Tensor.from_dlpack("y", VALUES.T)


def test_a_write_to_a_received_tensors_array_is_not_passed_on():
    [received] = as_tensors(sent(pack_answer({"x": VALUES}))[0])

    received.as_numpy()[:] = 9

    assert as_sent(received).tolist() == VALUES.tolist() != received.as_numpy().tolist()


@pytest.mark.parametrize(
    ("misuse", "raised"),
    [
        (lambda: pb.Tensor("x", [1.0]), TypeError),
        (lambda: pb.Tensor("", VALUES), pb.TritonModelException),
        (lambda: pb.Tensor("x", np.array(["word"])), pb.TritonModelException),
        (lambda: pb.Tensor("x", np.array([b"word"])).to_dlpack(), pb.TritonModelException),
        (lambda: pb.TritonError(ValueError("no")), TypeError),
        (lambda: pb.TritonError("no", 3), TypeError),
        (lambda: pb.InferenceResponse(error="no"), TypeError),
        (lambda: pb.InferenceResponse([None]), pb.TritonModelException),
        (lambda: pb.InferenceResponse(parameters={"a": 0.5}), pb.TritonModelException),
        (lambda: pb.InferenceRequest(parameters="{}"), pb.TritonModelException),
        (lambda: pb.InferenceRequest(requested_output_names="y"), TypeError),
        (lambda: pb.InferenceRequest(timeout=-1), TypeError),
        (lambda: pb.Logger.log_info(1), TypeError),
    ],
)
def test_an_argument_that_triton_refuses_raises(misuse, raised):
    with pytest.raises(raised):
        misuse()


def test_a_transaction_policy_may_be_completed_but_not_changed():
    config = pb.ModelConfig('{"model_transaction_policy": {}}')

    config.set_model_transaction_policy({"decoupled": True})

    assert config.as_dict() == {"model_transaction_policy": {"decoupled": True}}
    with pytest.raises(ValueError, match="transaction policy"):
        config.set_model_transaction_policy({"decoupled": False})
