"""Tests of mapping score columns to classes, and of task inference."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cfdebias import Debiaser, InputError, InputWarning
from tests.helpers.data import NLI_CLASSES
from tests.helpers.io_samples import (
    BINARY_PROBS,
    NLI_PROBS,
    NLI_ROWS,
    NLI_SCORES,
    PERMUTATION,
    POSITIVE_PROBS,
    PROB_LISTS,
    QQP_ROWS,
    REVIEW_ROWS,
    REVIEW_SCORES,
    ROW_COUNT,
    SENTIMENT_CLASSES,
    SINGLE_TEXTS,
    assert_probs_close,
    build_correct_probs,
    build_labeled_rows,
    build_ranked_entries,
    get_audit_accuracy,
)
from tests.helpers.readers import fit_and_parse_input, parse_with_debiaser

pytestmark = pytest.mark.filterwarnings("error::cfdebias.InputWarning")


@pytest.mark.parametrize(
    "template", ["p{}", "probability_{}", "LABEL_{}", "logits[{}]", "prob_class_{}"]
)
def test_numbered_columns_require_labels_option(file_writer, template):
    scores = file_writer(
        pd.DataFrame(NLI_PROBS[:, ::-1], columns=[template.format(i) for i in range(3)])
    )
    with pytest.raises(InputError, match="--labels"):
        fit_and_parse_input(NLI_ROWS, scores)
    parsed = fit_and_parse_input(NLI_ROWS, scores, labels=NLI_CLASSES[::-1])
    assert_probs_close(parsed)
    assert_probs_close(parse_with_debiaser(NLI_ROWS, scores, parsed.debiaser))


def test_labels_option_follows_column_or_scores_option_order():
    records = pd.DataFrame(NLI_PROBS, columns=["yes", "maybe", "no"]).to_dict("records")
    assert_probs_close(
        fit_and_parse_input(
            NLI_ROWS, [{"logits": row} for row in records], labels=np.array(NLI_CLASSES)
        )
    )
    numbered_scores = pd.DataFrame(NLI_PROBS).add_prefix("p")
    assert_probs_close(
        fit_and_parse_input(
            NLI_ROWS, numbered_scores, scores="p2,p0,p1", labels="contradiction,entailment,neutral"
        )
    )


def test_single_score_expands_to_two_classes(file_writer, tmp_path):
    np.save(tmp_path / "p.npy", POSITIVE_PROBS)
    submission = pd.DataFrame({"test_id": range(ROW_COUNT), "is_duplicate": POSITIVE_PROBS})
    submission = submission.iloc[PERMUTATION]
    for scores in (
        file_writer(submission),
        file_writer(submission.sort_index(), "headless.csv", header=False),
        file_writer(pd.DataFrame(POSITIVE_PROBS), "series.csv"),
        tmp_path / "p.npy",
        file_writer(pd.DataFrame({"not_duplicate": 1 - POSITIVE_PROBS}), "other.csv"),
        file_writer(pd.DataFrame({"prob_0": 1 - POSITIVE_PROBS}), "zero.csv"),
        file_writer(
            pd.DataFrame({"probability": POSITIVE_PROBS}), "commas.csv", sep=";", decimal=","
        ),
        POSITIVE_PROBS.tolist(),
        np.log(POSITIVE_PROBS / (1 - POSITIVE_PROBS))[:, None],
    ):
        assert_probs_close(fit_and_parse_input(QQP_ROWS, scores, "qqp"), BINARY_PROBS)
    assert_probs_close(
        fit_and_parse_input(
            QQP_ROWS, file_writer(submission), "qqp", labels=["not_duplicate", "duplicate"]
        ),
        BINARY_PROBS,
    )
    parsed = fit_and_parse_input(NLI_ROWS, NLI_SCORES[["entailment"]])
    assert parsed.classes == ("entailment", "non-entailment")
    np.testing.assert_allclose(parsed.probs[:, 0], NLI_PROBS[:, 0])


def test_labels_option_does_not_rename_ranked_entries():
    with pytest.warns(InputWarning, match="has no effect"):
        assert_probs_close(
            fit_and_parse_input(
                NLI_ROWS[1:], list(map(build_ranked_entries, PROB_LISTS[1:])), labels=NLI_CLASSES
            ),
            NLI_PROBS[1:],
        )


@pytest.mark.parametrize("labels", [(1, 2), (0, 4), (9, 10)])
@pytest.mark.parametrize(
    "scores", [BINARY_PROBS, POSITIVE_PROBS, pd.DataFrame(BINARY_PROBS).add_prefix("LABEL_")]
)
def test_non_index_integer_labels_map_to_columns_in_order(labels, scores):
    parsed = fit_and_parse_input(
        REVIEW_ROWS.assign(label=[*labels] * (ROW_COUNT // 2)), scores, None
    )
    assert parsed.classes == tuple(map(str, labels))
    assert parsed.gold_labels == [*map(str, labels)] * (ROW_COUNT // 2)
    assert_probs_close(parsed, BINARY_PROBS)


def test_task_is_inferred_for_single_text_inputs(file_writer):
    labels = REVIEW_ROWS.label.tolist()
    texts = REVIEW_ROWS.text.tolist()
    for rows, scores, options in (
        (REVIEW_ROWS, REVIEW_SCORES, {}),
        (REVIEW_ROWS, BINARY_PROBS, {}),
        (REVIEW_ROWS, POSITIVE_PROBS, {}),
        (REVIEW_ROWS, 1 - REVIEW_SCORES[["POSITIVE"]].set_axis(["negative"], axis=1), {}),
        (REVIEW_ROWS.join(REVIEW_SCORES.add_prefix("prob_")).assign(age=1.5), None, {}),
        (REVIEW_ROWS.assign(label=np.arange(ROW_COUNT) % 2), REVIEW_SCORES, {}),
        (
            REVIEW_ROWS,
            [build_ranked_entries(row, ["negative", "positive"]) for row in BINARY_PROBS.tolist()],
            {},
        ),
        (
            REVIEW_ROWS.set_axis(["review", "mood"], axis=1),
            REVIEW_SCORES,
            {"text": "review", "label": "mood"},
        ),
        (texts, REVIEW_SCORES, {"y": labels}),
        (list(zip(texts, labels, strict=True)), REVIEW_SCORES, {}),
        (file_writer("text\n" + "\n".join(texts)), REVIEW_SCORES, {"y": labels}),
    ):
        parsed = fit_and_parse_input(rows, scores, None, **options)
        assert_probs_close(parsed, BINARY_PROBS)
        assert (parsed.classes, parsed.texts) == (("negative", "positive"), list(zip(texts)))
        assert parsed.debiaser.score(rows, scores, **options) == 1


@pytest.mark.parametrize("classes", ["0, 1", "1, 0", "1, 2"])
def test_task_file_classes_may_be_integers(file_writer, classes):
    task = file_writer(f"classes: [{classes}]", "digits.yaml")
    names = classes.split(", ")
    rows = NLI_ROWS.assign(label=[*map(int, names)] * (ROW_COUNT // 2))
    named_scores = pd.DataFrame(BINARY_PROBS, columns=names)
    for scores in (
        file_writer(named_scores),
        file_writer(named_scores.add_prefix("LABEL_"), "b.csv"),
    ):
        parsed = fit_and_parse_input(rows, scores, task)
        assert_probs_close(parsed, BINARY_PROBS)
        assert parsed.gold_labels == names * (ROW_COUNT // 2)


@settings(max_examples=8)
@given(st.sets(st.text("aB_ c", min_size=2, max_size=4).map("x{}y".format), min_size=3, max_size=5))
def test_unnamed_array_uses_scikit_learn_class_order(names):
    classes = sorted(f"{name}{len(name) * '!'}{i}" for i, name in enumerate(sorted(names)))
    rows = build_labeled_rows(classes)[::-1]
    probs = build_correct_probs(classes).to_numpy()[::-1]
    assert get_audit_accuracy(rows, probs) == 100


def test_fit_maps_reordered_class_columns_to_y():
    probs = build_correct_probs(["negative", "positive"]).iloc[:, ::-1]
    y = np.resize(SENTIMENT_CLASSES[::2], ROW_COUNT)
    for scores in (probs, np.log(probs) + 2):
        table = scores.assign(text=SINGLE_TEXTS)
        assert Debiaser(shortcuts="auto").fit(table, y).score(table, y) == 1
    table = probs.assign(text=SINGLE_TEXTS)
    y = np.arange(ROW_COUNT) % 2
    assert Debiaser(shortcuts="auto").fit(table, y).score(table, y) == 1
