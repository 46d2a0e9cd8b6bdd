"""Exports PaddleDetection's own networks with seeded random weights. It runs on Paddle 2.6.

Arguments: an .npy file of normalised pictures, and the folder to fill. The settings are those of
PaddleDetection 2.6's smallest configs, with fewer classes and smaller pictures.
"""

import sys
from pathlib import Path

import numpy as np
import paddle
import yaml
from paddle.static import InputSpec
from ppdet.core import workspace
from ppdet.modeling import architectures  # noqa: F401 (It registers the networks.)

SIDE = 320
HEADS = ("yolo_output", "pred_", "head_cls", "head_reg", "conv_offset")
NMS = {"name": "MultiClassNMS", "nms_top_k": 1000, "keep_top_k": 100}
YOLO = {"yolo_head": "YOLOv3Head", "post_process": "BBoxPostProcess"}
DECODE = {"name": "YOLOBox", "conf_thresh": 0.005, "downsample_ratio": 32, "clip_bbox": True}
CONFIGS = {
    "yolov3": {
        "architecture": "YOLOv3",
        "YOLOv3": {"backbone": "MobileNet", "neck": "YOLOv3FPN", **YOLO},
        "MobileNet": {"scale": 1, "feature_maps": [4, 6, 13]},
        "BBoxPostProcess": {
            "decode": DECODE,
            "nms": {**NMS, "score_threshold": 0.01, "nms_threshold": 0.45},
        },
    },
    "ppyolo": {
        "architecture": "YOLOv3",
        "YOLOv3": {"backbone": "ResNet", "neck": "PPYOLOFPN", **YOLO},
        "ResNet": {"depth": 18, "variant": "d", "return_idx": [2, 3], "freeze_norm": False},
        "PPYOLOFPN": {"drop_block": True, "conv_block_num": 0},
        "YOLOv3Head": {
            "anchor_masks": [[3, 4, 5], [0, 1, 2]],
            "anchors": [[10, 14], [23, 27], [37, 58], [81, 82], [135, 169], [344, 319]],
        },
        "BBoxPostProcess": {
            "decode": {**DECODE, "conf_thresh": 0.01, "scale_x_y": 1.05},
            "nms": {
                "name": "MatrixNMS",
                "keep_top_k": 100,
                "nms_top_k": -1,
                "background_label": -1,
                "score_threshold": 0.01,
                "post_threshold": 0.01,
            },
        },
    },
    "ppyoloe_plus": {
        "architecture": "YOLOv3",
        "depth_mult": 0.33,
        "width_mult": 0.5,
        "YOLOv3": {
            "backbone": "CSPResNet",
            "neck": "CustomCSPPAN",
            "yolo_head": "PPYOLOEHead",
            "post_process": None,
        },
        "CSPResNet": {"return_idx": [1, 2, 3], "use_large_stem": True, "use_alpha": True},
        "CustomCSPPAN": {"out_channels": [768, 384, 192], "act": "swish", "spp": True},
        "PPYOLOEHead": {
            "static_assigner": {"name": "ATSSAssigner"},
            "assigner": {"name": "TaskAlignedAssigner"},
            "nms": {**NMS, "keep_top_k": 300, "score_threshold": 0.01, "nms_threshold": 0.7},
        },
    },
    "picodet": {
        "architecture": "PicoDet",
        "PicoDet": {"backbone": "LCNet", "neck": "LCPAN", "head": "PicoHeadV2"},
        "LCNet": {"scale": 0.75, "feature_maps": [3, 4, 5]},
        "LCPAN": {"out_channels": 96, "use_depthwise": True, "num_features": 4},
        "PicoHeadV2": {
            "conv_feat": {
                "name": "PicoFeat",
                "feat_in": 96,
                "feat_out": 96,
                "num_convs": 2,
                "num_fpn_stride": 4,
                "norm_type": "bn",
                "share_cls_reg": True,
                "use_se": True,
            },
            "fpn_stride": [8, 16, 32, 64],
            "feat_in_chan": 96,
            "reg_max": 7,
            "cell_offset": 0.5,
            "static_assigner": {"name": "ATSSAssigner"},
            "assigner": {"name": "TaskAlignedAssigner"},
            "loss_class": {"name": "VarifocalLoss"},
            "loss_bbox": {"name": "GIoULoss"},
            "loss_dfl": {"name": "DistributionFocalLoss"},
            "nms": {**NMS, "score_threshold": 0.025, "nms_threshold": 0.6},
        },
    },
}
# What sets the larger PP-YOLO models apart, on the small backbone.
CONFIGS["ppyolo_dcn"] = {
    **CONFIGS["ppyolo"],
    "ResNet": {**CONFIGS["ppyolo"]["ResNet"], "dcn_v2_stages": [3]},
    "PPYOLOFPN": {"coord_conv": True, "drop_block": True, "spp": True, "conv_block_num": 0},
    "YOLOv3Head": {**CONFIGS["ppyolo"]["YOLOv3Head"], "iou_aware": True, "iou_aware_factor": 0.4},
}


