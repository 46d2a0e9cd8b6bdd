"""Reads a whole page: the steps before, between and after a PP-OCR detector and recogniser."""

import math
from collections.abc import Sequence
from itertools import groupby

import cv2
import numpy as np

from npu_serving.core.tensors import Array
from npu_serving.readers.images import IMAGENET_MEAN, IMAGENET_STD, Div, Normalize
from npu_serving.readers.text_boxes import DBPostProcess, FilterBoxes, GetRotateCropImage
from npu_serving.readers.text_lines import fit_line

_STRIDE = 32
# A bound on the area, not on the longer side, leaves a long, thin strip readable.
_MOST_PIXELS = 960 * 1344
_LONGEST_SIDE = 8192
_WIDTH_STEP = 160
_MOST_COLUMNS_A_BATCH = 4096
_DECODING = {"thresh": 0.3, "box_thresh": 0.5, "max_candidates": 1000, "unclip_ratio": 1.6}


def detector_input(image: Array) -> Array:
    height, width = image.shape[:2]
    scale = min(math.sqrt(_MOST_PIXELS / (height * width)), _LONGEST_SIDE / max(height, width), 1)
    size = [max(round(side * scale / _STRIDE), 1) * _STRIDE for side in (width, height)]
    pixels = Div(255)(cv2.resize(image, size, interpolation=cv2.INTER_AREA))
    return Normalize(IMAGENET_MEAN, IMAGENET_STD)(pixels).transpose(2, 0, 1)[np.newaxis]


def find_boxes(probabilities: Array, image: Array) -> list[Array]:
    """In reading order."""
    ratios = np.divide(probabilities.shape[2:], image.shape[:2]).tolist()
    [found] = DBPostProcess(_DECODING)(probabilities, [ratios])
    rows: list[list[Array]] = []
    for box in sorted(FilterBoxes(3, 3)(list(found), image.shape), key=lambda box: box[0, 1]):
        if not rows or box[0, 1] > rows[-1][0][:, 1].mean():
            rows.append([])
        rows[-1].append(box)
    return [box for row in rows for box in sorted(row, key=lambda box: box[0, 0])]


def cut_out(image: Array, boxes: Sequence[Array]) -> list[Array]:
    return [GetRotateCropImage()(image, box) for box in boxes]


def recogniser_inputs(lines: Sequence[Array], height: int) -> tuple[list[Array], list[int]]:
    """Batches of lines of like width, and for each line its place among all their rows."""
    widths = [_padded_width(line, height) for line in lines]
    narrowest_first = sorted(range(len(lines)), key=widths.__getitem__)
    batches = []
    for width, alike in groupby(narrowest_first, widths.__getitem__):
        rows = np.stack([fit_line(lines[index], height, width) for index in alike])
        count = max(_MOST_COLUMNS_A_BATCH // width, 1)
        batches += [rows[start : start + count] for start in range(0, len(rows), count)]
    return batches, np.argsort(narrowest_first).tolist()


def _padded_width(line: Array, height: int) -> int:
    steps = math.ceil(height * line.shape[1] / line.shape[0] / _WIDTH_STEP)
    return min(max(steps, 2) * _WIDTH_STEP, _LONGEST_SIDE)
