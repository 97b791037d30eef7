"""The report of a repair: held-out accuracy, the regression check, text and the model card.

A `RepairReport` has the structure of `repair.json`. This module does not import torch.
"""

import json
import math
from collections.abc import Iterator
from textwrap import indent, shorten
from typing import TYPE_CHECKING, Any

import numpy as np
import yaml

from cfdebias.core.errors import WorseError
from cfdebias.core.metrics import is_prediction_correct
from cfdebias.io import LabeledRows
from cfdebias.render.terminal import format_terminal_table, wrap_paragraph
from cfdebias.stats.paired_gain import compute_paired_verdict

if TYPE_CHECKING:
    from cfdebias.models.repair.outputs import OutputSpec
    from cfdebias.models.repair.trainer import RepairResult

# Lower agreement, or a larger accuracy loss in percentage points, causes a warning.
MIN_AGREEMENT_PERCENT = 90
MAX_ACCURACY_LOSS = 2
EXTREME_TERM_COUNT = 4  # terms shown at each end of a table of terms
SUBSET_LABELS = {
    "own_words": "… of a row's own words",
    "added": "… of a sentence that we added to a row",
    "sentences": "… of our sentences by themselves",
    "unseen_terms": "… of held-out terms, before they were trained on too",
}

RepairReport = dict[str, Any]


def compute_held_out_accuracy(
    result: "RepairResult", output_spec: "OutputSpec", labeled_rows: LabeledRows
) -> RepairReport | None:
    """Compute the accuracy before and after a repair, on the held-out rows that have a label.

    Args:
        result: The held-out rows and their logits.
        output_spec: Defines how logits become classes.
        labeled_rows: Source of the labels, which are matched to the held-out rows by text.

    Returns:
        The `accuracy` entry of `repair.json`: the row count, both accuracies in percent, and the
        counts of fixed (`mended`) and regressed (`broken`) rows. None if no held-out row has a
        label.
    """
    labeled_mask = labeled_rows.gold >= 0
    texts = labeled_rows.dataset.select_rows(labeled_mask).get_texts()
    label_by_text = dict(zip(texts, labeled_rows.gold[labeled_mask], strict=True))
    row_indices = [i for i, row in enumerate(result.held_out_rows) if row in label_by_text]
    if not row_indices:
        return None
    gold = np.array([label_by_text[result.held_out_rows[i]] for i in row_indices])
    task = labeled_rows.class_mapping.scored_task
    class_by_output = np.array(
        [task.classes.index(name) for name in labeled_rows.class_mapping.column_classes.values()]
    )
    correct_before, correct_after = (
        is_prediction_correct(
            class_by_output[output_spec.predict_classes(logits[row_indices])], gold, task
        )
        for logits in (result.logits_before, result.logits_after)
    )
    return {
        "rows": len(row_indices),
        "before": float(100 * correct_before.mean()),
        "after": float(100 * correct_after.mean()),
        "mended": int((correct_after > correct_before).sum()),
        "broken": int((correct_after < correct_before).sum()),
    }


def validate_no_regression(report: RepairReport, max_loss: float) -> None:
    """Reject a repair that collapsed the model or significantly lowered its accuracy.

    Args:
        report: The repair's report.
        max_loss: Accepted loss of held-out accuracy, in percentage points.

    Raises:
        WorseError: If the repair is rejected. The message includes the formatted report.
    """
    off_target = report["strays"]
    accuracy = report["accuracy"]
    accuracy_loss = _compute_accuracy_loss(report)
    if off_target["ruined"]:
        reason = (
            f"The model collapsed in training: on {off_target['rows']:,} rows, "
            f"{off_target['percent']:.1f}% of its predictions match neither the original model's "
            "nor those with the cues ignored. Nothing was saved. Lower --learning-rate from "
            f"{report['training']['learning_rate']:g}, or pass more rows."
        )
    elif (
        accuracy_loss > max_loss
        and compute_paired_verdict(accuracy["mended"], accuracy["broken"]) == "worse"
    ):
        reason = (
            f"The repair significantly lowers accuracy: {accuracy['mended']:,} held-out row(s) "
            f"were fixed and {accuracy['broken']:,} regressed. Nothing was saved. To accept that, "
            f"for fairness or for a gain on other rows, pass --max-loss {math.ceil(accuracy_loss)} "
            "(max_loss= in Python)."
        )
    else:
        return
    raise WorseError(f"{format_repair_report(report)}\n\n{wrap_paragraph(reason)}")


def _compute_accuracy_loss(report: RepairReport) -> float:
    """Return the loss of held-out accuracy in `report` in percentage points, or 0 if unlabeled."""
    accuracy = report["accuracy"]
    return 100 * (accuracy["broken"] - accuracy["mended"]) / accuracy["rows"] if accuracy else 0


def iter_repair_warnings(report: RepairReport) -> Iterator[str]:
    """Yield a message for each problem in `report` to review before the model is used."""
    agreement = report["agreement"]["percent"]
    suggestion = "Check that the cue is not a valid predictor of a class; more rows may also help."
    if (accuracy_loss := _compute_accuracy_loss(report)) > MAX_ACCURACY_LOSS:
        yield (
            f"The repair costs {accuracy_loss:.1f} points of accuracy on the held-out rows. "
            f"{suggestion}"
        )
    elif agreement < MIN_AGREEMENT_PERCENT:
        yield (
            f"The repair changes {100 - agreement:.1f}% of the predictions on the held-out rows. "
            f"{suggestion}"
        )
    quantity = "the score's range" if report["outputs"] == "score" else "the predictions"
    for edit_metrics in report["edits"]:
        name = _format_edit_name(edit_metrics)
        if not edit_metrics["rows"]:
            yield f"{name} applies to no held-out row, so it was not evaluated. Pass more rows."
        for flip_rates, scope in (
            (edit_metrics, ""),
            (edit_metrics["sentences"], " on the template sentences"),
        ):
            if flip_rates["rows"] and flip_rates["after"] > max(2, flip_rates["before"] / 2):
                yield (
                    f"{name} still changes {flip_rates['after']:.1f}% of {quantity}{scope}, "
                    f"against {flip_rates['before']:.1f}% before the repair. Pass more rows, or "
                    "increase --epochs or --layers."
                )
    if truncated_count := report["training"]["truncated"]:
        yield f"Truncated {truncated_count:,} over-long text(s), which may have removed their edit."


