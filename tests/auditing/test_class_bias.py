"""Tests of the detection and removal of a class bias that is independent of the text."""

import pytest

from cfdebias import Debiaser, audit
from tests.helpers.audit_corpora import generate_calibrated_corpus

pytestmark = pytest.mark.filterwarnings("ignore::cfdebias.InputWarning")


@pytest.mark.parametrize("logit_shift", [[0, -9, 0], [2, 0, 0]])
def test_class_bias_is_ranked_first_and_removed_by_auto(logit_shift):
    class_priors = [0.2, 0.45, 0.35]
    rows, logits = generate_calibrated_corpus(class_priors, signal_strength=1.2, seed=0)
    test_rows, test_logits = generate_calibrated_corpus(class_priors, signal_strength=1.2, seed=1)
    biased_logits = logits + logit_shift
    predictions = biased_logits.idxmax(axis=1)
    count_gaps = predictions.value_counts().sub(rows["label"].value_counts(), fill_value=0)
    for findings in (audit(rows, biased_logits), audit(rows, predictions.tolist())):
        finding = findings.iloc[0]
        assert finding[["name", "favours", "shuns"]].tolist() == [
            "everywhere",
            count_gaps.idxmax(),
            count_gaps.idxmin(),
        ]
        assert finding["rate"] == pytest.approx(100 * (predictions == finding["favours"]).mean())
        assert finding["rate_elsewhere"] == pytest.approx(
            100 * (rows["label"] == finding["favours"]).mean()
        )
    debiaser = Debiaser(shortcuts="auto").fit(rows, biased_logits)
    metrics = debiaser.evaluate(test_rows, test_logits + logit_shift)
    bayes_accuracy = 100 * (test_logits.idxmax(axis=1) == test_rows["label"]).mean()
    assert metrics["plain"] + 8 < bayes_accuracy < metrics["debiased"] + 2
    constrained_debiaser = Debiaser(shortcuts="auto", tolerance=5).fit(rows, biased_logits)
    class_metrics = constrained_debiaser.evaluate(rows, biased_logits)["classes"]
    bias_aligned_metrics = class_metrics[finding["favours"]]
    assert 0 < bias_aligned_metrics["plain"] - bias_aligned_metrics["debiased"] <= 5


@pytest.mark.parametrize("class_priors", [[0.9, 0.1], [0.65, 0.35], [0.7, 0.2, 0.05, 0.05]])
@pytest.mark.parametrize("signal_strength", [0.3, 1.0])
def test_class_bias_is_not_reported_for_calibrated_model(class_priors, signal_strength):
    rows, logits = generate_calibrated_corpus(class_priors, signal_strength, seed=0)
    predictions = logits.idxmax(axis=1)
    assert (predictions == "a").mean() > (rows["label"] == "a").mean() + 0.03
    assert audit(rows, logits).empty
    assert audit(rows, predictions.tolist()).empty
