"""The query `guarded`: conditional logit adjustment with shortcut selection and serialization."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from cfdebias.bias_model.model import encode_training_labels
from cfdebias.core.arrays import Scores
from cfdebias.core.errors import InputError, validate_known_name
from cfdebias.core.tasks import BUILT_IN_TASKS, Task
from cfdebias.cues.class_counts import TASK_FLAGS, FlagClassCounts
from cfdebias.cues.flagged_data import FlaggedDataset, build_flagged_dataset
from cfdebias.cues.flags import get_group_columns, parse_flag
from cfdebias.debias.options import DebiaserOptions, TrainingDataSource
from cfdebias.debias.queries.base import ValidationSummary
from cfdebias.debias.queries.guarded import DEFAULT_TOLERANCE, ConditionalLogitAdjustment, Shortcut
from cfdebias.debias.queries.shortcut_selection import (
    AUTO,
    compute_cross_fitted_effects,
    iter_specs_with_classes,
    parse_shortcut_specs,
    select_shortcuts,
)
from cfdebias.render.terminal import format_terminal_table, wrap_paragraph

MAX_PRINTED_SHORTCUTS = 10


class ShortcutSchema(BaseModel):
    """A `Shortcut` as stored in a debiaser file, where `weights` is keyed by class name."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    flag: str
    favours: str
    c: Annotated[float, Field(ge=0)]
    weights: dict[str, float]
    max_words: tuple[int, int] | None = None
    honest_rows: int = 0
    tolerance: float = DEFAULT_TOLERANCE


