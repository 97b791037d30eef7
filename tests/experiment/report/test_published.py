"""The published numbers, and the comparison of an experiment with them."""

import re

import pytest

from cfdebias import Debiaser
from cfdebias.experiment.report import published
from tests.helpers.data import REPOSITORY_ROOT
from tests.helpers.experiment_results import build_published_results

# The start of each table's first row in paper.txt, and the table's line count.
TABLE_LOCATIONS = {
    1: ("Baseline\t84.83", 17),
    2: ("baseline\tE", 18),
    3: ("ishan/", 9),
    4: ("train\t392,702", 15),
    5: ("Reweight Baseline", 3),
    6: ("baseline + TIE _A\t84.82", 19),
    7: ("ce_adverb", 30),
}
TABLE_3_HANS_SCORES = {
    "roberta-large-mnli": {"plain": 73.13, "tie": 73.96, "te": 75.07},
    "bart-large-mnli": {"plain": 71.36, "tie": 72.39, "te": 73.71},
}


@pytest.mark.parametrize("number", TABLE_LOCATIONS)
def test_published_table_matches_paper_text(real_data_directory, number):
    lines = (real_data_directory / "paper.txt").read_text().splitlines()
    first_row_prefix, line_count = TABLE_LOCATIONS[number]
    start = next(i for i, line in enumerate(lines) if line.startswith(first_row_prefix))
    cells = [cell for line in lines[start : start + line_count] for cell in line.split("\t")[1:]]
    matches = [re.match(r"(-?\d[\d.]*)(\*?)", cell.replace(",", "")) for cell in cells]
    expected = [(float(match[1]), match[2]) for match in matches if match]
    actual = published.get_published_table(number)[["value", "star"]].itertuples(index=False)
    assert list(actual) == expected


def test_score_comparison_includes_only_systems_with_paper_setup():
    results = build_published_results(
        row_filter="method == 'poe' and split == 'paws' and table == 1", shift=3
    )
    table = published.build_score_comparison_table(results)
    outliers = {
        (row[0], row[1], round(row[4].mean, 2)) for row in table.data_rows if row[5] == "no"
    }
    assert outliers == {(title, "QQP PAWS", 3) for title in ("PoE", "PoE + TIE", "PoE + TE")}
    assert "within 3.00 points" in published.summarize_agreement(table)
    assert published.build_gain_comparison_table(results) is None

    results = build_published_results(encoder="tiny")
    table = published.build_score_comparison_table(results)
    assert [row for row in table.rows if isinstance(row, str)] == ["Table 3"]
    assert "the encoder is not BERT-base" in published.build_gain_comparison_table(results).caption


@pytest.mark.parametrize("model", TABLE_3_HANS_SCORES)
def test_committed_logits_reproduce_table_3(real_data_directory, model):
    logits_directory = REPOSITORY_ROOT / "results/reference/existing/logits" / model / "seed0"
    data_directory = real_data_directory / "data/mnli"
    for query in ("tie", "te"):
        debiaser = Debiaser("mnli", query=query)
        debiaser.fit(
            data_directory / "dev_matched.jsonl.gz", logits_directory / "dev_matched.csv.gz"
        )
        metrics = debiaser.evaluate(
            data_directory / "hans.jsonl.gz", logits_directory / "hans.csv.gz"
        )
        expected = [TABLE_3_HANS_SCORES[model]["plain"], TABLE_3_HANS_SCORES[model][query]]
        assert [metrics["plain"], metrics["debiased"]] == pytest.approx(expected, abs=0.15)
