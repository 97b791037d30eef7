"""Audit of a model's errors: its shortcuts, and the tests that had too few rows to detect one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from cfdebias.auditing import association
from cfdebias.auditing.association import (
    FALSE_DISCOVERY_RATE,
    FAMILY_FDR_WEIGHTS,
    LabeledPredictions,
    Mask,
)
from cfdebias.auditing.class_bias import find_class_bias
from cfdebias.auditing.judge_bias import JudgeBiases
from cfdebias.core.arrays import clipped_log
from cfdebias.core.metrics import is_prediction_correct
from cfdebias.core.scorer import TextRow
from cfdebias.cues import flags
from cfdebias.cues.candidates import MIN_ROWS, CandidateFlags
from cfdebias.cues.flagged_data import FlaggedDataset
from cfdebias.text.language import is_english_corpus

SHORTCUT_COLUMNS = [
    "name",
    "kind",
    "favours",
    "rows",
    "mistakes",
    "rate",
    "rate_elsewhere",
    "low",
    "high",
    "q",
    "flag",
    "echoes",
    "shuns",
]
# A test is underpowered if it cannot detect this increase in the false-positive rate, in points.
MIN_DETECTABLE_EFFECT = 15


class AblationResult(NamedTuple):
    """The predictions for a false positive after its cue is deleted.

    Attributes:
        row_index: Index of the row in the audited dataset.
        ablated_texts: The row's texts without the cue.
        ablated_prediction: Class predicted for `ablated_texts`.
        control_prediction: Class predicted when other words are deleted instead of the cue.
    """

    row_index: int
    ablated_texts: TextRow
    ablated_prediction: str
    control_prediction: str


@dataclass(frozen=True)
class ModelAudit:
    """The result of `run_audit`.

    Attributes:
        flagged_dataset: The audited rows.
        predictions: The model's predicted classes and the gold labels.
        has_scores: Whether the model returned scores, and not only predicted classes.
        shortcuts: Table of `SHORTCUT_COLUMNS`, strongest finding first.
        test_count: Number of tests that were run.
        unlisted_count: Number of findings omitted because of `association.MAX_FINDINGS`.
        underpowered_tests: Default flags (negation, overlap, length, groups) with too few rows to
            test. Each record has the keys `name`, `favours`, `rows` and `rows_needed`.
        is_english: Whether the texts are English. If not, the negation word lists do not apply.
        ablations: Ablation results by index into `shortcuts`.
        call_count: Number of edited rows that the ablations sent to the model.
        no_prediction_count: Number of rows excluded because the model returned no prediction.
        judge_biases: Result of `measure_judge_biases`. Empty unless the model is a judge.
    """

    flagged_dataset: FlaggedDataset
    predictions: LabeledPredictions
    has_scores: bool
    shortcuts: pd.DataFrame
    test_count: int
    unlisted_count: int
    underpowered_tests: list[dict[str, Any]]
    is_english: bool
    ablations: Mapping[int, list[AblationResult]] = field(default_factory=dict)
    call_count: int = 0
    no_prediction_count: int = 0
    judge_biases: JudgeBiases = field(default_factory=dict)

    def build_summary(self) -> dict[str, Any]:
        """Build the JSON summary, which has everything but the findings. Accuracy is in percent."""
        predictions = self.predictions
        candidates = self.flagged_dataset.get_candidates()
        correct_mask = is_prediction_correct(
            predictions.predicted_classes, predictions.gold_labels, predictions.task
        )
        return {
            "rows": len(self.flagged_dataset),
            "copies": int((~predictions.included_mask).sum()),
            "classes": list(self.flagged_dataset.classes),
            "accuracy": float(100 * correct_mask.mean()),
            "tests": self.test_count,
            "false_discovery_rate": FALSE_DISCOVERY_RATE,
            "unlisted": self.unlisted_count,
            "too_few_rows": self.underpowered_tests,
            "rare_words": candidates.rare_word_count,
            "rare_values": candidates.rare_value_count,
            "english": self.is_english,
            "calls": self.call_count,
            "unanswered": self.no_prediction_count,
            **self.judge_biases,
        }

    def find_false_positive_indices(self, finding_index: int) -> list[int]:
        """Return the indices of the flagged false positives of the finding at `finding_index`."""
        spec, class_name = self.shortcuts.loc[finding_index, ["flag", "favours"]]
        # A class-bias finding has no candidate flag, and applies to all rows.
        flag_mask = self.flagged_dataset.get_candidates().get_flag_masks([spec]).get(spec, True)
        class_index = self.flagged_dataset.classes.index(class_name)
        return np.flatnonzero(
            flag_mask
            & (self.predictions.predicted_classes == class_index)
            & self.predictions.compute_negative_mask(class_index)
        ).tolist()


def run_audit(
    dataset: FlaggedDataset, row_mask: Mask | bool = True, *, has_scores: bool = True
) -> ModelAudit:
    """Find the flags that are associated with a model's false positives.

    Args:
        dataset: Labeled rows with the model's probabilities.
        row_mask: Rows to audit, or True for all rows.
        has_scores: False if the probabilities only encode hard predictions.

    Returns:
        The audit, without ablations or judge biases. A class bias is listed first.
    """
    candidates = dataset.get_candidates()
    predictions = LabeledPredictions.from_flagged_dataset(dataset, row_mask)
    findings, test_count = association.find_associations(candidates, predictions)
    top_findings, unlisted_count = association.select_top_findings(findings)
    records = top_findings.assign(shuns="").to_dict("records")
    cue_counts = np.bincount(
        candidates.matrix[:, top_findings["column"].to_numpy()].indices, minlength=len(dataset)
    )
    scores = clipped_log(dataset.main) if has_scores else None
    if class_bias := find_class_bias(scores, predictions, cue_counts):
        records.insert(0, {**class_bias, "flag": flags.ALL_ROWS_FLAG, "echoes": []})
    for record in records:
        flag = flags.parse_flag(record["flag"])
        record |= {"name": flag.name, "kind": flag.category}
    is_english = is_english_corpus(dataset.second)
    excluded_specs = {*findings["flag"], *(() if is_english else ("negation", "negation_not"))}
    return ModelAudit(
        flagged_dataset=dataset,
        predictions=predictions,
        has_scores=has_scores,
        shortcuts=pd.DataFrame(records, columns=SHORTCUT_COLUMNS),
        test_count=test_count,
        unlisted_count=unlisted_count,
        underpowered_tests=_find_underpowered_tests(candidates, predictions, excluded_specs),
        is_english=is_english,
    )


def _find_underpowered_tests(
    candidates: CandidateFlags, predictions: LabeledPredictions, excluded_specs: set[str]
) -> list[dict[str, Any]]:
    """List the default flags, except `excluded_specs`, that have too few rows to test.

    Each flag is checked for the class that it correlates with most: the class for which it flags
    the smallest fraction of the negatives.
    """
    default_indices = np.flatnonzero(candidates.families == "usual")
    tests = association.count_false_positives(
        candidates.matrix[:, default_indices], predictions, only_testable=False
    )
    negative_counts = tests["all_rows"].clip(lower=1)
    # The sample size for 80% power to distinguish the false-positive rate p1 from the base rate p0,
    # at the significance level that a single discovery must reach.
    p0 = tests["all_mistakes"] / negative_counts
    p1 = (p0 + MIN_DETECTABLE_EFFECT / 100).clip(upper=1)
    alpha = FALSE_DISCOVERY_RATE * FAMILY_FDR_WEIGHTS["usual"] / sum(FAMILY_FDR_WEIGHTS.values())
    z_alpha, z_beta = stats.norm.isf([alpha / len(tests), 0.2])
    margin = z_alpha * np.sqrt(p0 * (1 - p0)) + z_beta * np.sqrt(p1 * (1 - p1))
    tests = tests.assign(
        required_rows=np.maximum(np.ceil((100 * margin / MIN_DETECTABLE_EFFECT) ** 2), MIN_ROWS),
        fraction=tests["rows"] / negative_counts,
    )
    tests = tests.sort_values("fraction", kind="stable").drop_duplicates("column")
    return [
        {
            "name": flags.parse_flag(spec).name,
            "favours": predictions.task.classes[test.k],
            "rows": int(test.rows),
            "rows_needed": int(test.required_rows),
        }
        for test in tests.sort_values("column").itertuples()
        if test.rows < test.required_rows
        and (spec := candidates.specs[default_indices[test.column]]) not in excluded_specs
    ]
