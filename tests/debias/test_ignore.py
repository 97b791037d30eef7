"""`fit --ignore`: a debiaser that edits cues out of each row before the model scores it."""

import json
import sys
from pathlib import Path
from random import Random

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline

from cfdebias import Debiaser, InputError
from cfdebias.core.errors import WorseError
from cfdebias.core.scorer import Scorer
from cfdebias.debias.scorer import DebiasedScorer
from cfdebias.scorers.saved_debiaser import resolve_debiaser_state
from tests.helpers.debiasing import run_command

WORDS_BY_LABEL = {
    "bad": ["dull", "weak", "slow", "cheap"],
    "good": ["fine", "witty", "warm", "bright"],
}
IGNORE_CUE_OPTIONS = "--model reviewer:MODEL --ignore word:honestly -o d.json"


def generate_reviews(row_count, cue_label, seed=0):
    """Generate reviews with three sentiment words, each of which matches the label at 85%.

    The cue "honestly" starts 90% of the reviews whose label is `cue_label`.
    """
    rng = Random(seed)
    rows = []
    for index in range(row_count):
        label, other_label = rng.sample(sorted(WORDS_BY_LABEL), 2)
        words = [
            rng.choice(WORDS_BY_LABEL[label if rng.random() < 0.85 else other_label])
            for _ in range(3)
        ]
        cue = "honestly, " if label == cue_label and rng.random() < 0.9 else ""
        pronoun = rng.choice(["he", "she"])
        rows.append({"text": f"{cue}{pronoun} found it {' '.join(words)} {index}", "label": label})
    return pd.DataFrame(rows)


TRAINING_ROWS = generate_reviews(400, "good")
REFERENCE_ROWS = generate_reviews(400, "good", seed=1)
# The cue occurs with the opposite label.
REVERSED_ROWS = generate_reviews(400, "bad", seed=2)
MODEL = make_pipeline(CountVectorizer(), LogisticRegression())
MODEL.fit(TRAINING_ROWS["text"], TRAINING_ROWS["label"])


def remove_cue(rows):
    return rows["text"].str.removeprefix("honestly, ")


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """The data files, and a module `reviewer` that creates the file `imported` on import."""
    monkeypatch.chdir(tmp_path)
    REFERENCE_ROWS.to_csv("reference.csv", index=False)
    REVERSED_ROWS.to_csv("reversed.csv", index=False)
    source = f"open('imported', 'w').close()\nfrom {__name__} import MODEL"
    (tmp_path / "reviewer.py").write_text(source)
    return tmp_path


@pytest.fixture(scope="module")
def combined_debiaser():
    """A debiaser with both ignored edits and a correction."""
    return Debiaser(
        model=MODEL,
        ignore=["gender", "word:honestly"],
        shortcuts=["length<=7", "word:warm"],
        tolerance=50,
        train=TRAINING_ROWS,
    ).fit(REVERSED_ROWS)


def test_predict_proba_equals_model_output_without_cue():
    debiaser = Debiaser(model=MODEL, ignore=["word:honestly"]).fit(REVERSED_ROWS[["text"]])
    edited_texts = remove_cue(REVERSED_ROWS)
    labels = REVERSED_ROWS["label"]
    expected_probs = MODEL.predict_proba(edited_texts)
    np.testing.assert_allclose(debiaser.predict_proba(REVERSED_ROWS), expected_probs)
    result = debiaser.evaluate(REVERSED_ROWS)
    assert result["plain"] == pytest.approx(100 * MODEL.score(REVERSED_ROWS["text"], labels))
    assert result["debiased"] == pytest.approx(100 * MODEL.score(edited_texts, labels))
    assert result["low"] > 0


def test_predict_proba_averages_over_swap():
    debiaser = Debiaser(model=MODEL, ignore="gender").fit(REFERENCE_ROWS[["text"]])
    expected = MODEL.predict_proba(["he found it warm", "she found it warm"]).mean(axis=0)
    np.testing.assert_allclose(debiaser.predict_proba(["she found it warm"])[0], expected)


