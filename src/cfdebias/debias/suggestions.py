"""The `fit` commands that an audit report suggests.

Each command is simulated on the audited rows, and suggested only if it reduces its finding.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from cfdebias.auditing.class_bias import compute_class_rate_gaps
from cfdebias.auditing.model_audit import ModelAudit
from cfdebias.auditing.text_report import SCORES_REQUIRED_MESSAGE, FixSuggestion
from cfdebias.core.metrics import count_fixed_and_regressed
from cfdebias.debias.queries.guarded import ConditionalLogitAdjustment
from cfdebias.debias.queries.shortcut_selection import (
    AUTO,
    CLASS_SEPARATOR,
    build_shortcuts_from_audit,
    select_shortcuts,
)

# Tried in order if the default tolerance permits no improvement.
FALLBACK_TOLERANCES = (10, 20, 50)
# Maps the values of --shortcuts and --tolerance to a shell command.
CommandFormatter = Callable[[str, int | None], str]


def iter_suggestions(
    audit: ModelAudit, format_command: CommandFormatter
) -> Iterator[FixSuggestion]:
    """Suggest corrections for the findings of an audit.

    Args:
        audit: The audit of a model.
        format_command: Builds the shell command of a suggestion.

    Yields:
        One suggestion for all findings together, and then one for each finding.
    """
    if not audit.has_scores:
        yield from [FixSuggestion(SCORES_REQUIRED_MESSAGE)] * (1 + len(audit.shortcuts))
        return
    findings = list(audit.shortcuts.itertuples())
    # Cache the masks of all flags in one pass over the texts.
    audit.flagged_dataset.get_flag_mask([finding.flag for finding in findings])
    query = ConditionalLogitAdjustment(build_shortcuts_from_audit(audit))
    corrected_audit = _fit_and_apply_query(audit, query)
    reduced_count = sum(
        _measure_finding(corrected_audit, finding) < _measure_finding(audit, finding)
        for finding in findings
    )
    if reduced_count:
        yield FixSuggestion(
            f"This command fits a debiaser that shrinks {reduced_count} of the {len(findings)}, "
            f"without retraining. {_format_prediction_changes(audit, corrected_audit)}",
            format_command(AUTO, None),
        )
    else:
        yield FixSuggestion("The default debiaser shrinks none of them. See each one's details.")
    for finding in findings:
        yield _build_suggestion(audit, finding, format_command)


def _build_suggestion(
    audit: ModelAudit, finding: Any, format_command: CommandFormatter
) -> FixSuggestion:
    """Suggest the smallest tolerance that reduces `finding`, or explain why none does."""
    spec = finding.flag if finding.shuns else f"{finding.flag}{CLASS_SEPARATOR}{finding.favours}"
    (shortcut,) = select_shortcuts([spec], audit.flagged_dataset)
    original_effect = _measure_finding(audit, finding)
    for tolerance in (
        None,
        *(value for value in FALLBACK_TOLERANCES if value > shortcut.tolerance),
    ):
        query = ConditionalLogitAdjustment([shortcut], tolerance)
        corrected_audit = _fit_and_apply_query(audit, query)
        corrected_effect = _measure_finding(corrected_audit, finding)
        if corrected_effect < original_effect:
            quantity = "the largest gap, in points," if finding.shuns else "these mistakes"
            tolerance_note = ", with a larger tolerance than the default" if tolerance else ""
            return FixSuggestion(
                f"This command takes {quantity} from {original_effect:,.0f} to "
                f"{corrected_effect:,.0f}{tolerance_note}. "
                f"{_format_prediction_changes(audit, corrected_audit)}",
                format_command(spec, tolerance),
            )
    reason = (
        query.skipped_shortcuts[0].reason
        if query.skipped_shortcuts
        else "no safe penalty stops a mistake"
    )
    return FixSuggestion(f"No change to the scores removes this one: {reason}.")


def _fit_and_apply_query(audit: ModelAudit, query: ConditionalLogitAdjustment) -> ModelAudit:
    """Fit `query` on the audited rows, and return a copy of `audit` with its predictions."""
    classes = query.fit(audit.flagged_dataset).effects(audit.flagged_dataset).argmax(axis=1)
    return replace(audit, predictions=replace(audit.predictions, predicted_classes=classes))


def _measure_finding(audit: ModelAudit, finding: Any) -> float:
    """Return the false-positive count of `finding`, or for a class bias the largest rate gap."""
    if finding.shuns:
        return max(abs(compute_class_rate_gaps(audit.predictions)))
    return len(audit.find_false_positive_indices(finding.Index))


def _format_prediction_changes(audit: ModelAudit, corrected_audit: ModelAudit) -> str:
    """Report the fixed and regressed rows. Duplicate rows count once, as they do in `audit`."""
    predictions = audit.predictions
    row_mask = predictions.included_mask
    fixed_count, regressed_count = count_fixed_and_regressed(
        predictions.predicted_classes[row_mask],
        corrected_audit.predictions.predicted_classes[row_mask],
        predictions.gold_labels[row_mask],
        predictions.task,
    )
    return f"Of all the rows, it mends {fixed_count:,} and breaks {regressed_count:,}."
