"""The ways to bring a model, and what is said of one that cannot be served."""

import json
import shutil
import subprocess
import sys

import openai
import pytest

from npu_serving.core.errors import ServingError
from tests.support.language import (
    SMOLLM,
    cases_of,
    client_of,
    downloaded,
    edit,
    loaded,
    served_tokens,
    spelt,
    tiny,
    tokens_from,
    user,
)
from tests.support.paths import CACHE
from tests.support.server import failed_start, serving
from tests.support.triton import Client, Repository, row


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(tiny(), tmp_path / "llama")


def command(*words, typed=""):
    flags = ["--cache_dir", CACHE / "served", "--thread", 1]
    line = [sys.executable, "-m", "npu_serving", *map(str, [*words, *flags])]
    return subprocess.run(line, input=typed, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel.*qwen3"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ({"rope_parameters": {"rope_theta": float("nan")}}, "rope_theta must be a positive"),
        ({"hidden_size": 128}, r"is \[64\], but the model's config makes it \[128\]"),
        ({"num_hidden_layers": 5}, "lack model.layers.4"),
        ({"quantization_config": {"bits": 4}}, "already quantised"),
    ],
)
def test_a_config_that_we_cannot_follow_is_refused_by_name(copy, changes, words):
    edit(copy, **changes)

    with pytest.raises(ServingError, match=words):
        loaded(copy)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tensor_model_parallel_size": 4}, "the sizes that do: 1, 2$"),
        ({"pipeline_model_parallel_size": 3}, "the sizes that do: 1, 2, 4$"),
        ({"max_context": 600}, "trained for 512"),
        ({"dialogue_template": "{assistant}"}, "needs {user}"),
        ({"max_streams": 0}, "max_streams"),
        ({"tensor_model_parallel_size": 0}, "tensor_model_parallel_size"),
    ],
)
def test_an_option_that_does_not_suit_the_model_is_refused(options, words):
    with pytest.raises(ServingError, match=words):
        loaded(tiny(), **options)


@pytest.mark.parametrize(
    ("gone", "instead", "words"),
    [
        ("model.safetensors", {"pytorch_model.bin": "x"}, "pickled weights"),
        ("model.safetensors", {"latest_checkpointed_iteration.txt": "1"}, "Megatron"),
        ("model.safetensors", {"model.safetensors": "version https://git-lfs.github.com/"}, "LFS"),
        ("model.safetensors", {"model.safetensors": "\x08\0\0\0\0\0\0\0{"}, "damaged"),
        ("tokenizer.json", {"tokenizer.model": "x"}, "SentencePiece"),
    ],
)
def test_files_that_we_cannot_read_stop_the_server_with_one_line(copy, gone, instead, words):
    (copy / gone).unlink()
    for name, text in instead.items():
        (copy / name).write_text(text)

    assert words in failed_start("--model", copy)


def test_files_saved_on_windows_and_a_tokenizer_from_elsewhere_work(copy, tmp_path):
    for path in copy.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    (tmp_path / "words").mkdir()
    for path in copy.glob("tokenizer*"):
        path.rename(tmp_path / "words" / path.name)

    with (
        loaded(copy, tokenizer_name_or_path=str(tmp_path / "words")) as moved,
        loaded(tiny()) as own,
    ):
        assert tokens_from(moved, user("Hi")) == tokens_from(own, user("Hi"))


def test_a_template_cannot_leave_its_sandbox(copy):
    edit(copy, "tokenizer_config.json", chat_template="{{ messages.__class__.__mro__ }}")

    with loaded(copy) as model, pytest.raises(ServingError, match="unsafe"):
        model.generate(user("Hi"))


def test_a_dialogue_template_stands_in_for_the_models_own():
    templates = {
        "system_template": "[{system}]",
        "dialogue_template": "{round}?{user}!{assistant};",
    }
    said = zip(["system", "user", "assistant", "user"], ["Be", "a{round}", "b", "c"], strict=True)
    messages = [{"role": role, "content": text} for role, text in said]

    with loaded(tiny(), **templates) as model:
        assert tokens_from(model, messages) == tokens_from(model, "[Be]1?a{round}!b;2?c!")


def test_a_repository_serves_language_models_beside_others(tmp_path):
    repository = Repository(tmp_path)
    repository.scale("double")
    folder = repository.copy("llama", tiny())
    shutil.copytree(tiny("poet"), folder / "adapters/poet")
    repository.copy("export", tiny("export-optimum"))
    named = f'parameters {{ key: "model" value {{ string_value: "{tiny("qwen3")}" }} }}'
    repository.add("qwen3", f'backend: "llm" {named}')

    with repository.serving("--model-control-mode=explicit", "--load-model=*") as server:
        client, triton = client_of(server), Client(server, "grpc")
        for name, like in [("llama",) * 2, ("poet",) * 2, ("export", "llama"), ("qwen3",) * 2]:
            case = cases_of(tiny(like))[1]
            assert served_tokens(client, name, case["prompt"]) == spelt(tiny(), case["answer"])
        assert triton.run("double", {"x": row(1)})["y"][0, 0] == 2
        with pytest.raises(openai.BadRequestError, match="does not generate text"):
            served_tokens(client, "double", "x")
        triton.unload_model("qwen3")
        assert "qwen3" not in [each.id for each in client.models.list()]


def test_generate_prints_the_text_or_its_figures():
    with loaded(tiny()) as model:
        expected = model.generate("Hi", max_new_tokens=9, ignore_eos=True)
    line = ("generate", "--model", tiny(), "Hi", "--max_new_tokens", 9)

    report = json.loads(command(*line, "--bench", "--json").stdout)

    assert (report["text"], report["new_tokens"], report["devices"]) == (expected, 9, ["cpu"])
    assert min(report["time_to_first_token_ms"], report["tokens_per_second"]) > 0
    assert report["memory_mb"]["cpu"] > 0
    wrong = command(*line, "--temperature", 7)
    assert wrong.returncode and "from 0 to 2" in wrong.stderr and "Traceback" not in wrong.stderr


@pytest.mark.slow
def test_chat_remembers_earlier_turns():
    downloaded(SMOLLM)
    typed = "My name is Ada. Say hello.\nWhat is my name?\n/exit\nNot read.\n"

    done = command("chat", "--model", SMOLLM, "--max_new_tokens", 16, typed=typed)

    assert done.returncode == 0, done.stderr
    assert "Ada" in done.stdout.splitlines()[-1]


@pytest.mark.slow
def test_smollm_chats_through_the_openai_client_and_streams_whole_characters():
    downloaded(SMOLLM)
    with serving("--model", SMOLLM) as server, client_of(server) as client:
        how = {"model": SMOLLM, "temperature": 0, "max_tokens": 30}
        reply = client.chat.completions.create(
            messages=user("What is the capital of France?"), **how
        )
        chunks = client.completions.create(prompt="昇腾😀 " * 6, stream=True, **how)
        pieces = [each.choices[0].text for each in chunks]

    assert "Paris" in reply.choices[0].message.content
    assert "昇腾😀" in "".join(pieces) and "\ufffd" not in "".join(pieces)
