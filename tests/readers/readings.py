"""Puts the readers through their paces, under whichever package has the stock name.

Arguments: a photograph, and a folder with the other inputs. The results go to results.npz there.
"""

import base64
import io
import os
import sys
from contextlib import redirect_stderr
from pathlib import Path

import cv2
import numpy as np
from google.protobuf import text_format
from paddle_serving_app import reader as r
from paddle_serving_app.reader import batching, pptsn_reader
from paddle_serving_client import metric, utils
from paddle_serving_server.pipeline import Analyst
from paddle_serving_server.proto import general_model_config_pb2

photograph = sys.argv[1]
os.chdir(sys.argv[2])
data = Path(photograph).read_bytes()
image = r.File2Image()(photograph)
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]

imagenet = [r.Resize(256), r.CenterCrop(224), r.RGB2BGR(), r.Transpose((2, 0, 1)), r.Div(255)]
results = {
    "decoded": r.Base64ToImage()(base64.b64encode(data)),
    "imagenet": r.Sequential([*imagenet, r.Normalize(MEAN, STD, True)])(image),
    "channels last": r.Normalize(MEAN, STD)(r.Div(255.0)(r.BGR2RGB()(image))),
    "to a size": r.Resize((101, 57), 90)(image),
    "bounded": r.Resize(500, 610)(image),
    "padded": r.PadStride(32)(image.transpose(2, 0, 1)),
    "whole reader": r.ImageReader().process_image(data),
}
for height, width, longest in [(400, 600, 960), (400, 600, 300), (40, 590, 960), (64, 96, 960)]:
    resized = r.ResizeByFactor(32, longest)(image[:height, :width])
    results[f"by factor {height} {longest}"] = resized
for keeps_ratio in (True, False):
    steps = [r.DetectionFile2Image(), r.DetectionResize((300, 420), keeps_ratio)]
    steps += [r.DetectionNormalize(MEAN, STD), r.DetectionTranspose((2, 0, 1))]
    pixels, record = r.DetectionSequential([*steps, r.DetectionPadStride(32)])(photograph)
    results[f"detection {keeps_ratio}"] = pixels
    results[f"record {keeps_ratio}"] = [record["im_shape"], record["scale_factor"]]
rows = np.array([[1, 0.9, 10, 20, 30, 50], [0, 0.25, 1.5, 2, 3, 4]], np.float32)
found = r.RCNNPostprocess("vocab.txt", "output")({"b": rows, "b.lod": [0, 2]}, visualize=False)
results["detections"] = str(found)

settings = {"thresh": 0.3, "box_thresh": 0.6, "max_candidates": 1000, "unclip_ratio": 1.5}
[boxes] = r.DBPostProcess(settings)(np.load("map.npy"), [[0.8, 0.75]])
results["boxes"] = boxes
results["kept"] = kept = r.FilterBoxes(10, 10)(boxes, image.shape)
results["sorted"] = ordered = r.SortedBoxes()(kept)
ocr = r.OCRReader()
for number, box in enumerate(ordered):
    results[f"line {number}"] = line = r.GetRotateCropImage()(image, box.copy())
    results[f"fitted {number}"] = ocr.resize_norm_img(line, 7.3)
steps = np.random.RandomState(0).dirichlet([0.3] * 6, (4, 20)).astype(np.float32)
results["text"] = str(ocr.postprocess_ocrv2({"save_infer_model/scale_0.tmp_1": steps}))

bert = r.ChineseBertReader({"vocab_file": "vocab.txt", "max_seq_len": 16})
for number, line in enumerate(
    ["Héllo, WORLDS!\t你好吗", "", "hello " * 40, "un\u200bknown\x00 \uff1f"]
):
    results[f"tokens {number}"] = str(bert.process(line.encode()))

results["padded rows"] = str(batching.pad_batch_data([[5, 6], [7]], 9, 3, *[True] * 5))