def format_repair_report(report: RepairReport) -> str:
    """Format `report` for a terminal: the training setup, the metrics and the scores by term."""
    training = report["training"]
    summary = (
        f"Ignoring {', '.join(report['ignore'])}. "
        f"Trained the top {training['layers']} layer(s) for {training['epochs']} epoch(s) on "
        f"{training['rows']:,} rows and their edits, with no labels."
    )
    term_tables = []
    for edit_metrics in report["edits"]:
        if edit_metrics["reached"] < training["rows"]:
            summary += (
                f" Rows with words that {_format_edit_name(edit_metrics)} edits: "
                f"{edit_metrics['reached']:,}."
            )
        if edit_metrics["terms"]:
            term_tables.append(_format_terms_table(edit_metrics, report["outputs"]))
    if report["outputs"] == "score":
        summary += (
            " A move of the score is a share of its range, from the 5th to the 95th percentile."
        )
    elif report["scores"]:
        summary += f" All outputs were trained, and the figures are of {report['scores']}."
    elif report["outputs"] == "labels":
        summary += " A flip is of any output. Labels are checked only if --scores names theirs."
    metrics_table = format_terminal_table(
        ["On held-out rows, in %", "Rows", "Before", "After"], [*_iter_table_rows(report)]
    )
    return "\n\n".join([wrap_paragraph(summary), metrics_table, *term_tables])


def _format_edit_name(edit_metrics: RepairReport) -> str:
    return shorten(edit_metrics["name"], 50)


def _iter_table_rows(report: RepairReport) -> Iterator[list[str]]:
    def format_row(label: str, metrics: RepairReport) -> list[str]:
        values = metrics.get("before"), metrics.get("after", metrics.get("percent"))
        cells = ("" if value is None else f"{value:.1f}" for value in values)
        return [label, f"{metrics['rows']:,}", *cells]

    is_scalar = report["outputs"] == "score"
    for edit_metrics in report["edits"]:
        yield format_row(
            f"{'Move' if is_scalar else 'Flips'}: {_format_edit_name(edit_metrics)}", edit_metrics
        )
        for subset, label in SUBSET_LABELS.items():
            # Without added sentences, the "own_words" row would repeat the edit's first row.
            if edit_metrics[subset]["rows"] and (
                subset != "own_words" or edit_metrics["added"]["rows"]
            ):
                yield format_row(label, edit_metrics[subset])
    yield format_row(
        "Pairs of rows ranked as before" if is_scalar else "Agreement with the old model",
        report["agreement"],
    )
    if 0 < report["untouched"]["rows"] < report["agreement"]["rows"]:
        yield format_row("… on rows without the cue", report["untouched"])
    if report["accuracy"]:
        yield format_row("Accuracy", report["accuracy"])


def _format_terms_table(edit_metrics: RepairReport, output_type: str) -> str:
    """Tabulate the terms of `edit_metrics` that the original model scored highest and lowest."""
    format_spec = ".2f" if output_type == "score" else ".1f"
    rows = [
        [entry["term"], format(entry["before"], format_spec), format(entry["after"], format_spec)]
        for entry in edit_metrics["terms"]
    ]
    if (omitted_count := len(rows) - 2 * EXTREME_TERM_COUNT) > 1:
        rows[EXTREME_TERM_COUNT:-EXTREME_TERM_COUNT] = [
            [f"… {omitted_count} more in repair.json", "", ""]
        ]
    quantity = "Mean score" if output_type == "score" else f"Mean % for {edit_metrics['score']}"
    scope = "in our sentences" if edit_metrics["sentences"]["rows"] else "in the rows"
    return format_terminal_table([f"{quantity}, by term {scope}", "Before", "After"], rows)


def format_model_card(report: RepairReport, inherited_metadata: RepairReport) -> str:
    """Format the `README.md` of a repaired model.

    User-supplied names appear only in YAML and in indented blocks, where Markdown is not parsed.

    Args:
        report: The repair's report.
        inherited_metadata: Front matter to copy from the source model's card.

    Returns:
        Markdown with YAML front matter.
    """
    front_matter = {
        "library_name": "transformers",
        "pipeline_tag": "text-classification",
        **inherited_metadata,
        "base_model": report["model"],
        "tags": ["cfdebias"],
    }
    report_keys = {"base model": "model", "ignores": "ignore", "classes": "classes"}
    summary = "\n".join(f"{label}: {json.dumps(report[key])}" for label, key in report_keys.items())
    report_text = "\n\n".join(
        [format_repair_report(report), *map(wrap_paragraph, iter_repair_warnings(report))]
    )
    return f"""---
{yaml.safe_dump(front_matter, sort_keys=False)}---

# A classifier repaired by cfdebias {report["cfdebias"]}

{indent(summary, "    ")}

It was trained to give a row and its edits one answer: the base model's, with the cues deleted or
averaged over. Its architecture, classes and licence are those of the base model.

{indent(report_text, "    ")}

A flip is an edit that changes the answer. Flips are made rarer, not impossible, and other shortcuts
are left as they were. `repair.json` holds the settings.
"""
