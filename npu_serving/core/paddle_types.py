"""Lists Paddle Serving's type numbers, as in `feed_type`, `fetch_type` and `elem_type`."""

from typing import Any

import numpy as np

from npu_serving.core.tensors import STRING

DTYPE_OF_NUMBER: dict[int, np.dtype[Any]] = {
    0: np.dtype(np.int64),
    1: np.dtype(np.float32),
    2: np.dtype(np.int32),
    3: np.dtype(np.float64),
    4: np.dtype(np.int16),
    5: np.dtype(np.float16),
    7: np.dtype(np.uint8),
    8: np.dtype(np.int8),
    9: np.dtype(np.bool_),
    10: np.dtype(np.complex64),
    11: np.dtype(np.complex128),
    20: STRING,
}
NUMBER_OF_DTYPE = {dtype: number for number, dtype in DTYPE_OF_NUMBER.items()}
