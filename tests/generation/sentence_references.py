"""Makes small embedding models, and writes down the vectors that sentence-transformers gives.

A script, so that torch never shares a process with Paddle: sentence_references.py embedders FOLDER,
or sentence_references.py published FOLDER MODEL...
"""

import json
import shutil
import string
import sys
from pathlib import Path

import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import pre_tokenizers

WIDTH = 16
TEXTS = [
    "A Cat sits on the mat.",
    " Café 昇腾\n",
    "[SEP] and <pad> and </s> are spelt out",
    "A long text, which is cut. " * 60 + "Here it ends.",
]
PROMPTS = {"query": "Query: ", "document": "a passage "}
EVERY_MODE = ("lasttoken", "weightedmean", "mean_sqrt_len_tokens", "mean", "max", "cls")


def save_encoder(folder, family):
    if family == "bert":
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_letters, *"é昇腾.,:"]
        words += [f"##{each}" for each in words[5:]]
        kind, more = transformers.BertTokenizer, {"do_lower_case": False}
    else:
        words = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
        words += sorted(pre_tokenizers.ByteLevel.alphabet())
        kind, more = transformers.RobertaTokenizer, {"merges": []}
    kind(vocab={word: at for at, word in enumerate(words)}, **more).save_pretrained(folder)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(words), num_hidden_layers=2, max_position_embeddings=66, **sizes
    )
    model = transformers.AutoModel.from_config(config)
    for key, values in model.named_parameters():
        values.normal_(1 if "LayerNorm.weight" in key else 0, 0.3)
    model.save_pretrained(folder)
    return str(folder)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def vectors_of(model):
    """By the name of the prompt. The empty name stands for none given."""
    loaded = SentenceTransformer(str(model), device="cpu")
    return {
        name: dict(zip(TEXTS, loaded.encode(TEXTS, name or None).tolist(), strict=True))
        for name in ("", "document")
    }


def embedders(root):
    torch.manual_seed(0)
    bert, roberta = (save_encoder(root / f"plain-{each}", each) for each in ("bert", "roberta"))
    pool, dense, nn = modules.Pooling, modules.Dense, torch.nn
    norm = modules.LayerNorm(8)
    for values in norm.parameters():
        values.normal_(1, 0.3)

    def save(name, encoder, *rest, length=None, **settings):
        first = modules.Transformer(encoder, max_seq_length=length)
        model = SentenceTransformer(modules=[first, *rest], device="cpu", **settings)
        model.save(str(root / name), create_model_card=False)
        return root / name

    save("every-mode", bert, pool(WIDTH, EVERY_MODE))
    prompted = {"prompts": PROMPTS, "default_prompt_name": "query"}
    save("prompt", bert, pool(WIDTH), modules.Normalize(), length=40, truncate_dim=8, **prompted)
    save("prompt-left-out", bert, pool(WIDTH, EVERY_MODE, include_prompt=False), **prompted)
    layers = [dense(WIDTH, 8, use_residual=True), norm, modules.Dropout(), modules.Normalize()]
    kinds = (nn.Identity, nn.GELU, nn.SiLU, nn.Sigmoid, nn.ReLU)
    layers += [dense(8, 8, kind is nn.GELU, kind(), use_residual=True) for kind in kinds]
    save("dense", bert, pool(WIDTH, "cls"), *layers)
    folder = save("roberta", roberta, pool(WIDTH), length=64)
    edit(folder / "tokenizer_config.json", add_prefix_space=True, truncation_side="left")
    folder = save("tokenizer-config", bert, pool(WIDTH))
    edit(folder / "tokenizer_config.json", do_lower_case=True, tokenize_chinese_chars=False)
    folder = shutil.copytree(root / "every-mode", root / "older-files")
    switches = {f"pooling_mode_{each}": True for each in ("lasttoken", "max_tokens", "cls_token")}
    (folder / "1_Pooling/config.json").write_text(
        json.dumps({"word_embedding_dimension": WIDTH, **switches})
    )
    (folder / "sentence_bert_config.json").write_text(
        '{"max_seq_length": 20, "do_lower_case": true}'
    )
    for file in root.glob("*/modules.json"):
        file.with_name("vectors.json").write_text(json.dumps(vectors_of(file.parent)))


def published(root, *models):
    (root / "vectors.json").write_text(json.dumps(list(map(vectors_of, models))))


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
