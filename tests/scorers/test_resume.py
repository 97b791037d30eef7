"""Caching a model's outputs: what is reused, and what invalidates a cache."""

import json
import sys

import numpy as np
import pytest

from cfdebias import InputError, audit
from cfdebias.cli import main
from tests.helpers.logged_model import (
    LABELS,
    MODEL_SOURCE,
    TEXTS,
    compute_positive_prob,
    enter_model_directory,
    read_positive_probs,
    run_with_logged_model,
    score_texts,
)

PREDICT_COMMAND = "predict rows.csv -o out.csv"
CACHED_PREDICT_COMMAND = f"{PREDICT_COMMAND} --cache cache.jsonl"
EXPECTED_PROBS = list(map(compute_positive_prob, TEXTS))


@pytest.fixture(autouse=True)
def model_directory(tmp_path, monkeypatch):
    enter_model_directory(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("failure", "command"),
    [
        ("raise", CACHED_PREDICT_COMMAND),
        ("kill", CACHED_PREDICT_COMMAND),
        ("raise", PREDICT_COMMAND),
    ],
)
def test_predict_resumes_after_failure_at_text_1900_of_2000(failure, command, resume_directory):
    assert run_with_logged_model(command, failure)[0] != 0
    exit_status, batches = run_with_logged_model(command)
    assert exit_status == 0
    assert 100 <= sum(map(len, batches)) <= 164
    np.testing.assert_allclose(read_positive_probs(), EXPECTED_PROBS, atol=1e-4)
    assert not list(resume_directory.glob("*"))


def test_cache_serves_later_commands_and_stores_no_text(tmp_path):
    _, batches = run_with_logged_model(CACHED_PREDICT_COMMAND)
    assert max(map(len, batches)) == 64
    fit_command = "fit rows.csv --shortcuts auto -o d.json --cache cache.jsonl"
    assert run_with_logged_model(fit_command) == (0, [])
    assert "review" not in (tmp_path / "cache.jsonl").read_text().lower()


def test_resume_cache_is_not_reused_after_command_finishes():
    for _ in range(2):
        _, batches = run_with_logged_model(PREDICT_COMMAND)
        assert sum(map(len, batches)) == 2000


def test_cache_is_invalidated_by_edited_code(tmp_path):
    run_with_logged_model(CACHED_PREDICT_COMMAND)
    (tmp_path / "user_model.py").write_text(MODEL_SOURCE.replace('"good"', '"was bad"'))
    run_with_logged_model(CACHED_PREDICT_COMMAND)
    np.testing.assert_allclose(1 - read_positive_probs(), EXPECTED_PROBS, atol=1e-4)


def test_resume_cache_is_invalidated_by_changed_data_file(tmp_path):
    run_with_logged_model(PREDICT_COMMAND, failure="raise")
    (tmp_path / "confidence.txt").write_text("0.7")
    run_with_logged_model(PREDICT_COMMAND)
    assert set(read_positive_probs().round(3)) == {0.3, 0.7}


def test_cache_is_keyed_by_content_of_data_file(tmp_path):
    run_with_logged_model(CACHED_PREDICT_COMMAND)
    (tmp_path / "confidence.txt").write_text("0.7")
    run_with_logged_model(CACHED_PREDICT_COMMAND)
    assert set(read_positive_probs().round(3)) == {0.3, 0.7}
    (tmp_path / "confidence.txt").write_text("0.9")
    assert run_with_logged_model(CACHED_PREDICT_COMMAND) == (0, [])


