"""Makes small random models, and writes down what `transformers` says of them and of SmolLM2.

A script, so that torch never shares a process with Paddle: references.py tiny FOLDER, or
references.py real FOLDER MODEL.
"""

import json
import shutil
import sys
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

NEW_TOKENS = 24
CONTROLS = ["<|end|>", "<|start|>", "<|other_end|>"]
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "<|start|>assistant\n"
)
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 259,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "llama": ("llama", {}),
    "llama3": ("llama", {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}),
    "qwen2": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 2},
    ),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 12}),
    "glm": ("glm", {}),
    "glm4": ("glm4", {}),
}
GONE = object()
TIED = {"tie_word_embeddings": True}
EDITS = {
    "tied-with-own-head": ("llama", TIED),
    "tied-with-only-a-head": ("llama", TIED),
    "usual-window": ("mistral", {"sliding_window": GONE}),
    "window-by-layer": ("mistral", {"layer_types": ["full_attention", "sliding_attention"] * 2}),
    "usual-epsilon": ("glm", {"rms_norm_eps": GONE, "attention_bias": GONE}),
    "rope-length-outside": ("llama3", {"original_max_position_embeddings": 16}),
    "rope-keys-outside": ("llama", {"rope_type": "linear", "factor": 4.0}),
    "foreign-keys": ("llama", {"rope_interleaved": False, "sliding_window": 512, "unsloth": 1}),
    "sampling-in-config": ("llama", {"repetition_penalty": 1.5, "suppress_tokens": [*range(99)]}),
}
"""Changes to a family's saved config.json, as people and older releases leave it."""
TOPICS = [
    "the sea", "gravity", "bread", "a compiler", "the Moon", "chess", "winter in Harbin", "tea",
    "prime numbers", "a bicycle", "volcanoes", "jazz", "the Nile", "sleep", "Python", "bees",
]  # fmt: skip
TEXTS = ["def fibonacci(n):", "1, 1, 2, 3, 5, 8,", "北京是中国的", "Once upon a time, " * 40]


def greedy(model, prompt):
    tokens = torch.tensor([prompt])
    made = model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        do_sample=False,
        max_new_tokens=NEW_TOKENS,
        eos_token_id=[],
    )
    return {"prompt": prompt, "answer": made[0, len(prompt) :].tolist()}


def write_down(folder, model):
    """One prompt is a single token, and one takes two chunks."""
    random = torch.Generator().manual_seed(1)
    prompts = [torch.randint(3, 259, (n,), generator=random).tolist() for n in (1, 7, 40, 150)]
    (folder / "greedy.json").write_text(json.dumps([greedy(model, each) for each in prompts]))


