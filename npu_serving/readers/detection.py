"""Transforms images for object detectors, and passes on a record of each image's resizing."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from npu_serving.core.tensors import Array
from npu_serving.core.text import read_lines
from npu_serving.readers import images

_Record = dict[str, Any] | None
_Both = tuple[Array, _Record]
_LEAST_SCORE_DRAWN = 0.5


def _note(record: _Record, image: Array, scales: Sequence[float]) -> _Both:
    if record is not None:
        record["im_shape"] = np.array(image.shape[:2], np.float32)
        record["scale_factor"] = np.array(scales, np.float32)
    return image, record


@dataclass
class DetectionSequential:
    transforms: Sequence[Callable[[Any, _Record], _Both]]

    def __call__(self, im: Any) -> _Both:
        both: _Both = im, {"scale_factor": np.ones(2, np.float32), "im_shape": None}
        for transform in self.transforms:
            both = transform(*both)
        return both


@dataclass
class DetectionFile2Image:
    """Gives RGB."""

    def __call__(self, img_path: str | Path, im_info: _Record = None) -> _Both:
        return _note(im_info, images.BGR2RGB()(images.File2Image()(img_path)).copy(), (1, 1))


@dataclass
class DetectionBGR2RGB:
    def __call__(self, img: Array, img_info: _Record = None) -> _Both:
        return images.BGR2RGB()(img), img_info


@dataclass
class DetectionTranspose:
    transpose_target: Sequence[int]

    def __call__(self, im: Array, im_info: _Record = None) -> _Both:
        return np.transpose(im, self.transpose_target), im_info


@dataclass
class DetectionNormalize:
    mean: Sequence[float]
    std: Sequence[float]
    is_scale: bool = True

    def __call__(self, im: Array, im_info: _Record = None) -> _Both:
        scaled = images.Div(255)(im) if self.is_scale else im
        return images.Normalize(self.mean, self.std)(scaled), im_info


@dataclass
class DetectionPadStride:
    stride: int = 0

    def __call__(self, im: Array, im_info: _Record = None) -> _Both:
        return images.PadStride(self.stride)(im), im_info


@dataclass
class DetectionResize:
    target_size: int | Sequence[int]
    """(height, width); with `keep_ratio`, bounds on the shorter and the longer side."""
    keep_ratio: bool = True
    interpolation: int = cv2.INTER_LINEAR

    def __call__(self, im: Array, im_info: _Record = None) -> _Both:
        target, sides = np.broadcast_to(self.target_size, 2).tolist(), im.shape[:2]
        down, across = target[0] / sides[0], target[1] / sides[1]
        if self.keep_ratio:
            down = across = min(target) / min(sides)
            if round(down * max(sides)) > max(target):
                down = across = max(target) / max(sides)
        resized = cv2.resize(im, None, fx=across, fy=down, interpolation=self.interpolation)
        return _note(im_info, resized, (down, across))


class RCNNPostprocess:
    """Rows of (class, score, left, top, right, bottom) to boxes in COCO's form."""

    def __init__(
        self, label_file: str, output_dir: str, resize_shape: Sequence[int] | None = None
    ) -> None:
        self.label_list = [line.strip() for line in read_lines(Path(label_file))]
        self.label_file = label_file
        self.output_dir = output_dir
        self.resize_shape = resize_shape

    def __call__(
        self, image_with_bbox: Mapping[str, Any], visualize: bool = True
    ) -> list[dict[str, Any]]:
        """With `visualize`, draws them on the file that the key "image" names, in `output_dir`."""
        *_, name = (
            key
            for key in image_with_bbox
            if key != "image" and ".lod" not in key and "im_shape" not in key
        )
        rows = np.asarray(image_with_bbox[name])
        boxes = [
            {"category_id": int(kind), "bbox": self._box(corners, image_with_bbox), "score": score}
            for kind, score, *corners in (rows.tolist() if rows.size > 1 else [])
            if kind >= 0  # With nothing found, a detector gives one value, or one row of class -1.
        ]
        if visualize:
            self._draw(Path(image_with_bbox["image"]), boxes)
        return boxes

    def _box(self, corners: list[float], fetched: Mapping[str, Any]) -> list[float]:
        left, top, right, bottom = corners
        return [left, top, right - left + 1, bottom - top + 1]

    def _draw(self, file: Path, boxes: list[dict[str, Any]]) -> None:
        image = images.File2Image()(file)
        sides = image.shape[1::-1]
        scale = np.divide(sides, self.resize_shape or sides)
        for box in boxes:
            if box["score"] >= _LEAST_SCORE_DRAWN:
                if box["category_id"] >= len(self.label_list):
                    raise ValueError(
                        f"{self.label_file} has {len(self.label_list)} lines, but the model gave "
                        f"class {box['category_id']}; give each class a line, from class 0 on"
                    )
                corner, size = (np.reshape(box["bbox"], (2, 2)) * scale).astype(int).tolist()
                label = f"{self.label_list[box['category_id']]} {box['score']:.2f}"
                cv2.rectangle(image, (*corner, *size), (0, 255, 0), 2)
                cv2.putText(image, label, corner, cv2.FONT_HERSHEY_SIMPLEX, 0.5, (0, 255, 0))
        folder = Path(self.output_dir)
        folder.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(folder / file.name), image)
        (folder / "bbox.json").write_text(json.dumps(boxes, indent=4))


class BlazeFacePostprocess(RCNNPostprocess):
    """For corners from 0 to 1, which it scales by the height and width in the key "im_shape"."""

    def _box(self, corners: list[float], fetched: Mapping[str, Any]) -> list[float]:
        left, top, right, bottom = (min(max(each, 0.0), 1.0) for each in corners)
        height, width = map(int, np.ravel(fetched["im_shape"])[:2])
        return [left * width, top * height, (right - left) * width, (bottom - top) * height]