def test_cache_is_invalidated_by_namespace_package_and_untracked_weights_file(tmp_path):
    (tmp_path / "support").mkdir()
    # The source only names w.ftz, as it would for a library that opens the file in native code.
    source = MODEL_SOURCE.replace("WORD in text", "has_word(text)")
    (tmp_path / "user_model.py").write_text(source + "from support.words import has_word\n'w.ftz'")
    for word, weights, expects_calls in [
        ("good", "1", True),
        ("was", "1", True),
        ("was", "2", True),
        ("was", "2", False),
    ]:
        (tmp_path / "support/words.py").write_text(f"def has_word(text): return {word!r} in text")
        (tmp_path / "w.ftz").write_text(weights)
        _, batches = run_with_logged_model(CACHED_PREDICT_COMMAND)
        assert bool(batches) == expects_calls
        del sys.modules["support"], sys.modules["support.words"]


def test_cache_separates_functions_with_equal_code(tmp_path, capsys):
    (tmp_path / "two_models.py").write_text(
        "from operator import methodcaller\n"
        "def build_model(predicate):\n"
        "    return lambda texts: ['pos' if predicate(text) else 'neg' for text in texts]\n"
        "old, new = (build_model(methodcaller('startswith', f'Review {i} ')) for i in (1, 2))"
    )
    main(["compare", "rows.csv", "two_models:old", "two_models:new", "--json"])
    assert json.loads(capsys.readouterr().out)["changed"] == 2


def test_cache_rejects_unrelated_file_without_modifying_it(tmp_path, capsys):
    assert run_with_logged_model("predict rows.csv --cache confidence.txt") == (1, [])
    assert "confidence.txt is not a cfdebias cache file" in capsys.readouterr().err
    assert (tmp_path / "confidence.txt").read_text() == "0.9"


def test_cache_loses_only_the_batch_of_a_truncated_line(tmp_path):
    run_with_logged_model(CACHED_PREDICT_COMMAND)
    cache_path = tmp_path / "cache.jsonl"
    cache_path.write_bytes(cache_path.read_bytes()[:-30])
    assert run_with_logged_model(CACHED_PREDICT_COMMAND)[1] == [TEXTS[-16:]]
    assert run_with_logged_model(CACHED_PREDICT_COMMAND)[1] == []


def test_cache_ignores_call_log_of_closure_but_tracks_its_weights():
    received_texts = []
    weights = {"good": 0.9}

    def classify_texts(texts):
        received_texts.extend(texts)
        probs = [weights["good"] if "good" in text else 0.1 for text in texts]
        return [{"neg": 1 - prob, "pos": prob} for prob in probs]

    for _ in range(2):
        score_texts(classify_texts, cache="cache.jsonl")
    assert received_texts == TEXTS[:150]
    weights["good"] = 0.6
    assert score_texts(classify_texts, cache="cache.jsonl").max() == pytest.approx(0.6)


def test_cache_does_not_store_invalid_output(monkeypatch):
    def classify_texts(texts):
        import os

        failing_text = os.environ.get("FAILING_TEXT")
        return [
            {"neg": 1 - prob, "pos": None if text == failing_text else prob}
            for text, prob in zip(texts, map(compute_positive_prob, texts), strict=True)
        ]

    monkeypatch.setenv("FAILING_TEXT", TEXTS[100])
    with pytest.raises(InputError, match="row 101"):
        score_texts(classify_texts, cache="cache.jsonl")
    monkeypatch.delenv("FAILING_TEXT")
    assert score_texts(classify_texts, cache="cache.jsonl")[100] == pytest.approx(0.9)


def test_cache_does_not_store_missing_predictions():
    received_texts = []

    def classify_texts(texts):
        received_texts.extend(texts)
        return [None if text.endswith("!!") else LABELS[TEXTS.index(text)] for text in texts]

    unpredicted_texts = [text for text in TEXTS[:150] if text.endswith("!!")]
    for _ in range(2):
        probs = score_texts(classify_texts, cache="cache.jsonl")
    assert np.isnan(probs).sum() == len(unpredicted_texts)
    assert received_texts[150:] == unpredicted_texts
    rows = [{"text": TEXTS[i], "label": LABELS[i]} for i in range(150)]
    summary = audit(rows, model=classify_texts).attrs
    assert (summary["unanswered"], summary["accuracy"]) == (len(unpredicted_texts), 100)