lac, senta = r.LACReader(), r.SentaReader()
results["lac"] = str([lac.process(" 我爱\uff21北京x\n"), lac.vocab_size, lac.num_labels])
results["labels"] = lac.label_to_ids(["n-I", "unknown"])
results["words"] = words = lac.parse_result("我爱北京我\n", np.array([[1], [0], [0], [1], [0]]))
results["senta"] = senta.process([*words, "", "<unk>"])

rows = np.array([[0, 0.9, -0.1, 0.2, 0.7, 1.3], [1, 0.3, 0.1, 0.2, 0.3, 0.4]], np.float32)
faces = {"b": rows, "b.lod": [0, 2], "im_shape": image.shape}
results["faces"] = str(r.BlazeFacePostprocess("vocab.txt", "output")(faces, visualize=False))
cv2.imwrite("a.b.jpg", image)
classes = np.arange(512 * 512).reshape(1, 512, 512, 1) // 1031 % 200
r.SegPostprocess(200)({"output": classes, "filename": "a.b.jpg"})
for kind in ("mask", "result"):
    results[f"segments {kind}"] = cv2.imread(f"a.b_jpg_{kind}.png", cv2.IMREAD_UNCHANGED)
    Path(f"a.b_jpg_{kind}.png").unlink()

video = r.VideoDecoder()({"filename": "video.avi"})
modes = [{}, {"select_left": True}, {"dense_sample": True}, {"linspace_sample": True}]
for mode in [*modes, {"frame_interval": 2}]:
    for count, parts, length in [(70, 8, 1), (70, 3, 4), (17, 8, 3), (5, 8, 2), (61, 25, 1)]:
        # The stock one fails on a video that is too short for these two modes.
        if count > (64 if "dense_sample" in mode else parts if "select_left" in mode else 0):
            part = {**video, "frames_len": count}
            frames = r.Sampler(parts, length, valid_mode=True, **mode)(part)["imgs"]
            results[f"frames {mode} {count} {parts}"] = [np.array(each)[0, 0] for each in frames]
clip = r.Sampler(2, 1, valid_mode=True)(video)
for number, steps in enumerate(
    [
        [r.Scale(30, do_round=True, backend="cv2"), r.TenCrop(21), r.Image2Array()],
        [r.Scale(31), pptsn_reader.CenterCrop(20), r.Image2Array()],
        [r.Scale(31, False), pptsn_reader.CenterCrop(20, False), r.Image2Array()],
        [r.Image2Array(False), r.Scale(31, False, True, True, "cv2"), r.Image2Array()],
        [r.Scale(31, False, True), r.Image2Array()],
    ]
):
    results[f"clip {number}"] = r.Sequential([*steps, r.Normalization(MEAN, STD)])({**clip})["imgs"]
results["cthw"] = r.Image2Array(data_format="cthw")({**clip})["imgs"]
frames = r.Image2Array(False)({**clip})
results["in place"] = r.Normalization([120, 110, 100], [58, 57, 56], inplace=True)(frames)["imgs"]

scores = np.random.RandomState(0).randint(0, 9, 200)
results["auc"] = metric.auc((scores + np.arange(200) % 5 > 6).tolist(), (scores / 9).tolist())
with redirect_stderr(io.StringIO()) as shown:
    utils.show_latency([1.5, 2, 7, 4])
results["latency"] = shown.getvalue()
config = general_model_config_pb2.GeneralModelConfig()
text_format.Merge('fetch_var { name: "y" is_lod_tensor: true shape: -1 shape: 6 }', config)
config.feed_var.append(general_model_config_pb2.FeedVar(name="x", alias_name="a", feed_type=20))
results["config"] = [str(config), config.SerializeToString().hex()]
analyst = Analyst("profile.log")
results["trace"] = str(analyst.get_trace())
results["concurrency"] = str(analyst.get_op_analyst().concurrency_analysis("cards.yml"))

np.savez("results.npz", **results)
