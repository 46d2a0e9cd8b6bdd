"""OCR dictionaries, vocabularies and a detector's labels, as people write them."""

import numpy as np
import pytest
from tokenizers import Tokenizer, models

from examples.resnet50.client import sample_photograph
from npu_serving import readers
from npu_serving.readers.words import padded_encoder

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "good", "day", "##s"]


@pytest.fixture
def saved(tmp_path):
    def save(text, name="file.txt"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return save


def every_class(file, classes):
    """The text of a line that shows each class in turn."""
    reader = readers.OCRReader(char_dict_path=file)
    return reader.postprocess_ocrv2({"scores": np.eye(classes)[np.newaxis]})[0][0]


@pytest.mark.parametrize(
    "text",
    [
        *("山\n水\nx\n", "山 \n水\t\nx\u3000\n", "山\r\r\n水\r\r\nx"),
        *("\n山\n水\nx\n", "山\n\n水\n\nx\n\n", "山水x\n"),
    ],
)
def test_stray_white_space_shifts_no_character(saved, text):
    assert every_class(saved(text), 5) == "山水x "
    assert every_class(saved(text), 4) == "山水x"


@pytest.mark.parametrize(
    "entries", [[" ", "a", "b"], ["\u3000", "a", " "], ["a", "", "b"], ["<unk>", "ch", "\u2028"]]
)
def test_a_space_or_any_other_line_may_be_an_entry(saved, entries):
    assert every_class(saved("\n".join(entries) + "\n"), 5) == "".join(entries) + " "


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\nb\n", "has 2 entries, but the model's 5 classes need 3"),
        ("a\nb\nc\nd\ne\n", "has 5 entries"),
        ("char\na\nb\nc\n", "starts with 'char'"),
    ],
)
def test_a_dictionary_that_does_not_fit_the_model_is_refused(saved, text, message):
    with pytest.raises(ValueError, match=f"file.txt {message}"):
        every_class(saved(text), 5)


@pytest.mark.parametrize("scores", [{}, {"softmax_0.tmp_0": np.eye(4)}])
def test_the_first_pp_ocr_has_its_blank_last(saved, scores):
    name = "ctc_greedy_decoder_0.tmp_0"
    outputs = {name: np.array([[2], [0]]), f"{name}.lod": [0, 2], **scores}

    assert readers.OCRReader(char_dict_path=saved("a \nb \nc \n")).postprocess(outputs) == [["ca"]]


@pytest.mark.parametrize(
    "text",
    [
        "\r\r\n".join(WORDS),
        " \n".join(WORDS) + "\n\n",
        "\n".join(f"{word}\t{at}" for at, word in reversed(list(enumerate(WORDS)))),
        "\n".join([*WORDS, *(f"w{n}" for n in range(200)), "COVID"]),
    ],
    ids=["line ends", "spaces", "numbered", "an added capital"],
)
def test_a_vocabulary_gives_its_words_their_numbers(saved, text):
    assert padded_encoder(saved(text), 7)("Good days?")["ids"].tolist() == [2, 4, 5, 6, 1, 3, 0]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([word for word in WORDS if word != "[UNK]"], r"has no line \[UNK\]"),
        ([word for word in WORDS if word != "[SEP]"], r"has no line \[SEP\]"),
        (["token", *WORDS], "starts with 'token'"),
        (["", *WORDS], "starts with a blank line"),
        ([f"{word}\n" for word in WORDS], "a blank line after each word"),
        ([f"{word}\t7" for word in WORDS], "line 2: .* both have the number 7"),
        (["word\tid", *WORDS], "line 1: expected a word's number"),
    ],
)
def test_a_vocabulary_that_would_give_wrong_numbers_is_refused_at_once(saved, lines, message):
    file = saved("\n".join(lines))

    with pytest.raises(ValueError, match=message):
        padded_encoder(file, 8)
    with pytest.raises(ValueError, match=message):
        readers.ChineseBertReader({"vocab_file": file})


def test_the_tokenizers_config_says_whether_case_counts(saved):
    saved('{"do_lower_case": false}', "tokenizer_config.json")

    assert padded_encoder(saved("\n".join(WORDS)), 3)("Good")["ids"].tolist() == [2, 1, 3]


def test_a_special_token_in_a_text_stays_whole(saved):
    encode = padded_encoder(saved("\n".join([*WORDS, "[MASK]"])), 4)

    assert encode("good [MASK]")["ids"].tolist() == [2, 4, 7, 3]


def test_padding_is_the_tokenizers_own_token(saved):
    tokenizer = Tokenizer(models.WordLevel({"<s>": 0, "<pad>": 1, "day": 2}, "<s>"))
    encode = padded_encoder(saved(tokenizer.to_str(), "tokenizer.json"), 3)

    assert encode("day")["ids"].tolist() == [2, 1, 1]


def test_a_detected_class_with_no_label_names_the_file(saved, tmp_path):
    draw = readers.RCNNPostprocess(saved("car\nbus\n"), tmp_path)

    with pytest.raises(ValueError, match=r"file\.txt has 2 lines, but the model gave class 2"):
        draw({"image": sample_photograph(), "boxes": np.float32([[2, 0.9, 1, 1, 9, 9]])})