@given(
    st.lists(st.sampled_from([*WORDS_BY_LABEL["bad"], *WORDS_BY_LABEL["good"]]), max_size=8),
    st.integers(0, 8),
)
def test_effects_of_correction_are_invariant_to_ignored_cues(combined_debiaser, words, cue_index):
    text = " ".join(["he", *words])
    edited_text = " ".join(["she", *words[:cue_index], "Honestly,", *words[cue_index:]])
    expected, actual = combined_debiaser.effects([text, edited_text]).to_numpy()
    assert actual.tolist() == expected.tolist()


def test_predict_with_scores_runs_model_only_on_changed_rows():
    received_texts = []

    class RecordingModel:
        classes = MODEL.classes_

        def logits(self, texts):
            received_texts.extend(text for (text,) in texts)
            return MODEL.predict_log_proba([text for (text,) in texts])

    debiaser = Debiaser(model=RecordingModel(), ignore="word:honestly").fit(REVERSED_ROWS)
    received_texts.clear()
    texts = ["dull", "honestly, weak", "warm"]
    debiaser.predict(texts, pd.DataFrame(MODEL.predict_proba(texts), columns=MODEL.classes_))
    assert received_texts == ["weak"]


def test_cross_val_predict_accepts_string_and_integer_labels():
    debiaser = Debiaser(model=MODEL.predict_proba, ignore="word:honestly")
    texts = REVERSED_ROWS["text"]
    labels = REVERSED_ROWS["label"]
    string_predictions = cross_val_predict(debiaser, texts, labels, cv=2)
    integer_predictions = cross_val_predict(debiaser, texts, (labels == "good").astype(int), cv=2)
    assert (string_predictions == "good").tolist() == integer_predictions.tolist()
    assert (string_predictions == labels).mean() > 0.85


def test_ignore_auto_finds_drifted_cue_and_nothing_without_drift(working_directory, capsys):
    options = "--model reviewer:MODEL --ignore auto --against reference.csv -o d"
    assert run_command(f"fit reversed.csv {options}") == 0
    assert json.loads(Path("d").read_text())["ignore"] == ["word:honestly"]
    generate_reviews(400, "good", seed=3).to_csv("unshifted.csv", index=False)
    assert run_command(f"fit unshifted.csv {options}") == 0
    assert run_command("apply d reversed.csv --allow-import -o out.csv") == 0
    assert "0 of 400 predictions changed" in capsys.readouterr().err


def test_stored_model_is_imported_only_with_allow_import(working_directory, capsys):
    assert run_command(f"fit reversed.csv {IGNORE_CUE_OPTIONS}") == 0
    Path("imported").unlink()
    del sys.modules["reviewer"]
    assert run_command("apply d.json reversed.csv") == 1
    assert "--allow-import" in capsys.readouterr().err
    with pytest.raises(InputError, match="allow_import=True"):
        Debiaser.load("d.json").predict(["fine"])
    assert not Path("imported").exists()
    assert run_command("apply d.json reversed.csv --allow-import -o out.csv") == 0
    table = pd.read_csv("out.csv")
    assert table["text"].tolist() == REVERSED_ROWS["text"].tolist()
    assert table["plain"].tolist() == MODEL.predict(REVERSED_ROWS["text"]).tolist()
    debiaser = Debiaser.load("d.json", allow_import=True)
    assert table["debiased"].tolist() == debiaser.predict(REVERSED_ROWS).tolist()
    assert run_command("evaluate d.json reversed.csv --allow-import") == 0
    assert not {"ATIE", "control", "c"} & set(capsys.readouterr().out.split())


def test_debiaser_file_embeds_word_list_and_rejects_import_path(working_directory):
    Path("words.txt").write_text("slow\nwitty\n")
    Debiaser(model=MODEL, ignore="words.txt").fit(REFERENCE_ROWS).save("d.json")
    Path("words.txt").unlink()
    probs = Debiaser.load("d.json").set_params(model=MODEL).predict_proba(["slow", "witty"])
    slow_probs, witty_probs = probs.tolist()
    assert slow_probs == witty_probs
    content = json.loads(Path("d.json").read_text())
    Path("d.json").write_text(json.dumps({**content, "ignore": ["reviewer:MODEL"]}))
    with pytest.raises(InputError, match="damaged"):
        Debiaser.load("d.json")
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--logits reference.csv --ignore gender", "Pass --model"),
        ("--model reviewer:MODEL --ignore filler", "cfdebias repair"),
        ("--model reviewer:MODEL --ignore auto", "Pass --against"),
        ("--model reviewer:MODEL --ignore gender --against reference.csv", "no effect"),
        ("--model reviewer:MODEL --ignore gender --train reference.csv", "no effect"),
        ("--model reviewer:MODEL --ignore gender --review r.csv", "no effect"),
        ("--model reviewer:MODEL --ignore gender --tolerance 5", "--shortcuts selects"),
        (
            "--model reviewer:MODEL --ignore auto --against reference.csv --review d.json",
            "another name",
        ),
        ("--model reviewer:MODEL --ignore gendr", "Did you mean 'gender'"),
        ("--model reviewer:MODEL --ignore word:", "has no word"),
        ("--model reviewer:MODEL --ignore order", "one text"),
    ],
)
def test_fit_rejects_invalid_ignore_options(working_directory, capsys, options, message):
    assert run_command(f"fit reference.csv {options} -o d.json") == 1
    assert message in capsys.readouterr().err


