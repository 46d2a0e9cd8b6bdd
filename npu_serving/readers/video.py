"""Prepares a video for PaddleVideo's models.

Each step takes a dict and returns it. The decoder reads its "filename", and from the sampler on,
its "imgs" has the frames, in RGB.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from npu_serving.core.tensors import Array

_Video = dict[str, Any]
_DENSE_CLIPS, _DENSE_CLIP_FRAMES = 10, 64


def _check_choice(name: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise ValueError(f"expected {name} to be one of {choices}, but got {value!r}")


@dataclass
class VideoDecoder:
    """Decodes every frame with OpenCV. The settings after `backend` are for other decoders."""

    backend: str = "cv2"
    mode: str = "train"
    sampling_rate: int = 32
    num_seg: int = 8
    num_clips: int = 1
    target_fps: int = 30

    def __post_init__(self) -> None:
        _check_choice("backend", self.backend, "cv2")

    def __call__(self, results: _Video) -> _Video:
        # OpenCV would also open an address or a camera, and the name often comes from a request.
        if not (file := Path(results["filename"]).absolute()).is_file():
            raise FileNotFoundError(f"there is no video at {file}")
        capture, frames = cv2.VideoCapture(str(file)), []
        for _ in range(int(capture.get(cv2.CAP_PROP_FRAME_COUNT))):
            is_read, frame = capture.read()
            if is_read:
                frames.append(np.flip(frame, axis=2))
        capture.release()
        if not frames:
            raise ValueError(f"expected a video, such as an MP4, but {file} has no frames")
        results.update(format="video", backend=self.backend, frames=frames, frames_len=len(frames))
        return results


@dataclass
class Sampler:
    """Picks `seg_len` frames from each of `num_seg` parts of the video."""

    num_seg: int
    seg_len: int
    frame_interval: int | None = None
    valid_mode: bool = False
    select_left: bool = False
    dense_sample: bool = False
    linspace_sample: bool = False
    use_pil: bool = True

    def __post_init__(self) -> None:
        if not (self.valid_mode or (self.linspace_sample and self.frame_interval is None)):
            raise ValueError("Sampler needs valid_mode=True; random frames are only for training")

    def __call__(self, results: _Video) -> _Video:
        _check_choice("the format", results["format"], "video")
        count = int(results["frames_len"])
        numbers = self._numbers(count).astype(int).ravel() % count
        results["imgs"] = [Image.fromarray(results["frames"][number]) for number in numbers]
        return results

    def _numbers(self, count: int) -> Any:
        """They may pass the end of the video, and then wrap around."""
        parts, within = np.arange(self.num_seg)[:, np.newaxis], np.arange(self.seg_len)
        if self.frame_interval is not None:
            room = max(count - self.seg_len * self.frame_interval + 1, 0)
            return _middles(parts, room / self.num_seg) + within * self.frame_interval
        if self.linspace_sample:
            return np.linspace(0, count - 1, self.num_seg)
        if self.select_left:
            return _middles(parts, count / self.num_seg if count > self.num_seg else 0)
        if self.dense_sample:
            starts = np.linspace(0, max(count - _DENSE_CLIP_FRAMES, 0), _DENSE_CLIPS, dtype=int)
            return starts[:, np.newaxis] + parts.T * (_DENSE_CLIP_FRAMES // self.num_seg) + 1
        length = count // self.num_seg
        middle = (length - 1) // 2 if length >= self.seg_len else 0
        return parts * max(length, 1) + middle + within


def _middles(parts: Array, length: float) -> Any:
    return (parts * length + length / 2).astype(int)


@dataclass
class Scale:
    """Makes the shorter side `short_size`. With `fixed_ratio`, the longer one is 4/3 of that."""

    short_size: int
    fixed_ratio: bool = True
    keep_ratio: bool | None = None
    do_round: bool = False
    backend: str = "pillow"

    def __post_init__(self) -> None:
        _check_choice("backend", self.backend, "pillow", "cv2")
        if self.fixed_ratio and self.keep_ratio:
            raise ValueError("Scale takes fixed_ratio or keep_ratio; pass fixed_ratio=False")

    def __call__(self, results: _Video) -> _Video:
        results["imgs"] = [self._resized(np.asarray(frame)) for frame in results["imgs"]]
        return results

    def _resized(self, frame: Array) -> Array | Image.Image:
        size = self._size(frame.shape[1], frame.shape[0])
        if self.backend == "pillow":
            return Image.fromarray(frame).resize(size, Image.Resampling.BILINEAR)
        resized = cv2.resize(frame, size)
        return Image.fromarray(resized) if self.keep_ratio is None else resized

    def _size(self, width: int, height: int) -> tuple[int, int]:
        short = self.short_size
        if not self.keep_ratio:
            long = short * 4 // 3 if self.fixed_ratio else short
            return (short, long) if width <= height else (long, short)
        if self.do_round:
            scale = short / min(width, height)
            return int(width * scale + 0.5), int(height * scale + 0.5)
        # This does not keep the ratio, but it is the size that PaddleVideo's models are given.
        return width * short // height, height * short // width


def _margins(frame: Array, side: int) -> tuple[int, int]:
    height, width = frame.shape[:2]
    if min(height, width) < side:
        raise ValueError(f"cannot crop {side} pixels from a frame of {width} by {height}")
    return height - side, width - side


@dataclass
class VideoCenterCrop:
    """Crops the centre of each frame. The stock name is `pptsn_reader.CenterCrop`."""

    target_size: int
    do_round: bool = True
    backend: str = "pillow"

    def __call__(self, results: _Video) -> _Video:
        frames, side = list(map(np.asarray, results["imgs"])), self.target_size
        top, left = (round(n / 2) if self.do_round else n // 2 for n in _margins(frames[0], side))
        crops = [frame[top : top + side, left : left + side] for frame in frames]
        results["imgs"] = crops if self.backend == "cv2" else list(map(Image.fromarray, crops))
        return results


@dataclass
class TenCrop:
    """Crops the four corners and the centre of each frame, and adds their mirror images."""

    target_size: int

    def __call__(self, results: _Video) -> _Video:
        frames, side = np.stack(results["imgs"]), self.target_size
        down, across = (margin // 4 for margin in _margins(frames[0], side))
        results["imgs"] = []
        for row, column in ((0, 0), (0, 4), (4, 0), (4, 4), (2, 2)):
            top, left = row * down, column * across
            crops = frames[:, top : top + side, left : left + side]
            results["imgs"] += map(Image.fromarray, [*crops, *np.flip(crops, axis=2)])
        return results


@dataclass
class Image2Array:
    """Stacks the frames as float32, with their axes in the order of `data_format`."""

    transpose: bool = True
    data_format: str = "tchw"

    def __post_init__(self) -> None:
        _check_choice("data_format", self.data_format, "tchw", "cthw")

    def __call__(self, results: _Video) -> _Video:
        order = ["thwc".index(axis) for axis in (self.data_format if self.transpose else "thwc")]
        results["imgs"] = np.stack(results["imgs"]).astype(np.float32).transpose(order)
        return results


@dataclass
class Normalization:
    """Divides by 255 and normalises. With `inplace`, channels come last and it does not divide."""

    mean: Sequence[float]
    std: Sequence[float]
    tensor_shape: Sequence[int] = (3, 1, 1)
    inplace: bool = False

    def __call__(self, results: _Video) -> _Video:
        along = (-1,) if self.inplace else self.tensor_shape
        mean, std = (np.array(each, np.float32).reshape(along) for each in (self.mean, self.std))
        frames = np.divide(results["imgs"], 1 if self.inplace else 255, dtype=np.float32)
        results["imgs"] = (frames - mean) / std
        return results
