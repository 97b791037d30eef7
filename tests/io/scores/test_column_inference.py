"""Tests of inferring which columns hold the scores."""

import numpy as np
import pandas as pd
import pytest

from cfdebias import InputError, InputWarning
from cfdebias.io import LoadSpec, read_scored_dataset
from tests.helpers.data import NLI_CLASSES
from tests.helpers.io_samples import (
    BINARY_PROBS,
    GOLD_INDICES,
    LOG_PROB_LISTS,
    NLI_PROBS,
    NLI_ROWS,
    NLI_SCORES,
    NLI_TEXTS,
    PERMUTATION,
    POSITIVE_PROBS,
    PROB_LISTS,
    QQP_ROWS,
    REVIEW_ROWS,
    ROW_COUNT,
    SINGLE_TEXTS,
    assert_probs_close,
    build_correct_probs,
    build_labeled_rows,
    build_ranked_entries,
    build_ranked_probs,
    get_audit_accuracy,
)
from tests.helpers.readers import fit_and_parse_input

pytestmark = pytest.mark.filterwarnings("error::cfdebias.InputWarning")
ZERO_SHOT_OUTPUTS = [
    {
        "sequence": text,
        "labels": [entry["label"] for entry in row],
        "scores": [entry["score"] for entry in row],
    }
    for text, row in zip(NLI_ROWS.premise, map(build_ranked_entries, PROB_LISTS), strict=True)
]
NAMED_LAYOUTS = {
    "sorted.json": ZERO_SHOT_OUTPUTS,
    "nested.jsonl": [[build_ranked_entries(row)] for row in PROB_LISTS],
    "inside.jsonl": [{"output": build_ranked_entries(row), "seconds": 0.5} for row in PROB_LISTS],
    "tokens.jsonl": [
        {"top_logprobs": build_ranked_entries(row, keys=("token", "logprob"))}
        for row in LOG_PROB_LISTS
    ],
    "responses.jsonl": [
        {
            "choices": [{"logprobs": {"content": [{**entries[0], "top_logprobs": entries}]}}],
            "created": 7,
        }
        for entries in (
            build_ranked_entries(row, keys=("token", "logprob")) for row in LOG_PROB_LISTS
        )
    ],
    "hash.csv": "#" + NLI_SCORES.to_csv(index=False),
    "wrapped.json": {"model": "m", "results": NLI_SCORES.to_dict("records")},
    "by-index.json": NLI_SCORES.to_json(orient="index"),
    "savetxt.txt": "# " + NLI_SCORES.to_csv(sep=" ", index=False),
    "savetxt.csv": "# " + NLI_SCORES.to_csv(index=False),
    "suffix.csv": NLI_SCORES.add_suffix("_prob").assign(loss=0.25),
    "brackets.csv": NLI_SCORES.rename(columns="P({})".format),
    "percent.csv": NLI_SCORES.map("{:.4%}".format),
    "top.csv": NLI_SCORES.assign(label=NLI_ROWS.label, score=NLI_PROBS.max(axis=1)),
    "both.csv": NLI_SCORES.add_prefix("prob_").join(np.log(NLI_SCORES).add_prefix("logit_") + 3),
    "dictionary.csv": pd.DataFrame({"out": NLI_SCORES.to_dict("records")}),
    "printed.csv": pd.DataFrame({"out": list(map(build_ranked_entries, PROB_LISTS))}),
}
UNNAMED_LAYOUTS = {
    "two-lists.jsonl": [
        {"label_logits": logits, "label_probs": probs}
        for logits, probs in zip(LOG_PROB_LISTS, PROB_LISTS, strict=True)
    ],
    "any-name.jsonl": [{"input_ids": [7, 8, 9], "out": row} for row in PROB_LISTS],
    "cell.csv": NLI_ROWS.assign(logits=LOG_PROB_LISTS),
    "numpy-cell.csv": NLI_ROWS.assign(out=list(NLI_PROBS)),
    "tensor-cell.csv": NLI_ROWS.assign(out=[f"tensor([{row}])" for row in LOG_PROB_LISTS]),
    "annotators.csv": NLI_ROWS.assign(
        promptID=range(70, 94), label1=GOLD_INDICES, label2=GOLD_INDICES, label3=1
    ).join(pd.DataFrame(NLI_PROBS).add_prefix("prob_")),
    "one-key.json": {"predictions": PROB_LISTS},
    "lists.jsonl": [[row] for row in PROB_LISTS],
    "headless-index.csv": NLI_SCORES.to_csv(header=False),
    "title.csv": "Model output\n\n" + NLI_SCORES.set_axis(list("xyz"), axis=1).to_csv(index=False),
}