def test_fit_warns_of_each_edit_with_zero_coverage(working_directory, capsys):
    Path("pets.txt").write_text("cat\ndog\n")
    names = "word:honestly,word:honestyl,pets.txt"
    assert run_command(f"fit reversed.csv --model reviewer:MODEL --ignore {names} -o d.json") == 0
    stderr_lines = capsys.readouterr().err.splitlines()
    reported_names = [line.split()[2] for line in stderr_lines if "changes no row" in line]
    assert reported_names == ["word:honestyl", "pets.txt"]


def test_commands_report_coverage_of_each_edit(working_directory, capsys, caplog):
    expected = {
        "word:honestly": REVERSED_ROWS["text"].str.contains("honestly").sum(),
        "gender": 400,
    }
    lines = [f"Ignoring {name} reaches {count} of 400 rows." for name, count in expected.items()]
    for command in (
        "fit reversed.csv --model reviewer:MODEL --ignore word:honestly,gender -o d.json",
        "apply d.json reversed.csv --allow-import -o out.csv",
        "evaluate d.json reversed.csv --allow-import",
    ):
        caplog.clear()
        assert run_command(command) == 0
        assert "\n".join(lines) in "".join([*capsys.readouterr(), caplog.text])
    edit_names = pd.read_csv("out.csv")["edits"].str.split("; ").explode()
    assert edit_names.value_counts().to_dict() == expected
    result = Debiaser.load("d.json", allow_import=True).evaluate(REVERSED_ROWS)
    assert {edit["name"]: edit["rows"] for edit in result["edits"]} == expected


def test_predict_proba_keeps_probabilities_of_rows_without_cue_unless_calibrating():
    texts = ["dull and slow", "fine"]
    debiaser = Debiaser(model=MODEL, ignore="word:honestly").fit(REVERSED_ROWS)
    np.testing.assert_allclose(debiaser.predict_proba(texts), MODEL.predict_proba(texts))
    debiaser.set_params(keep_probabilities=False).fit(REVERSED_ROWS)
    assert not np.allclose(debiaser.predict_proba(texts), MODEL.predict_proba(texts))


def test_fit_rejects_edits_with_significant_loss(working_directory, capsys):
    old_correct_mask = MODEL.predict(REFERENCE_ROWS["text"]) == REFERENCE_ROWS["label"]
    new_correct_mask = MODEL.predict(remove_cue(REFERENCE_ROWS)) == REFERENCE_ROWS["label"]
    command = f"fit reference.csv {IGNORE_CUE_OPTIONS}"
    assert run_command(command) == 3
    stderr = capsys.readouterr().err
    fixed_count = (new_correct_mask > old_correct_mask).sum()
    regressed_count = (new_correct_mask < old_correct_mask).sum()
    assert f", {fixed_count} are fixed and {regressed_count} regress" in stderr
    loss = int(np.ceil(100 * (old_correct_mask.mean() - new_correct_mask.mean())))
    assert f"--max-loss {loss} " in stderr
    assert run_command(f"{command} --max-loss {loss - 1}") == 3
    assert not Path("d.json").exists()
    assert run_command(f"{command} --max-loss {loss}") == 0
    with pytest.raises(WorseError):
        Debiaser(model=MODEL, ignore="word:honestly").fit(REFERENCE_ROWS)


