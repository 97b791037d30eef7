"""Tests of the plausibility checks of class names and class order."""

import numpy as np
import pandas as pd
import pytest

from cfdebias import InputError, InputWarning, audit
from tests.helpers.data import NLI_CLASSES
from tests.helpers.io_samples import (
    BINARY_PROBS,
    GOLD_INDICES,
    NLI_PROBS,
    NLI_ROWS,
    NLI_SCORES,
    NLI_TEXTS,
    REVIEW_ROWS,
    REVIEW_SCORES,
    ROW_COUNT,
    SENTIMENT_CLASSES,
    assert_probs_close,
    build_chat_responses,
    build_correct_probs,
    build_labeled_rows,
    get_audit_accuracy,
)
from tests.helpers.readers import fit_and_parse_input, parse_with_debiaser

pytestmark = pytest.mark.filterwarnings("error::cfdebias.InputWarning")


def test_assumed_class_order_warns_unless_verified():
    for reader in (fit_and_parse_input, parse_with_debiaser):
        with pytest.warns(InputWarning, match="order was assumed"):
            reader(NLI_TEXTS, NLI_PROBS)
    with pytest.warns(InputWarning, match="on 100%"):
        parse_with_debiaser(NLI_ROWS, NLI_PROBS[:, [2, 0, 1]])
    assert_probs_close(
        parse_with_debiaser(NLI_TEXTS, NLI_PROBS, fit_and_parse_input(NLI_ROWS, NLI_PROBS).debiaser)
    )
    assert_probs_close(fit_and_parse_input(NLI_TEXTS, NLI_PROBS, labels=NLI_CLASSES))


def test_assumed_order_of_inferred_task_is_checked_against_labels():
    integer_rows = REVIEW_ROWS.assign(label=np.arange(ROW_COUNT) % 2)
    with pytest.raises(InputError, match="--gold-labels"):
        fit_and_parse_input(integer_rows, REVIEW_SCORES.iloc[:, ::-1], None)
    parsed = fit_and_parse_input(
        integer_rows, REVIEW_SCORES.iloc[:, ::-1], None, gold_labels=["negative", "positive"]
    )
    assert parsed.gold_labels == REVIEW_ROWS.label.tolist()
    with pytest.raises(InputError, match="--labels"):
        fit_and_parse_input(REVIEW_ROWS, BINARY_PROBS[:, ::-1], None)
    assert fit_and_parse_input(
        NLI_ROWS.assign(label=GOLD_INDICES), NLI_SCORES.iloc[:, ::-1], None
    ).classes == tuple(NLI_CLASSES)


@pytest.mark.parametrize("class_count", [3, 7, 40])
def test_wrong_class_order_suggests_correct_order(cli, class_count):
    classes = [f"topic{chr(97 + i % 26)}{i // 26}" for i in range(class_count)]
    cli.write_input("a.csv", build_labeled_rows(classes, 200))
    scores = build_correct_probs(classes, 200).set_axis(range(class_count), axis=1)
    arguments = f"a.csv --logits {cli.write_input('b.csv', scores)}"
    assert cli.get_accuracy(f"{arguments} --labels {','.join(np.roll(classes, 1))}") == 0
    assert (option := f"--labels {','.join(classes)}") in cli.stderr
    assert cli.get_accuracy(f"{arguments} {option}") == 100


def test_random_model_with_many_classes_gets_no_order_warning():
    for row_count in (300, 3000):
        probs = np.random.default_rng(0).dirichlet([1] * 77, row_count)
        assert get_audit_accuracy(build_labeled_rows(range(77), row_count), probs) < 5


def test_named_predictions_may_have_low_accuracy():
    rows = build_labeled_rows(["bad", "good"], 400)
    probs = build_correct_probs(["bad", "good"], 400)
    incorrect_mask = np.arange(400) % 8 > 1
    probs[incorrect_mask] = 1 - probs[incorrect_mask]
    for output in (probs, probs.idxmax(axis=1).tolist()):
        assert get_audit_accuracy(rows, output) == 25
    with pytest.warns(InputWarning, match="--labels good,bad"):  # Every prediction is incorrect.
        audit(rows, 1 - build_correct_probs(["bad", "good"], 400))


def test_predictions_with_other_class_names_are_rejected(cli):
    cli.write_input("a.csv", build_labeled_rows(["abusive", "harmless"]))
    for predicted_classes, options in (
        (
            ["abuse", "fine"],
            ["--labels abusive,harmless", "--gold-labels abusive=abuse,harmless=fine"],
        ),
        (["3", "4"], []),
    ):
        cli.write_input("b.csv", pd.DataFrame({"pred": np.resize(predicted_classes, ROW_COUNT)}))
        assert all(cli.is_fixed_by("a.csv --logits b.csv", option) for option in options)
    cli.write_input("a.csv", build_labeled_rows([0, 1]))
    assert cli.is_fixed_by("a.csv --logits b.csv", "--gold-labels 3,4")


@pytest.mark.parametrize("has_extra_token", [False, True])
def test_abbreviated_class_token_is_rejected_with_suggestion(cli, has_extra_token):
    records = build_chat_responses(["negative", "neut", "positive"])
    if has_extra_token:
        top_logprobs = records[3]["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        top_logprobs.append({"token": "The", "logprob": -9})
    arguments = f"rows.csv --logits {cli.write_input('chat.jsonl', records)}"
    assert cli.is_fixed_by(
        arguments, "--gold-labels negative=negative,neutral=neut,positive=positive"
    )
    assert cli.run("audit " + arguments) == 1
    assert cli.is_fixed_by(arguments, cli.stderr[cli.stderr.index("--labels") :].partition(" (")[0])
    cli.write_input("task.yaml", "classes: [positive, negative, neutral]")
    assert cli.run(f"audit {arguments} --task task.yaml") == 1
    option = cli.stderr[cli.stderr.index("such as") + 8 :].partition(". ")[0]
    assert cli.is_fixed_by(f"{arguments} --task task.yaml", option)


def test_extra_prediction_with_missing_class_only_warns():
    predictions = np.resize(["negative", "sorry", "positive"], ROW_COUNT).tolist()
    with pytest.warns(InputWarning, match="predicts sorry.*never neutral"):
        assert round(get_audit_accuracy(build_labeled_rows(SENTIMENT_CLASSES), predictions)) == 67