@pytest.mark.parametrize("name", NAMED_LAYOUTS)
@pytest.mark.parametrize("task", ["mnli", None])
def test_named_layouts_are_inferred(file_writer, name, task):
    assert_probs_close(fit_and_parse_input(NLI_ROWS, file_writer(NAMED_LAYOUTS[name], name), task))


@pytest.mark.parametrize("name", UNNAMED_LAYOUTS)
def test_unnamed_layouts_require_labels_option(file_writer, name):
    content = UNNAMED_LAYOUTS[name]
    scores = file_writer(content, name)
    with pytest.raises(InputError, match="--labels"):
        fit_and_parse_input(NLI_ROWS, scores)
    assert_probs_close(fit_and_parse_input(NLI_ROWS, scores, labels=NLI_CLASSES))
    if isinstance(content, pd.DataFrame):
        assert_probs_close(fit_and_parse_input(scores, scores, labels=NLI_CLASSES))


def test_conflicting_layouts_require_scores_option():
    conflicting_scores = NLI_SCORES.add_prefix("prob_").join(
        pd.DataFrame(NLI_PROBS[PERMUTATION], columns=NLI_CLASSES)
    )
    with pytest.raises(InputError, match="--scores"):
        fit_and_parse_input(NLI_ROWS, conflicting_scores)
    assert_probs_close(
        fit_and_parse_input(
            NLI_ROWS, conflicting_scores, scores=[f"prob_{name}" for name in NLI_CLASSES[::-1]]
        )
    )
    with pytest.raises(InputError, match="Did you mean 'prob_neutral'"):
        fit_and_parse_input(NLI_ROWS, conflicting_scores, scores=["prob_nutral"])


def test_one_known_class_name_does_not_exclude_other_columns():
    with pytest.raises(InputError, match="--labels"):
        fit_and_parse_input(
            NLI_ROWS, NLI_SCORES.set_axis(["entailment", "unsure", "conflict"], axis=1)
        )
    classes = ("negative", "neutral", "positive")
    parsed = fit_and_parse_input(
        REVIEW_ROWS.assign(label=GOLD_INDICES), NLI_SCORES.set_axis(classes, axis=1), None
    )
    assert (parsed.classes, parsed.gold_labels) == (classes, [classes[i] for i in GOLD_INDICES])


def test_feature_columns_are_not_inferred_as_scores():
    table = REVIEW_ROWS.assign(
        label=np.arange(ROW_COUNT) % 2,
        price=POSITIVE_PROBS,
        rating=2 * POSITIVE_PROBS,
        words=GOLD_INDICES,
    )
    with pytest.raises(InputError, match="--scores"):
        fit_and_parse_input(table, None, None)
    assert get_audit_accuracy(table.assign(pred=table.label)) == 100
    assert_probs_close(
        fit_and_parse_input(table.assign(probability=POSITIVE_PROBS), None, None), BINARY_PROBS
    )
    with pytest.warns(InputWarning, match="equals the model's prediction"):
        fit_and_parse_input(NLI_ROWS.join(NLI_SCORES).assign(score=NLI_PROBS.max(axis=1)), None)


def test_confidence_column_is_not_inferred_as_class():
    scores = pd.DataFrame({"p_duplicate": POSITIVE_PROBS, "confidence": BINARY_PROBS.max(axis=1)})
    assert_probs_close(fit_and_parse_input(QQP_ROWS, scores, "qqp"), BINARY_PROBS)


def test_tidymodels_columns_are_inferred():
    assert_probs_close(fit_and_parse_input(NLI_ROWS, NLI_SCORES.add_prefix(".pred_").iloc[:, ::-1]))


