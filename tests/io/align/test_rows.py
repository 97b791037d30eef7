"""Tests of matching score rows to dataset rows."""

import numpy as np
import pandas as pd
import pytest

from cfdebias import InputError, audit
from cfdebias.io import LoadSpec, read_scored_dataset
from tests.helpers.data import NLI_CLASSES
from tests.helpers.io_samples import (
    GOLD_INDICES,
    NLI_PROBS,
    NLI_ROWS,
    NLI_SCORES,
    NLI_TEXTS,
    PERMUTATION,
    PROB_LISTS,
    ROW_COUNT,
    ROW_IDS,
    SENTIMENT_CLASSES,
    assert_probs_close,
    build_chat_responses,
    build_correct_probs,
    build_labeled_rows,
    build_ranked_entries,
    get_audit_accuracy,
    score_by_length,
)
from tests.helpers.readers import fit_and_parse_input, get_fitted_debiaser, parse_with_debiaser

pytestmark = pytest.mark.filterwarnings("error::cfdebias.InputWarning")
MATCHING_CASES = {
    "an id of any name": (NLI_ROWS.assign(example=ROW_IDS), NLI_SCORES.assign(example=ROW_IDS)),
    "integer-valued floats": (
        NLI_ROWS.assign(id=range(5000, 5024)),
        NLI_SCORES.assign(id=np.arange(5000.0, 5024)),
    ),
    "ids under two names": (NLI_ROWS.assign(pairID=ROW_IDS), NLI_SCORES.assign(id=ROW_IDS)),
    "two columns together": (
        NLI_ROWS.assign(doc=GOLD_INDICES, n=np.arange(ROW_COUNT) // 3),
        NLI_SCORES.assign(doc=GOLD_INDICES, n=np.arange(ROW_COUNT) // 3),
    ),
    "the sentences": (NLI_ROWS, NLI_TEXTS.join(NLI_SCORES)),
    "the sentences in uppercase": (
        NLI_ROWS,
        NLI_TEXTS.map(str.upper).set_axis(["text_a", "text_b"], axis=1).join(NLI_SCORES),
    ),
    "one sentence": (NLI_ROWS, NLI_TEXTS[["hypothesis"]].join(NLI_SCORES)),
}


@pytest.mark.parametrize("case", MATCHING_CASES)
def test_shuffled_scores_are_matched_by_shared_columns(file_writer, case):
    rows, scores = MATCHING_CASES[case]
    assert_probs_close(
        parse_with_debiaser(file_writer(rows, "rows.csv"), file_writer(scores.iloc[PERMUTATION]))
    )


def test_json_keys_are_matched_to_ids(file_writer):
    rows = NLI_ROWS.assign(pairID=ROW_IDS)
    for cells in (
        PROB_LISTS,
        NLI_SCORES.to_dict("records"),
        list(map(build_ranked_entries, PROB_LISTS)),
    ):
        scores_by_id = {ROW_IDS[i]: cells[i] for i in PERMUTATION}
        assert_probs_close(
            parse_with_debiaser(
                rows,
                file_writer(scores_by_id, "a.json"),
                get_fitted_debiaser(use_unnamed_scores=True),
            )
        )
    square_scores = file_writer({ROW_IDS[i]: PROB_LISTS[i] for i in (2, 0, 1)}, "a.json")
    assert_probs_close(
        fit_and_parse_input(rows[:3], square_scores, labels=NLI_CLASSES), NLI_PROBS[:3]
    )
    with pytest.raises(InputError, match="lacks 21 of the 24"):
        fit_and_parse_input(rows, square_scores, labels=NLI_CLASSES)


def test_pandas_index_is_used_or_rejected_but_never_ignored(file_writer):
    shuffled_scores = NLI_SCORES.iloc[PERMUTATION]
    for scores in (shuffled_scores, file_writer(shuffled_scores, index=True)):
        for rows in (NLI_ROWS, NLI_TEXTS):
            with pytest.raises(InputError, match=r"by the index.*--id position.*--id index"):
                fit_and_parse_input(rows, scores)
        assert_probs_close(fit_and_parse_input(NLI_ROWS, scores, id="index"))
        assert_probs_close(
            fit_and_parse_input(
                NLI_ROWS.iloc[PERMUTATION].reset_index(drop=True), scores, id="position"
            ),
            NLI_PROBS[PERMUTATION],
        )
        assert_probs_close(fit_and_parse_input(NLI_TEXTS.iloc[::-1], scores), NLI_PROBS[::-1])
    with pytest.raises(InputError, match="another by the index"):
        fit_and_parse_input(NLI_TEXTS.iloc[PERMUTATION], NLI_SCORES)
    assert_probs_close(
        fit_and_parse_input(NLI_TEXTS.iloc[PERMUTATION], NLI_SCORES, id="index"),
        NLI_PROBS[PERMUTATION],
    )
    with pytest.raises(InputError, match="column 'index'"):
        fit_and_parse_input(NLI_TEXTS, NLI_PROBS, id="index")
    assert_probs_close(
        fit_and_parse_input(
            NLI_TEXTS.iloc[PERMUTATION[:9]], shuffled_scores[:9].reset_index(drop=True)
        ),
        NLI_PROBS[PERMUTATION[:9]],
    )


@pytest.mark.parametrize("orient", ["frame", "index", "columns", "split"])
@pytest.mark.parametrize("order", [PERMUTATION, PERMUTATION[::-1]])
def test_saved_index_is_matched_to_index_in_any_format(file_writer, orient, order):
    rows = file_writer(NLI_TEXTS.iloc[PERMUTATION], index=True)
    for scores in (NLI_SCORES.iloc[order], pd.DataFrame({"probs": PROB_LISTS}).iloc[order]):
        output = (
            scores if orient == "frame" else file_writer(scores.to_json(orient=orient), "a.json")
        )
        assert_probs_close(
            fit_and_parse_input(rows, output, labels=None if "neutral" in scores else NLI_CLASSES),
            NLI_PROBS[PERMUTATION],
        )


@pytest.mark.parametrize("ids", [ROW_IDS, range(7000, 7000 + ROW_COUNT)])
@pytest.mark.parametrize("score_id_column", [None, "index", "row_id", "example"])
@pytest.mark.parametrize("row_id_column", [None, "id", "key", "item"])
def test_ids_are_matched_under_different_names_or_as_index(ids, score_id_column, row_id_column):
    def assign_ids(table, name):
        return table.assign(**{name: ids}) if name else table.set_axis(ids)

    assert_probs_close(
        fit_and_parse_input(
            assign_ids(NLI_TEXTS, row_id_column),
            assign_ids(NLI_SCORES, score_id_column).iloc[PERMUTATION],
        )
    )


def test_ranks_and_unrelated_ids_do_not_reorder_scores():
    rows = NLI_TEXTS.assign(id=range(ROW_COUNT), item=ROW_IDS)
    assert_probs_close(
        fit_and_parse_input(
            rows, NLI_SCORES.assign(rank=PERMUTATION, request=[f"call{i}" for i in PERMUTATION])
        )
    )


def test_shared_gold_labels_confirm_shuffled_index():
    scores = NLI_SCORES.assign(gold_label=NLI_ROWS.label).iloc[PERMUTATION]
    rows = NLI_ROWS.rename(columns={"label": "gold_label"})
    assert_probs_close(fit_and_parse_input(rows, scores))
    with pytest.raises(InputError, match="different orders"):
        fit_and_parse_input(rows, scores.set_axis(PERMUTATION[::-1]))


def test_duplicate_index_and_truncated_texts_match_by_position():
    assert_probs_close(
        fit_and_parse_input(NLI_TEXTS.set_axis(np.arange(ROW_COUNT) % 12), NLI_SCORES)
    )
    assert_probs_close(
        fit_and_parse_input(NLI_TEXTS, NLI_TEXTS.map(lambda text: text[:12]).join(NLI_SCORES))
    )
    with pytest.raises(InputError, match="another split"):
        fit_and_parse_input(
            NLI_TEXTS, NLI_TEXTS.replace("cook", "chef", regex=True).join(NLI_SCORES)
        )


def test_row_numbers_are_not_matched_to_other_id_column(file_writer):
    rows = NLI_TEXTS.assign(id=PERMUTATION)
    assert_probs_close(fit_and_parse_input(rows, file_writer(NLI_SCORES, index=True)))
    for scores in (
        NLI_SCORES.assign(index=range(ROW_COUNT)),
        NLI_SCORES.assign(idx=range(ROW_COUNT)),
    ):
        with pytest.raises(InputError, match="one way by position and another by i"):
            fit_and_parse_input(rows, scores)
        assert_probs_close(fit_and_parse_input(rows, scores, id="position"))
        assert_probs_close(fit_and_parse_input(rows, scores, id="index"), NLI_PROBS[PERMUTATION])
    assert_probs_close(
        fit_and_parse_input(rows, NLI_SCORES.assign(id=range(ROW_COUNT))), NLI_PROBS[PERMUTATION]
    )


def test_conflicting_keys_require_id_option():
    rows = NLI_ROWS.assign(id=ROW_IDS)
    scores = NLI_TEXTS.iloc[PERMUTATION].reset_index(drop=True).join(NLI_SCORES)
    with pytest.raises(InputError, match=r"disagree.*--id"):
        fit_and_parse_input(rows, scores.assign(id=ROW_IDS))
    assert_probs_close(fit_and_parse_input(rows, scores.assign(id=ROW_IDS), id="id"))
    with pytest.raises(InputError, match="different orders"):
        fit_and_parse_input(
            NLI_ROWS.assign(genre=GOLD_INDICES), NLI_SCORES.assign(genre=GOLD_INDICES[PERMUTATION])
        )


def test_id_position_matches_by_row_order(cli):
    records = [{"id": f"chat-{i}", **record} for i, record in enumerate(build_chat_responses())]
    assert cli.is_fixed_by(
        f"ids.csv --logits {cli.write_input('b.jsonl', records)}", "--id position"
    )
    assert get_audit_accuracy("ids.csv", records, id="position") == 100
    with pytest.raises(InputError, match="has 23 rows"):
        audit("ids.csv", records[1:], id="position")


def test_id_position_prefers_shared_position_column():
    rows, probs = (
        table.assign(position=ROW_IDS)
        for table in (build_labeled_rows(SENTIMENT_CLASSES), build_correct_probs(SENTIMENT_CLASSES))
    )
    assert get_audit_accuracy(rows, probs[::-1], id="position") == 100


def test_scores_indexed_by_texts_are_matched():
    rows = ["ccc", "a", "bb", "a"]
    scored_dataset = read_scored_dataset(rows, score_by_length(rows), LoadSpec())
    np.testing.assert_allclose(scored_dataset.probs[:, 1], [3 / 4, 1 / 2, 2 / 3, 1 / 2])