def export(config_file, pictures, prefix):
    paddle.seed(0)
    config = workspace.load_config(str(config_file))
    model = workspace.create(config.architecture)
    model.eval()
    _set_weights(model, pictures)
    for layer in model.sublayers():
        if hasattr(layer, "convert_to_deploy"):
            layer.convert_to_deploy()
    sizes = {"image": [3, *pictures.shape[2:]], "im_shape": [2], "scale_factor": [2]}
    specs = {name: InputSpec([None, *size], name=name) for name, size in sizes.items()}
    static = paddle.jit.to_static(model, input_spec=[specs], full_graph=True)
    paddle.jit.save(static, str(prefix), input_spec=[_without_unread(specs, static)])


def _set_weights(model, pictures):
    """Gives each layer outputs of a sensible size on the pictures, as training would."""
    random = np.random.default_rng(0)

    def normalise(layer, inputs):
        axes = [0, 2, 3]
        layer._mean.set_value(inputs[0].mean(axes))
        layer._variance.set_value(inputs[0].var(axes) + 0.1 * inputs[0].var())
        # Units that are mostly active keep a deep random network from magnifying rounding.
        layer.weight.set_value(paddle.full_like(layer.weight, 0.5))
        layer.bias.set_value(paddle.full_like(layer.bias, 0.75))

    def spread(layer, inputs):
        layer.weight.set_value(random.normal(size=layer.weight.shape).astype("float32"))
        results = paddle.nn.functional.conv2d(inputs[0], layer.weight, padding="same")
        scale = 0.6 / results.std([0, 2, 3])
        layer.weight.set_value(layer.weight * scale.reshape([-1, 1, 1, 1]))
        layer.bias.set_value(-results.mean([0, 2, 3]) * scale - 1.5)

    hooks = []
    for name, layer in model.named_sublayers():
        if hasattr(layer, "_variance"):
            hooks.append(layer.register_forward_pre_hook(normalise))
        elif isinstance(layer, paddle.nn.Conv2D) and any(word in name for word in HEADS):
            hooks.append(layer.register_forward_pre_hook(spread))
    sizes = paddle.to_tensor([pictures.shape[2:]] * len(pictures), "float32")
    with paddle.no_grad():
        model({"image": paddle.to_tensor(pictures), "im_shape": sizes, "scale_factor": sizes / 320})
    for hook in hooks:
        hook.remove()


def _without_unread(specs, static):
    """PaddleDetection's exports leave out an input that the network does not read."""
    operators = static.forward.main_program.global_block().ops
    read = {name for operator in operators for name in operator.input_arg_names}
    return {name: spec for name, spec in specs.items() if name in read}


if __name__ == "__main__":
    pictures_file, folder = map(Path, sys.argv[1:])
    defaults = {name: part.copy() for name, part in workspace.global_config.items()}
    for name, settings in CONFIGS.items():
        workspace.global_config.clear()
        workspace.global_config.update({name: part.copy() for name, part in defaults.items()})
        path = folder / f"{name}.yml"
        path.write_text(yaml.safe_dump({"num_classes": 8, "eval_size": [SIDE, SIDE], **settings}))
        export(path, np.load(pictures_file), folder / name / "model")
