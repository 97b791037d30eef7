"""What the aligned scorer sends to a model, and how it maps the outputs to rows and classes."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cfdebias import InputError, audit, probe
from cfdebias.io import LoadSpec, ReadOptions
from cfdebias.scorers.loading import build_lazy_model
from tests.helpers.logged_model import TEXTS, compute_positive_prob, score_texts


def build_shuffled_table(texts):
    """Return a table of scores whose rows are sorted by the length of `texts`."""
    table = pd.DataFrame({"text": texts, "pos": list(map(compute_positive_prob, texts))})
    table["neg"] = 1 - table["pos"]
    return table.sort_values("text", key=lambda column: column.str.len())


# Models that reorder their rows, by what identifies each row in the output.
REORDERING_MODELS = {
    "texts and index": build_shuffled_table,
    "texts": lambda texts: build_shuffled_table(texts).reset_index(drop=True),
    "index": lambda texts: build_shuffled_table(texts).drop(columns="text"),
    "index column": lambda texts: build_shuffled_table(texts).drop(columns="text").reset_index(),
    "texts as index": lambda texts: build_shuffled_table(texts).set_index("text"),
    "lower case": lambda texts: build_shuffled_table([*map(str.lower, texts)]).to_dict("records"),
    "by text": lambda texts: build_shuffled_table(texts).set_index("text").to_dict("index"),
}
# Each maps the probability of `pos` to one row of output.
OUTPUT_FORMATTERS = {
    "names": lambda prob: "pos" if prob > 0.5 else "neg",
    "best only": lambda prob: {"label": "pos" if prob > 0.5 else "neg", "score": 0.9},
    "ranked": lambda prob: sorted(
        [{"label": "pos", "score": prob}, {"label": "neg", "score": 1 - prob}],
        key=lambda entry: -entry["score"],
    ),
    "one number": lambda prob: {"pos": prob},
    "one-hot": lambda prob: {"neg": float(prob < 0.5), "pos": float(prob > 0.5)},
}


def test_score_rows_sends_duplicate_texts_once():
    received_texts = []

    def classify_texts(texts):
        received_texts.extend(texts)
        return ["pos" if "good" in text else "neg" for text in texts]

    assert score_texts(classify_texts, TEXTS[:3] * 50).tolist() == [0, 1, 1] * 50
    assert received_texts == TEXTS[:3]


@pytest.mark.parametrize("model_name", REORDERING_MODELS)
def test_score_rows_matches_reordered_output_by_text_or_index(model_name):
    expected = list(map(compute_positive_prob, TEXTS[:150]))
    np.testing.assert_allclose(score_texts(REORDERING_MODELS[model_name]), expected)


def test_score_rows_rejects_ambiguously_reordered_output():
    def classify_pairs(pairs):
        return [{"premise": premise, "no": 0.2, "yes": 0.8} for premise, _ in sorted(pairs)]

    pairs = [("b", "x"), ("a", "y"), ("a", "z")]
    with pytest.raises(InputError, match="another order"):
        build_lazy_model(classify_pairs).score_rows(pairs, LoadSpec())


def test_score_rows_distinguishes_pair_from_its_reverse():
    def classify_pairs(pairs):
        probs = {first: compute_positive_prob(first) for first, _ in pairs}
        return [{"a": first, "neg": 1 - probs[first], "pos": probs[first]} for first, _ in pairs]

    pairs = [("good", "bad"), ("bad", "good")]
    scored_rows, _ = build_lazy_model(classify_pairs).score_rows(pairs, LoadSpec())
    positive_index = scored_rows.model_task.classes.index("pos")
    np.testing.assert_allclose(scored_rows.probs[:, positive_index], [0.9, 0.1])


@given(st.sampled_from(list(OUTPUT_FORMATTERS)), st.integers(1, 130), st.integers(1, 130))
def test_score_rows_reads_class_absent_from_early_batches(
    format_name, negative_count, positive_count
):
    rows = [{"text": f"bad {i}", "label": "neg"} for i in range(negative_count)]
    rows += [{"text": f"good {i}", "label": "pos"} for i in range(positive_count)]
    format_output = OUTPUT_FORMATTERS[format_name]
    model = build_lazy_model(
        lambda texts: [format_output(compute_positive_prob(text)) for text in texts]
    )
    scored_rows, scorer = model.score_rows(rows, LoadSpec(allow_hard_predictions=True))
    assert (scored_rows.probs.argmax(axis=1) == scored_rows.gold).all()
    assert scorer.classes[scorer.logits([("good, and alone",)]).argmax()] == "pos"


def test_audit_sends_tuples_in_order_of_text_option():
    rows = [{"a": f"a{i}", "b": f"b{i}", "q": f"q{i}", "label": "xy"[i % 2]} for i in range(4)]
    received_texts = []

    def classify_texts(texts):
        received_texts.extend(texts)
        return list("xyxy")

    audit(rows, model=classify_texts, text="q,a,b")
    assert received_texts[0] == ("q0", "a0", "b0")


def test_open_scorer_turns_reward_model_into_position_invariant_judge():
    class LengthRewardModel:
        classes = ("reward",)

        def logits(self, texts):
            assert {question for question, _ in texts} == {"Why?"}
            return [[len(answer)] for _, answer in texts]

    answer_pairs = [("So.", "Because."), ("Because.", "So."), ("So.", "No.")]
    rows = [{"a": left, "q": "Why?", "b": right} for left, right in answer_pairs]
    read_options = ReadOptions(text=("a", "q", "b"), choices={"a": "left", "b": "right"})
    model = build_lazy_model(LengthRewardModel())
    labeled_rows, scorer, _ = model.open_scorer(rows, LoadSpec(read_options=read_options))
    assert list(scorer.classes) == ["left", "right"]
    expected = [[3, 8], [8, 3], [np.nan, np.nan]]
    np.testing.assert_array_equal(scorer.logits(labeled_rows.dataset.get_texts()), expected)
    assert scorer.backend.scorer.reward_scorer.call_count == 3


@pytest.mark.parametrize(
    "format_output", [float, lambda length: {"logit": length}, lambda length: [length / 7]]
)
def test_open_scorer_accepts_single_output_on_any_scale(format_output):
    model = build_lazy_model(lambda texts: [format_output(len(text)) for text in texts])
    _, scorer, _ = model.open_scorer(TEXTS, LoadSpec(allow_hard_predictions=True))
    short_score, long_score = np.diff(scorer.logits([("x" * 7,), ("x" * 21,)])).ravel()
    assert scorer.has_single_output
    assert long_score == pytest.approx(3 * short_score)


def test_open_scorer_gives_constant_judge_one_class_per_choice():
    read_options = ReadOptions(text=("q", "a", "b"), choices={"a": "1st", "b": "2nd"})
    load_spec = LoadSpec(read_options=read_options, allow_hard_predictions=True)
    model = build_lazy_model(lambda texts: ["1st"] * len(texts))
    _, scorer, _ = model.open_scorer([("q", "x", "y")] * 2, load_spec)
    assert list(scorer.classes) == ["1st", "2nd"]


def test_probe_requires_labels_for_class_predicted_only_after_edit():
    def classify_texts(texts):
        return [
            "odd" if text.isupper() else "pos" if "good" in text.lower() else "neg"
            for text in texts
        ]

    with pytest.raises(InputError, match=r"now has 'odd'.* --labels neg,pos,odd"):
        probe(TEXTS[:100], classify_texts, edits="case", max_calls=400)
    result = probe(TEXTS[:100], classify_texts, edits="case", max_calls=400, labels="pos,odd,neg")
    assert result.edits["toward"].tolist() == ["odd"]
