"""Saves a segmentation model's classes as pictures."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from npu_serving.core.tensors import Array
from npu_serving.readers.images import File2Image


@dataclass
class SegPostprocess:
    """For the file `a.jpg` in the key "filename", writes a_jpg_mask.png and a_jpg_result.png."""

    class_num: int

    def __call__(self, image_with_result: Mapping[str, Any]) -> None:
        names = [key for key in image_with_result if ".lod" not in key and "filename" not in key]
        if "filename" not in image_with_result or not names:
            keys = list(image_with_result)
            raise ValueError(f'expected the keys "filename" and an output, but got {keys}')
        mask = np.squeeze(image_with_result[names[-1]])
        if mask.ndim != 2:
            raise ValueError(f"expected one class for each pixel, but got {list(mask.shape)}")
        if mask.min() < 0 or mask.max() >= min(self.class_num, 256):
            raise ValueError(
                f"expected classes from 0 to {min(self.class_num, 256) - 1}, but the model gave "
                f"{mask.min()} to {mask.max()}"
            )
        mask, file = mask.astype(np.uint8), Path(image_with_result["filename"])
        size = File2Image()(file).shape[1::-1]
        coloured = cv2.resize(_palette()[mask], size, interpolation=cv2.INTER_CUBIC)
        for kind, picture in (("mask", mask), ("result", coloured)):
            target = file.with_name(f"{file.stem}_{file.suffix[1:]}_{kind}.png")
            target.write_bytes(cv2.imencode(".png", picture)[1].tobytes())


def _palette() -> Array:
    """PASCAL VOC's colours: a class's bits go to the three channels in turn, from the top down."""
    colours = np.zeros((256, 3), np.uint8)
    for bit in range(8):
        colours[(np.arange(256) >> bit) % 2 == 1, bit % 3] += 128 >> (bit // 3)
    return colours