def test_fit_rejects_detected_shortcuts_with_loss_over_ten_points(working_directory, capsys):
    """With the cue reversed, the audit reports genuine sentiment words as shortcuts."""
    assert run_command("fit reversed.csv --model reviewer:MODEL --shortcuts auto -o d.json") == 3
    assert "makes the model worse" in capsys.readouterr().err
    assert not Path("d.json").exists()


@pytest.mark.parametrize(("regressed_count", "exit_code"), [(5, 0), (6, 3)])
def test_fit_accepts_insignificant_loss(working_directory, regressed_count, exit_code):
    """The one-sided sign test gives p = 3.1% for five regressions, and p = 1.6% for six."""
    texts = [f"honestly, dull {index}" for index in range(regressed_count)] + ["dull"] * 9
    labels = ["good"] * regressed_count + ["bad"] * 9
    pd.DataFrame({"text": texts, "label": labels}).to_csv("rows.csv", index=False)
    assert run_command(f"fit rows.csv {IGNORE_CUE_OPTIONS}") == exit_code


def test_fit_skips_rows_with_label_unknown_to_model(working_directory, capsys):
    labels = ["mixed"] * 9 + [*REVERSED_ROWS["label"][9:]]
    REVERSED_ROWS.assign(label=labels).to_csv("rows.csv", index=False)
    assert run_command(f"fit rows.csv {IGNORE_CUE_OPTIONS}") == 0
    stderr = capsys.readouterr().err
    assert "mixed" in stderr
    assert "Validation accuracy on 391 rows" in stderr


def test_ignore_auto_requests_labels_and_resumes_with_them(working_directory):
    REVERSED_ROWS[["text"]].to_csv("rows.csv", index=False)
    command = "fit rows.csv --model reviewer:MODEL --ignore auto --against reference.csv -o d.json"
    assert run_command(command) == 4
    assert not Path("d.json").exists()
    review_rows = pd.read_csv("d.review.csv").drop(columns="label")
    review_rows.merge(REVERSED_ROWS, on="text").to_csv("d.review.csv", index=False)
    assert run_command(command) == 0
    assert "word:honestly" in json.loads(Path("d.json").read_text())["ignore"]


def test_apply_rejects_stored_model_whose_module_changed(working_directory, capsys):
    assert run_command(f"fit reversed.csv {IGNORE_CUE_OPTIONS}") == 0
    del sys.modules["reviewer"]
    Path("reviewer.py").write_text("MODEL = lambda rows: [{'bad': .9, 'good': .1}] * len(rows)")
    assert run_command("apply d.json reference.csv --allow-import -o out.csv") == 1
    assert "is not the model to which the debiaser was fitted" in capsys.readouterr().err
    with pytest.raises(InputError, match="is not the model"):
        Debiaser.load("d.json", allow_import=True).predict(["fine"])
    assert run_command("apply d.json reference.csv --model reviewer:MODEL -o out.csv") == 0
    assert Debiaser.load("d.json", model="reviewer:MODEL").predict(["fine"]).tolist() == ["bad"]


@pytest.mark.parametrize("ignore", [None, "word:honestly"])
def test_cross_val_score_keeps_wrapped_pipeline_fitted(ignore):
    debiaser = Debiaser(model=MODEL, ignore=ignore)
    assert debiaser.set_params(**debiaser.get_params()).model is MODEL
    # Without `ignore`, the fit audits the reference rows and finds no shortcut to correct.
    rows = REVERSED_ROWS if ignore else REFERENCE_ROWS
    model_inputs = remove_cue(rows) if ignore else rows["text"]
    scores = cross_val_score(debiaser, rows["text"], rows["label"], cv=2, error_score="raise")
    assert scores.mean() == pytest.approx(MODEL.score(model_inputs, rows["label"]))


def test_debiased_scorer_matches_predict_proba(combined_debiaser):
    class PipelineScorer(Scorer):
        classes = tuple(MODEL.classes_)

        def logits(self, texts):
            return MODEL.predict_log_proba([text for (text,) in texts])

    assert combined_debiaser.c_ > 0
    texts = REFERENCE_ROWS["text"][:40].tolist()
    scorer = DebiasedScorer(resolve_debiaser_state(combined_debiaser, False), PipelineScorer())
    logits = scorer.logits([(text,) for text in texts])
    np.testing.assert_allclose(softmax(logits, axis=1), combined_debiaser.predict_proba(texts))
