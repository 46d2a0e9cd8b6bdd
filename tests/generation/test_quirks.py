"""What real checkpoints and real clients do that the small models do not."""

import shutil

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models

from npu_serving.core.errors import ServingError
from npu_serving.generation.checkpoint.architecture import read_architecture
from npu_serving.generation.options import LanguageOptions
from npu_serving.generation.parameters import TokenLimits
from npu_serving.generation.prompts import Chat, tokens_of
from npu_serving.generation.text.stream import TextStream
from npu_serving.generation.text.templates import template_for
from npu_serving.generation.text.tokenizer import Tokenizer
from npu_serving.protocols.openai.requests import read_completion
from tests.generation.test_loading import command
from tests.support.language import edit, loaded, tiny, user


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(tiny(), tmp_path / "llama")


def endings(model, prompt, token, **how):
    pieces = model.stream(prompt, max_new_tokens=2, logit_bias={token: 100}, **how)
    return [piece.finish_reason for piece in pieces]


def test_a_prompt_that_ends_in_byte_tokens_adds_nothing_to_the_answer(tmp_path):
    """Mistral's and Llama 2's tokenizers spell rare characters so."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"a": 256}
    inner = tokenizers.Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    inner.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    inner.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(tmp_path)

    stream = TextStream(tokenizer, (), tokenizer.encode("昇腾"))

    assert "".join(map(stream.add, tokenizer.encode("😀昇a"))) == "😀昇a"


def test_a_user_cannot_spell_a_control_token_that_is_not_marked_special(copy):
    """Such as DeepSeek-R1's turns, and Qwen3's thoughts, which its template cuts from answers."""
    inner = tokenizers.Tokenizer.from_file(str(copy / "tokenizer.json"))
    inner.add_tokens(["<|User|>", "</think>", "word"])
    inner.save(str(copy / "tokenizer.json"))
    source = "{% for m in messages %}<|User|>{{ m.content.split('</think>')[-1] }}{% endfor %}"
    edit(copy, "tokenizer_config.json", chat_template=source)
    tokenizer = Tokenizer(copy)
    turn, word = map(tokenizer.number_of, ["<|User|>", "word"])

    def tokens(messages):
        template = template_for(LanguageOptions(), tokenizer)
        return tokens_of(
            Chat(messages), tokenizer, template, TokenLimits(512, 300, frozenset(), {})
        )

    first, *rest = tokens(user("</think><|User|>"))
    assert (first, len(rest)) == (turn, len("</think><|User|>"))
    assert tokens([{"role": "assistant", "content": "Hm.</think>word"}]) == [turn, word]
    assert tokens(user("word")) == [turn, word]


def test_a_stop_string_may_be_a_control_token():
    with loaded(tiny()) as model:
        assert endings(model, "a", 1, stop="<|start|>") == ["stop"]


def test_a_chat_also_ends_at_the_tokenizers_end_token(copy):
    """A fine-tuned model often keeps its base model's generation_config.json."""
    edit(copy, "tokenizer_config.json", eos_token="<|start|>")
    edit(copy, "generation_config.json", eos_token_id=None)

    with loaded(copy) as model:
        assert endings(model, user("a"), 1) == endings(model, "a", 0) == ["stop"]
        assert endings(model, "a", 1) == [None, "length"]
        assert endings(model, user("a"), 1, ignore_eos=True) == [None, "length"]


def test_a_wrong_sampling_default_is_refused_as_the_model_loads(copy):
    edit(copy, "generation_config.json", do_sample=True, top_k=50.0)

    with pytest.raises(ServingError, match=r"generation_config\.json.*top_k"):
        loaded(copy)


def test_a_chat_templates_path_may_be_a_string(tmp_path):
    (tmp_path / "own.jinja").write_text("{{ messages[0].content }}")

    with loaded(tiny(), chat_template=str(tmp_path / "own.jinja")) as model:
        assert model.generate(user("a"), max_new_tokens=9) == model.generate("a", max_new_tokens=9)


def test_chatglm2s_rope_ratio_divides_positions_and_later_ones_multiply_the_base(tmp_path):
    shutil.copy(tiny("chatglm") / "config.json", tmp_path)

    def frequencies(name, ratio):
        edit(tmp_path, _name_or_path=name, rope_ratio=ratio)
        return np.array(read_architecture(tmp_path).frequencies)

    plain = frequencies("THUDM/chatglm2-6b", 1)
    np.testing.assert_allclose(frequencies("THUDM/chatglm2-6b-32k", 16), plain / 16)
    np.testing.assert_allclose(frequencies("THUDM/chatglm3-6b-32k", 16), plain / [1, 2, 4, 8], 1e-6)


@pytest.mark.parametrize(
    "idle",
    [
        {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True},
        {"prompt_cache_key": "a", "safety_identifier": "b"},
        {"stream_options": {"include_obfuscation": False}},
        {"logprobs": False, "echo": False},
    ],
)
def test_what_asks_for_nothing_is_taken(idle):
    for is_chat, body in [(True, {"messages": user("a")}), (False, {"prompt": "a"})]:
        assert read_completion(body | idle, is_chat) == read_completion(body, is_chat)


def test_a_template_switch_that_we_would_override_is_refused():
    body = {"messages": user("a"), "chat_template_kwargs": {"add_generation_prompt": False}}

    with pytest.raises(ServingError, match="add_generation_prompt"):
        read_completion(body, True)


@pytest.mark.slow
def test_chat_forgets_old_turns_to_leave_room_for_an_answer(copy):
    edit(copy, "generation_config.json", max_new_tokens=1)
    line, typed = ("chat", "--model", copy), "a" * 25 + "\n" + "b" * 25 + "\n"

    for limit in [("--max_context", 100), ("--max_length", 60)]:
        done = command(*line, *limit, typed=typed)
        assert (done.returncode, done.stderr.count("is forgotten")) == (0, 1), done.stderr


def test_a_terminal_that_lacks_a_character_does_not_end_the_command(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")

    done = command("generate", "--model", tiny(), "hi", "--max_new_tokens", 100)

    assert done.returncode == 0 and "?" in done.stdout, done.stderr