class GuardedQuery(ConditionalLogitAdjustment):
    """Conditional logit adjustment that selects its shortcuts from the options during `fit`.

    Attributes:
        requested_specs: The parsed `shortcuts` option. None selects the task's default flags, or an
            audit if the task has none.
        group_columns: The columns in which an audit searches for shortcuts.
        training_source: The training rows from which to count the weights, until `fit` is called.
        is_auto_detected: Whether the shortcuts came from an audit of the validation rows.
    """

    option_names = ("shortcuts", "tolerance", "group", "keep_probabilities")
    uses_bias_model = False
    requested_specs: list[str] | None = None
    group_columns: Sequence[str] = ()
    training_source: TrainingDataSource | None = None
    is_auto_detected = False

    @classmethod
    def from_options(
        cls, options: DebiaserOptions, training_source: TrainingDataSource | None = None
    ) -> Self:
        query = cls(tolerance=options.tolerance)
        query.requested_specs = parse_shortcut_specs(options.shortcuts)
        query.training_source = training_source
        query.group_columns = (
            [options.group] if isinstance(options.group, str) else options.group or ()
        )
        return query

    def get_required_columns(self, task: Task | None) -> Sequence[str]:
        if self.requested_specs == [AUTO]:
            return self.group_columns
        if self.group_columns and (
            self.requested_specs or task is None or task.name in BUILT_IN_TASKS
        ):
            raise InputError(
                "group specifies columns in which to search for shortcuts. Add shortcuts auto."
            )
        return [*self.group_columns, *get_group_columns(self.requested_specs or [])]

    def fit(self, validation: FlaggedDataset) -> Self:
        specs = self.requested_specs or TASK_FLAGS.get(validation.task.name, [AUTO])
        self.is_auto_detected = AUTO in specs
        counts = None
        if self.training_source:
            counts = self._count_training_flags(specs, validation, self.training_source)
        self.training_source = None  # so that a fitted debiaser can be copied and pickled
        self._set_shortcuts(select_shortcuts(specs, validation, counts))
        return super().fit(validation)

    def _count_training_flags(
        self, specs: Sequence[str], validation: FlaggedDataset, training_source: TrainingDataSource
    ) -> FlagClassCounts | None:
        """Count the classes of `specs` in `training_source`; None if shortcuts are detected."""
        task = validation.task
        flag_specs = [spec for spec, _ in iter_specs_with_classes(specs, task)]
        if training_source.is_explicit and self.is_auto_detected:
            raise InputError("Automatically detected shortcuts need no training rows. Omit train.")
        if training_source.is_explicit and flag_specs != list(specs):
            raise InputError("A shortcut with -> is estimated from the model's scores. Omit train.")
        if self.is_auto_detected:
            return None
        task = BUILT_IN_TASKS.get(task.name, task).replace_text_count(task.texts or 2)
        group_columns = list(validation.groups)
        text_dataset = training_source.read_dataset(task, group_columns)
        labels = encode_training_labels(text_dataset, task)
        # The flags do not depend on the model's probabilities, so these are a placeholder.
        dataset = build_flagged_dataset(
            text_dataset, task, np.empty((len(labels), 1)), labels, group_columns
        )
        return FlagClassCounts.from_flag_mask(
            flag_specs, dataset.get_flag_mask(flag_specs), labels, task.classes
        )

    def get_favored_class(self) -> str | None:
        return self.shortcuts[0].favours if self.shortcuts else None

    def compute_held_out_effects(self, validation: FlaggedDataset) -> Scores:
        if self.is_auto_detected and self.shortcuts:
            return compute_cross_fitted_effects(validation, self.tolerance)
        return self.effects(validation)

    def summarize_validation(self, validation: FlaggedDataset) -> dict[str, Any]:
        flag_rates = self.compute_active_mask(validation).mean(axis=0).round(4).tolist()
        return {
            "prior": validation.main.mean(axis=0).round(4).tolist(),
            "cross_fitted": self.is_auto_detected,
            "tolerance": self.tolerance,
            "flagged": {
                shortcut.flag: rate
                for shortcut, rate in zip(self.shortcuts, flag_rates, strict=True)
                if shortcut.c
            },
            "not_removed": [
                {"flag": shortcut.flag, "favours": shortcut.favours, "reason": reason}
                for shortcut, reason, _ in self.skipped_shortcuts
            ],
        }

    def describe_fit(self, features: str, summary: ValidationSummary) -> str:
        skipped_text = "".join(
            wrap_paragraph("{flag} → {favours} was not removed: {reason}.".format(**entry)) + "\n"
            for entry in summary.get("not_removed", ())
        )
        if not self.shortcuts:
            return f"{skipped_text}No shortcut was found that the guarded rule can remove. "
        table_rows = [
            [
                shortcut.flag,
                shortcut.favours,
                f"{shortcut.honest_rows:,}",
                f"{shortcut.tolerance:g}",
                f"{shortcut.c:.2f}",
            ]
            for shortcut in self.shortcuts[:MAX_PRINTED_SHORTCUTS]
        ]
        headers = ["shortcut", "favours", "honest rows", "tolerance", "c"]
        table = format_terminal_table(headers, table_rows, text_column_count=2)
        if omitted_count := len(self.shortcuts) - len(table_rows):
            table += f"\n… and {omitted_count} more, in the debiaser file."
        return f"{table}\n{skipped_text}"

    def get_fit_arguments(self, features: str, summary: ValidationSummary) -> dict[str, Any]:
        if not summary.get("cross_fitted") and self.flags:
            return {"shortcuts": self.flags, "tolerance": self.tolerance}
        return {
            "shortcuts": AUTO,
            "tolerance": self.tolerance,
            "group": get_group_columns(self.flags) or None,
        }

    def to_dict(self, classes: Sequence[str]) -> dict[str, Any]:
        entries = [
            {
                "flag": shortcut.flag,
                "favours": shortcut.favours,
                "c": shortcut.c,
                "weights": dict(zip(classes, shortcut.weights, strict=True)),
                **({"max_words": shortcut.max_words} if shortcut.max_words else {}),
                "honest_rows": shortcut.honest_rows,
                "tolerance": shortcut.tolerance,
            }
            for shortcut in self.shortcuts
        ]
        return {"shortcuts": entries}

    @classmethod
    def from_dict(cls, content: Mapping[str, Any], classes: Sequence[str]) -> Self:
        if len(content["validation"]["prior"]) != len(classes):
            raise ValueError("validation.prior needs a number for each class")
        query = cls([_deserialize_shortcut(entry, classes) for entry in content["shortcuts"]])
        query.tolerance = content["validation"].get("tolerance")
        return query


def _deserialize_shortcut(entry: Mapping[str, Any], classes: Sequence[str]) -> Shortcut:
    parse_flag(entry["flag"])  # raises for an invalid spec
    validate_known_name("class under favours", entry["favours"], classes)
    weights = tuple(entry["weights"][name] for name in classes)
    if entry["weights"][entry["favours"]] < max(weights):
        raise ValueError(
            f"{entry['flag']} is corrected by its weights, which favor another class than favours"
        )
    return Shortcut(
        flag=entry["flag"],
        favours=entry["favours"],
        weights=weights,
        c=entry["c"],
        honest_rows=entry["honest_rows"],
        tolerance=entry["tolerance"],
        max_words=entry["max_words"] or (),
    )