def test_integer_keys_are_not_inferred_as_scores(file_writer):
    scores_by_id = file_writer({5000 + int(i): PROB_LISTS[i] for i in PERMUTATION}, "a.json")
    assert_probs_close(
        fit_and_parse_input(
            NLI_TEXTS.assign(id=range(5000, 5000 + ROW_COUNT)), scores_by_id, labels=NLI_CLASSES
        )
    )
    scores_by_id = file_writer({5000 + int(i): POSITIVE_PROBS[i] for i in PERMUTATION}, "a.json")
    assert_probs_close(
        fit_and_parse_input(
            QQP_ROWS.assign(test_id=range(5000, 5000 + ROW_COUNT)), scores_by_id, "qqp"
        ),
        BINARY_PROBS,
    )


@pytest.mark.parametrize(
    "classes",
    [
        ["alarm", "time", "weather"],
        ["balance", "credit_score", "raise_credit_score", "transfer"],
        ["confidence", "lost_key", "score"],
        ["credit_score", "risk_score"],
        ["image", "text", "video"],
    ],
)
@pytest.mark.parametrize("transform", [np.abs, lambda probs: np.log(probs) + 3])
def test_class_names_may_resemble_other_column_names(cli, classes, transform):
    rows = cli.write_input("a.csv", build_labeled_rows(classes))
    scores = cli.write_input("b.csv", transform(build_correct_probs(classes)))
    assert cli.get_accuracy(f"{rows} --logits {scores}") == 100


@pytest.mark.parametrize("good_scores", [[-2.0, 3.0], [0.0, 1.0], [-2, 3]])
def test_integer_column_may_hold_class_scores(cli, good_scores):
    rows = build_labeled_rows(["bad", "good"])
    scores = pd.DataFrame(
        {
            "bad": 0.5 if good_scores[0] else [1, 0.01] * 12,
            "good": np.resize(good_scores, ROW_COUNT),
        }
    )
    assert (
        cli.get_accuracy(
            f"{cli.write_input('a.csv', rows)} --logits {cli.write_input('b.csv', scores)}"
        )
        == 100
    )
    if isinstance(good_scores[0], float):  # No gold labels name the classes here.
        assert read_scored_dataset(SINGLE_TEXTS, scores, LoadSpec()).model_task.classes == (
            "bad",
            "good",
        )


def test_class_name_columns_are_paired_with_score_columns(cli):
    rows = [
        [(f"__label__{name}", prob) for name, prob in row.items()] for row in build_ranked_probs()
    ]
    flat_rows = [[cell for pair in row for cell in pair] for row in rows]
    for name, scores in {
        "a.txt": "\n".join(" ".join(map(str, row)) for row in flat_rows),
        "b.txt": "\n".join(" ".join(map(str, row[:2])) for row in flat_rows),
        "c.csv": pd.DataFrame(
            flat_rows, columns=[f"{prefix}{i}" for i in "123" for prefix in ("label", "score")]
        ),
        "d.jsonl": [{"labels": row[::2], "scores": row[1::2]} for row in flat_rows],
    }.items():
        assert cli.get_accuracy(f"rows.csv --logits {cli.write_input(name, scores)}") == 100
    assert cli.get_accuracy("rows.csv --logits a.txt --labels negative,neutral,positive") == 100


def test_top_1_lists_are_hard_predictions(cli):
    cli.write_input(
        "b.jsonl", [[{"label": row.index[0], "score": row.max()}] for row in build_ranked_probs()]
    )
    assert cli.get_accuracy("rows.csv --logits b.jsonl") == 100
    assert cli.run("fit rows.csv --logits b.jsonl --shortcuts auto -o d.json") == 1
    assert "top_k=None" in cli.stderr


def test_scores_option_selects_multi_label_output(cli):
    cli.write_input("a.csv", build_labeled_rows([0, 1]))
    outputs = [{"insult": prob / 3, "toxic": prob} for prob in build_correct_probs([0, 1])[1]]
    cli.write_input(
        "b.jsonl",
        [[{"label": name, "score": score} for name, score in row.items()] for row in outputs],
    )
    assert cli.run("audit a.csv --logits b.jsonl") == 1
    assert (
        "--scores, select the correct columns, or one output of a multi-label model" in cli.stderr
    )
    assert cli.run("audit a.csv --logits b.jsonl --scores toxik") == 1
    assert "Did you mean 'toxic'" in cli.stderr
    assert cli.get_accuracy("a.csv --logits b.jsonl --scores toxic") == 100