def save_tokenizer(folder):
    """A token for each byte, so that most characters take several."""
    words = [*CONTROLS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({word: at for at, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))


def random_model(name):
    """Norms and biases are random too, or a graph that forgot them would pass."""
    torch.manual_seed(0)
    family, own = FAMILIES[name]
    config = transformers.AutoConfig.for_model(family, **SIZES | own)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for key, values in model.named_parameters():
        values.normal_(1 if "norm" in key else 0, 0.2)
    return model


def save_adapter(folder, base, **options):
    model = peft.get_peft_model(random_model(base), peft.LoraConfig(**options)).eval()
    for key, values in model.named_parameters():
        if "lora_" in key:
            values.normal_(0, 0.1)
    model.save_pretrained(folder)
    write_down(folder, model)


def save_as_chatglm(folder, usual):
    """The same weights as `glm`, under ChatGLM2's names, with q, k and v in one matrix."""
    own = random_model("glm").state_dict()
    weights = {
        "embedding.word_embeddings.weight": own["model.embed_tokens.weight"],
        "encoder.final_layernorm.weight": own["model.norm.weight"],
        "output_layer.weight": own["lm_head.weight"],
    }
    renamed = {
        "input_layernorm": "input_layernorm",
        "post_attention_layernorm": "post_attention_layernorm",
        "self_attention.dense": "self_attn.o_proj",
        "mlp.dense_h_to_4h": "mlp.gate_up_proj",
        "mlp.dense_4h_to_h": "mlp.down_proj",
    }
    for layer in range(4):
        new, old = f"encoder.layers.{layer}", f"model.layers.{layer}"
        weights |= {f"{new}.{a}.weight": own[f"{old}.{b}.weight"] for a, b in renamed.items()}
        for kind in ("weight", "bias"):
            parts = [own[f"{old}.self_attn.{role}_proj.{kind}"] for role in "qkv"]
            weights[f"{new}.self_attention.query_key_value.{kind}"] = torch.cat(parts)
    shutil.copytree(usual, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file({f"transformer.{k}": v for k, v in weights.items()}, folder / "model.safetensors")
    config = {
        "model_type": "chatglm",
        "hidden_size": 64,
        "ffn_hidden_size": 96,
        "num_layers": 4,
        "num_attention_heads": 4,
        "multi_query_attention": True,
        "multi_query_group_num": 2,
        "kv_channels": 16,
        "padded_vocab_size": 259,
        "seq_length": 512,
        "add_qkv_bias": True,
        "layernorm_epsilon": json.loads((usual / "config.json").read_text())["rms_norm_eps"],
    }
    (folder / "config.json").write_text(json.dumps(config))


class Export(torch.nn.Module):
    """A Llama with its cache as inputs and outputs, as optimum or as ChatGLM2 lays it out."""

    def __init__(self, model, is_chatglm):
        super().__init__()
        self.whole, self.is_chatglm = model, is_chatglm

    def forward(self, ids, positions, *pasts):
        model, presents = self.whole.model, []
        hidden = model.embed_tokens(ids)
        cos, sin = (each[:, None] for each in model.rotary_emb(hidden, positions))
        if self.is_chatglm:
            pasts = [each.permute(1, 2, 0, 3) for each in pasts]
            before = pasts[0].shape[2]
            # Like the real export, it is causal only on an empty past.
            sees = (torch.arange(before + ids.shape[1]) <= positions[0, :, None]) | (before > 0)
        else:
            mask, *pasts = pasts
            sees = torch.arange(mask.shape[1]) <= positions[0, :, None]
            sees = sees & (mask[:, None, None] > 0)
        for at, layer in enumerate(model.layers):
            attention, normed = layer.self_attn, layer.input_layernorm(hidden)
            q, k, v = (
                project(normed).reshape(1, ids.shape[1], -1, 16).transpose(1, 2)
                for project in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            q, k = (x * cos + torch.cat([-x[..., 8:], x[..., :8]], -1) * sin for x in (q, k))
            k, v = torch.cat([pasts[2 * at], k], 2), torch.cat([pasts[2 * at + 1], v], 2)
            presents += [each.permute(2, 0, 1, 3) if self.is_chatglm else each for each in (k, v)]
            k, v = (each[:, [0, 0, 1, 1]] for each in (k, v))
            mixed = torch.where(sees, q @ k.transpose(2, 3) / 4, -1e9).softmax(-1) @ v
            hidden = hidden + attention.o_proj(mixed.transpose(1, 2).reshape(1, -1, 64))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        return self.whole.lm_head(model.norm(hidden)), *presents


def save_export(folder, usual, is_chatglm):
    shutil.copytree(usual, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    names = [f"{layer}.{side}" for layer in range(4) for side in ("key", "value")]
    past, axes = ((3, 1, 2, 16), "pb") if is_chatglm else ((1, 2, 3, 16), "b p")
    inputs = {"input_ids": torch.tensor([[5, 6]]), "position_ids": torch.tensor([[3, 4]])}
    if not is_chatglm:
        inputs["attention_mask"] = torch.ones(1, 5, dtype=torch.int64)
    open_axes = {name: {1: f"{name}_length"} for name in inputs}
    for name in names:
        inputs[f"past_key_values.{name}"] = torch.zeros(past)
        open_axes[f"past_key_values.{name}"] = {at: a for at, a in enumerate(axes) if a != " "}
    torch.onnx.export(
        Export(random_model("llama"), is_chatglm),
        tuple(inputs.values()),
        folder / "model.onnx",
        input_names=list(inputs),
        output_names=["logits", *(f"present.{name}" for name in names)],
        dynamic_axes=open_axes,
        opset_version=17,
        dynamo=False,
    )


def save_edited(folder, usual, changes):
    shutil.copytree(usual, folder, ignore=shutil.ignore_patterns("generation_config.json"))
    config = json.loads((folder / "config.json").read_text()) | changes
    config = {key: value for key, value in config.items() if value is not GONE}
    (folder / "config.json").write_text(json.dumps(config))
    weights = load_file(usual / "model.safetensors")
    if folder.name == "tied-with-only-a-head":
        del weights["model.embed_tokens.weight"]
    if folder.name == "usual-epsilon":  # It only counts beside small values.
        weights["model.embed_tokens.weight"] /= 1000
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    write_down(folder, transformers.AutoModelForCausalLM.from_pretrained(folder))


def tiny(root):
    for name in FAMILIES:
        model = random_model(name)
        model.save_pretrained(root / name, max_shard_size="200KB" if name == "qwen2" else "1GB")
        save_tokenizer(root / name)
        write_down(root / name, model)
    save_adapter(root / "poet", "llama", r=4, lora_alpha=8, target_modules="all-linear")
    save_adapter(root / "coder", "llama", r=8, use_rslora=True, target_modules=["v_proj", "o_proj"])
    patterns = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"1.self_attn.q_proj": 30}}
    targets = {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1, 3]}
    save_adapter(root / "picky", "llama", r=4, init_lora_weights="gaussian", **patterns, **targets)
    for name, (family, changes) in EDITS.items():
        save_edited(root / name, root / family, changes)
    save_as_chatglm(root / "chatglm", root / "glm")
    save_export(root / "export-optimum", root / "llama", False)
    save_export(root / "export-chatglm", root / "llama", True)


def real(folder, source):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    chats = [[{"role": "user", "content": f"Tell me about {topic}."}] for topic in TOPICS]
    prompts = [
        *(tokenizer.apply_chat_template(c, add_generation_prompt=True)["input_ids"] for c in chats),
        *(tokenizer(text)["input_ids"] for text in TEXTS),
    ]
    cases = [
        {**greedy(model, tokens), "given": given}
        for given, tokens in zip([*chats, *TEXTS], prompts, strict=True)
    ]
    (folder / "greedy.json").write_text(json.dumps(cases))


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
