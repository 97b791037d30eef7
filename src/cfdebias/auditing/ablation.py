"""Ablation tests of whether a cue causes a model's false positives or only correlates with them.

The cue (a word or phrase that an audit found) is deleted from misclassified rows. Any deletion
changes some predictions, so a control deletes as many other words from the same rows.
"""

from collections.abc import Sequence
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np
import pandas as pd

from cfdebias.auditing.html_report import get_flag_field_indices
from cfdebias.auditing.model_audit import AblationResult, ModelAudit
from cfdebias.core.dataset import TextDataset
from cfdebias.core.scorer import Scorer, TextRow
from cfdebias.cues import flags
from cfdebias.stats.binomial import compute_sign_test_p_value
from cfdebias.text import spans
from cfdebias.text.tokenize import Words, tokenize_unicode

MAX_ABLATION_CALLS = 4000
MAX_ROWS_PER_FINDING = 50
# The causal role, the number of false positives tested, the number that deleting the cue
# removed, and the number that the control removed.
ABLATION_COLUMNS = ["role", "tested", "stopped", "stopped_by_others"]


def add_ablation_results(audit: ModelAudit, dataset: TextDataset, scorer: Scorer) -> ModelAudit:
    """Run an ablation test for each finding whose cue is a word, a phrase or a word list.

    Args:
        audit: Audit whose findings are tested.
        dataset: The audited rows.
        scorer: The audited model, which scores at most `MAX_ABLATION_CALLS` edited rows.

    Returns:
        A copy of `audit` with `ablations` and `call_count` set, and with `ABLATION_COLUMNS` added
        to `shortcuts`. The columns are None for findings that have no words to delete.
    """
    cue_flags = {
        finding_index: flag
        for finding_index, flag in enumerate(map(flags.parse_flag, audit.shortcuts["flag"]))
        if flag.cue_phrases
    }
    rng = Random(0)
    trials = []
    for finding_index, flag in cue_flags.items():
        error_indices = audit.find_false_positive_indices(finding_index)
        sample_size = min(
            len(error_indices), MAX_ROWS_PER_FINDING, MAX_ABLATION_CALLS // 2 // len(cue_flags)
        )
        for row_index in rng.sample(error_indices, sample_size):
            row = dataset.get_row_texts(row_index)
            ablated_row, control_row = _build_ablated_texts(row, flag, rng)
            # The row is unchanged if the cue is its whole text.
            if ablated_row != row:
                trials.append((finding_index, row_index, ablated_row, control_row))

    edited_rows = list(dict.fromkeys(row for trial in trials for row in trial[2:]))
    predictions = {
        row: audit.flagged_dataset.classes[logits.argmax()]
        for row, logits in zip(edited_rows, scorer.logits(edited_rows), strict=True)
        if not np.isnan(logits).any()
    }
    ablations = {finding_index: list[AblationResult]() for finding_index in cue_flags}
    for finding_index, row_index, ablated_row, control_row in trials:
        if ablated_row in predictions and control_row in predictions:
            ablations[finding_index].append(
                AblationResult(
                    row_index, ablated_row, predictions[ablated_row], predictions[control_row]
                )
            )
    records = [
        _classify_causal_role(finding, ablations[finding.Index])
        if finding.Index in cue_flags
        else [None] * len(ABLATION_COLUMNS)
        for finding in audit.shortcuts.itertuples()
    ]
    shortcuts = audit.shortcuts.join(pd.DataFrame(records, columns=ABLATION_COLUMNS, dtype=object))
    return replace(audit, shortcuts=shortcuts, ablations=ablations, call_count=len(edited_rows))


def _build_ablated_texts(row: TextRow, flag: flags.Flag, rng: Random) -> tuple[TextRow, TextRow]:
    """Return `row` without the cue of `flag`, and `row` without as many random other words.

    Only the fields that `flag` inspects are edited.
    """
    field_indices = get_flag_field_indices(flag, len(row))
    other_words = [
        word
        for field_index in field_indices
        for word in tokenize_unicode(row[field_index])
        if word not in flag.cue_words
    ]
    control_words = rng.sample(other_words, min(len(other_words), len(flag.cue_phrases[0])))

    def delete_phrases(phrases: Sequence[Words]) -> TextRow:
        return tuple(
            spans.delete_cues(text, phrases) if field_index in field_indices else text
            for field_index, text in enumerate(row)
        )

    return delete_phrases(flag.cue_phrases), delete_phrases([(word,) for word in control_words])


def _classify_causal_role(finding: Any, ablations: list[AblationResult]) -> list[Any]:
    """Compute the values of `ABLATION_COLUMNS` for `finding` from its `ablations`.

    The role is "cause" if deleting the cue removes more false positives than the control does
    (one-sided sign test at 5%). It is "bystander", a non-causal correlate, if the upper 95% bound
    of that difference is under half of the finding's excess false positives.
    """
    predictions = [(result.ablated_prediction, result.control_prediction) for result in ablations]
    fixed_mask = np.array(predictions, str).reshape(-1, 2) != finding.favours
    fixed_by_cue, fixed_by_control = fixed_mask.T
    win_count = int((fixed_by_cue > fixed_by_control).sum())
    loss_count = int((fixed_by_cue < fixed_by_control).sum())
    excess_errors = len(ablations) * (1 - finding.rate_elsewhere / finding.rate)
    if compute_sign_test_p_value(win_count, loss_count) <= 0.05:
        role = "cause"
    elif win_count - loss_count + 1.645 * np.sqrt(win_count + loss_count + 1) < excess_errors / 2:
        role = "bystander"
    else:
        role = "unclear"
    return [role, len(ablations), int(fixed_by_cue.sum()), int(fixed_by_control.sum())]
