"""Tests of tokenizer loading and tokenization."""

from itertools import chain

import pytest
import transformers

from cfdebias import InputError
from cfdebias.models.tokenization import load_tokenizer, tokenize_texts
from tests.helpers.data import build_demo_tokenizer, generate_nli_rows
from tests.helpers.models import TEXT_PAIRS


def test_load_tokenizer_reads_sentencepiece_model_or_names_missing_packages(tmp_path, monkeypatch):
    sentencepiece = pytest.importorskip("sentencepiece")
    model_path = tmp_path / "spm.model"
    with model_path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(premise for premise, _ in TEXT_PAIRS),
            model_writer=file,
            vocab_size=40,
            minloglevel=2,
        )
    transformers.DebertaV2Config().save_pretrained(tmp_path)
    text = TEXT_PAIRS[0][0]
    expected = sentencepiece.SentencePieceProcessor(str(model_path)).encode(text, out_type=str)
    assert load_tokenizer(str(tmp_path)).tokenize(text) == expected

    monkeypatch.setattr(transformers.utils, "is_sentencepiece_available", lambda: False)
    with pytest.raises(InputError, match="pip install sentencepiece protobuf"):
        load_tokenizer(str(tmp_path))


@pytest.mark.parametrize("configured_length", [None, 7])
def test_tokenize_texts_preserves_backend_truncation_and_padding(configured_length):
    tokenizer = build_demo_tokenizer()
    if configured_length:
        tokenizer.backend_tokenizer.enable_truncation(configured_length)
        tokenizer.backend_tokenizer.enable_padding(length=configured_length)
    initial_state = tokenizer.backend_tokenizer.to_str()
    assert tokenize_texts(tokenizer, TEXT_PAIRS, 9).lengths.max() == 9
    assert tokenizer.backend_tokenizer.to_str() == initial_state


def test_tokenize_texts_rejects_third_text():
    with pytest.raises(InputError, match="one text or two, and these rows have 3"):
        tokenize_texts(build_demo_tokenizer(), [("a", "b", "c")], 9)


@pytest.mark.parametrize("truncation_side", ["left", "right"])
@pytest.mark.parametrize("text_count", [1, 2])
def test_tokenize_texts_equals_tokenizer_call(text_count, truncation_side):
    tokenizer = build_demo_tokenizer()
    tokenizer.truncation_side = truncation_side
    rows = [(row["premise"], row["hypothesis"])[:text_count] for row in generate_nli_rows(30)]
    columns = map(list, zip(*rows, strict=True))
    expected = tokenizer(*columns, truncation=True, max_length=9)

    actual = tokenize_texts(tokenizer, rows, 9)

    assert actual.truncated_count > 0
    assert actual.ids.tolist() == list(chain.from_iterable(expected["input_ids"]))
    assert actual.segments.tolist() == list(chain.from_iterable(expected["token_type_ids"]))
