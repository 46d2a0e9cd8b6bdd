"""Turns a text detector's map of probabilities into upright pictures of its lines.

A box is [4, 2]: the x and y of its corners, clockwise from the top left.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import pyclipper

from npu_serving.core.tensors import Array

_THINNEST_REGION = 3
_THINNEST_BOX = 5
_SAME_LINE_PIXELS = 10
_UPRIGHT_RATIO = 1.5


def _clockwise(corners: Array) -> Array:
    pairs = corners[np.argsort(corners[:, 0], kind="stable")].reshape(2, 2, 2)
    left, right = (pair[np.argsort(pair[:, 1], kind="stable")] for pair in pairs)
    return np.array([left[0], right[0], right[1], left[1]], np.float32)


def _size(box: Array) -> tuple[int, int]:
    """Width and height."""
    return int(np.linalg.norm(box[1] - box[0])), int(np.linalg.norm(box[3] - box[0]))


def _enclosing_box(points: Array, thinnest: int) -> Array | None:
    rectangle = cv2.minAreaRect(points)
    return _clockwise(cv2.boxPoints(rectangle)) if min(rectangle[1]) >= thinnest else None


def _mean_inside(probabilities: Array, box: Array) -> float:
    last = np.array(probabilities.shape[::-1]) - 1
    low = np.clip(np.floor(box.min(axis=0)), 0, last).astype(int)
    high = np.clip(np.ceil(box.max(axis=0)), 0, last).astype(int) + 1
    window = probabilities[low[1] : high[1], low[0] : high[0]]
    inside = np.zeros(window.shape, np.uint8)
    cv2.fillPoly(inside, [(box - low.astype(np.float32)).astype(np.int32)], [1])
    return float(cv2.mean(window, inside)[0])


class DBPostProcess:
    """The decoding step of Differentiable Binarization (Liao and others, 2020)."""

    def __init__(self, params: Mapping[str, Any]) -> None:
        self.thresh = params["thresh"]
        self.box_thresh = params["box_thresh"]
        self.max_candidates = params["max_candidates"]
        self.unclip_ratio = params["unclip_ratio"]

    def __call__(self, pred: Array, ratio_list: Sequence[Sequence[float]]) -> list[Array]:
        """Each image's boxes. Its ratios say how its height and width had been scaled."""
        return [
            (self._boxes(each[0]) / ratio_list[index][::-1]).astype(np.int16)
            for index, each in enumerate(pred)
        ]

    def _boxes(self, probabilities: Array) -> Array:
        is_text = (probabilities > self.thresh).astype(np.uint8)
        outlines, _ = cv2.findContours(is_text, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        cores = (_enclosing_box(each, _THINNEST_REGION) for each in outlines[: self.max_candidates])
        grown = (
            self._grown(core)
            for core in cores
            if core is not None and _mean_inside(probabilities, core) > self.box_thresh
        )
        boxes = np.array([box for box in grown if box is not None]).reshape(-1, 4, 2)
        return np.asarray(np.clip(boxes.round(), 0, probabilities.shape[::-1]))

    def _grown(self, core: Array) -> Array | None:
        """The detector marks a shrunken core of each line."""
        margin = cv2.contourArea(core) * self.unclip_ratio / cv2.arcLength(core, True)
        grower = pyclipper.PyclipperOffset()
        grower.AddPath(core, pyclipper.JT_ROUND, pyclipper.ET_CLOSEDPOLYGON)
        points = [point for path in grower.Execute(margin) for point in path]
        return _enclosing_box(np.array(points, np.int32), _THINNEST_BOX) if points else None


@dataclass
class FilterBoxes:
    """Clips boxes to the image, and keeps those larger than this."""

    width: int
    height: int

    def __call__(self, dt_boxes: Sequence[Array], image_shape: Sequence[int]) -> Array:
        last = np.array([image_shape[1] - 1, image_shape[0] - 1], np.float32)
        clipped = (np.trunc(np.clip(_clockwise(box), 0, last)) for box in dt_boxes)
        return np.array([box for box in clipped if self._is_large(*_size(box))])

    def _is_large(self, width: int, height: int) -> bool:
        return width > self.width and height > self.height


@dataclass
class SortedBoxes:
    """Top to bottom; then one pass swaps neighbours on a line that stand the wrong way round."""

    def __call__(self, dt_boxes: Sequence[Array]) -> list[Array]:
        ordered: list[Array] = []
        for box in sorted(dt_boxes, key=lambda box: box[0, ::-1].tolist()):
            across, down = box[0] - ordered[-1][0] if ordered else (0, 0)
            goes_before = across < 0 and abs(down) < _SAME_LINE_PIXELS
            ordered.insert(len(ordered) - int(goes_before), box)
        return ordered


@dataclass
class GetRotateCropImage:
    def __call__(self, img: Array, points: Array) -> Array:
        low, high = points.min(axis=0).astype(int), points.max(axis=0).astype(int)
        width, height = _size(points)
        upright = np.array([[0, 0], [width, 0], [width, height], [0, height]], np.float32)
        line = cv2.warpPerspective(
            img[low[1] : high[1], low[0] : high[0]],
            cv2.getPerspectiveTransform((points - low).astype(np.float32), upright),
            (width, height),
            borderMode=cv2.BORDER_REPLICATE,
        )
        return np.rot90(line) if height >= _UPRIGHT_RATIO * width else line
