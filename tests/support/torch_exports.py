"""Small ResNet, BERT and ViT models with random weights, as PyTorch exports them by default."""

import hashlib
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np

from tests.support.stock_env.once import built_once

MODELS, EXPORTERS = ("resnet", "bert", "vit"), ("dynamo", "torchscript")


def exported(model, exporter):
    """The ONNX file, inputs for it, and PyTorch's own `y` for them."""
    versions = [metadata.version(name) for name in ("torch", "transformers", "onnxscript")]
    recipe = hashlib.sha256(Path(__file__).read_bytes() + repr(versions).encode()).hexdigest()[:8]

    def build(folder):
        subprocess.run([sys.executable, "-m", __name__, folder], check=True)

    folder = built_once(f"real/torch-exports-{recipe}", build)
    inputs = dict(np.load(folder / f"{model}.npz"))
    return folder / f"{model}-{exporter}" / "model.onnx", inputs, inputs.pop("y")


def _export_all(folder):
    import torch
    import transformers as hf

    class Logits(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, first, attention_mask=None):
            return self.model(
                *(each for each in (first, attention_mask) if each is not None)
            ).logits

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 2, "num_labels": 5, "initializer_range": 0.2}
    picture = {"image": torch.randn(3, 3, 32, 32)}
    mask = (torch.arange(20) < torch.tensor([[20], [7], [12]])).long()
    resnet = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=5)
    cases = {
        "resnet": (hf.ResNetForImageClassification(resnet), picture),
        "vit": (
            hf.ViTForImageClassification(hf.ViTConfig(image_size=32, patch_size=8, **sizes)),
            picture,
        ),
        "bert": (
            hf.BertForSequenceClassification(hf.BertConfig(vocab_size=6000, **sizes)),
            {"input_ids": torch.randint(1, 6000, (3, 20)), "attention_mask": mask},
        ),
    }
    for name, (model, inputs) in cases.items():
        network, arguments = Logits(model).eval(), tuple(inputs.values())
        np.savez(folder / name, **inputs, y=network(*arguments).detach())
        axes = {0: "batch", 1: "length"} if name == "bert" else {0: "batch"}
        options = {
            "dynamo": {"dynamic_shapes": [axes] * len(inputs)},
            "torchscript": {"dynamo": False, "dynamic_axes": dict.fromkeys(inputs, axes)},
        }
        for exporter, own in options.items():
            path = folder / f"{name}-{exporter}" / "model.onnx"
            path.parent.mkdir()
            names = {"input_names": list(inputs), "output_names": ["y"]}
            torch.onnx.export(network, arguments, path, **names, **own)


if __name__ == "__main__":
    _export_all(Path(sys.argv[1]))
