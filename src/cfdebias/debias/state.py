"""The state of a fitted debiaser, and the application of its correction to scored rows."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cfdebias.bias_model.model import BiasModel
from cfdebias.core.arrays import Probs, Scores, clipped_log, softmax
from cfdebias.core.dataset import ScoredDataset
from cfdebias.core.errors import InputError, warn_user
from cfdebias.core.metrics import project_bias_probs
from cfdebias.core.plugins import is_import_path
from cfdebias.core.tasks import Task
from cfdebias.cues.flagged_data import FlaggedDataset, build_flagged_dataset
from cfdebias.cues.flags import get_group_columns
from cfdebias.debias.queries.base import Query
from cfdebias.debias.queries.registry import ConstantPenaltyQuery
from cfdebias.edits.base import Edit
from cfdebias.text.tokenize import is_unspaced_script

logger = logging.getLogger("cfdebias.data")

CHUNK_ROWS = 25_000
# A flag has drifted if, on at least DRIFT_MIN_ROWS rows, its rate exceeds its validation rate both
# by the factor DRIFT_MIN_RATIO and by the difference DRIFT_MIN_RATE_INCREASE.
DRIFT_MIN_ROWS = 50
DRIFT_MIN_RATIO = 3
DRIFT_MIN_RATE_INCREASE = 0.15


@dataclass(frozen=True)
class ScoreCorrection:
    """A fitted correction of a model's scores.

    Attributes:
        query: The fitted query.
        features: The name of the bias model's feature set.
        bias_model: The bias model, or None if the query uses none.
        control: A constant penalty with the same validation cost, for comparison.
        normalize_first: Whether to apply Unicode normalization before tokenization, which is how
            debiaser files of version 2 were fitted.
    """

    query: Query
    features: str
    bias_model: BiasModel | None
    control: ConstantPenaltyQuery
    normalize_first: bool = False

    def build_dataset(self, scored_dataset: ScoredDataset) -> FlaggedDataset:
        """Convert `scored_dataset` to the input of the query."""
        dataset = build_dataset_with_bias(
            scored_dataset, self.bias_model, get_group_columns(self.query.flags)
        )
        if self.normalize_first:
            return replace(
                dataset,
                first=_normalize_texts(dataset.first),
                second=_normalize_texts(dataset.second),
            )
        return dataset


def _normalize_texts(texts: Sequence[str]) -> list[str]:
    return [unicodedata.normalize("NFKC", text) for text in texts]


def build_dataset_with_bias(
    scored_dataset: ScoredDataset, bias_model: BiasModel | None, group_columns: Sequence[str]
) -> FlaggedDataset:
    """Build the input of a query.

    Args:
        scored_dataset: Rows with the main model's scores. The labels are included only if every
            row has one.
        bias_model: The bias model to run on the rows. With None, its probabilities are uniform.
        group_columns: The extra columns to include.
    """
    text_dataset = scored_dataset.dataset
    labels = scored_dataset.gold if scored_dataset.gold.min() >= 0 else None
    dataset = build_flagged_dataset(
        text_dataset, scored_dataset.model_task, scored_dataset.probs, labels, group_columns
    )
    if bias_model is None:
        return dataset
    sample_texts = dataset.second[:20]
    is_unspaced = 2 * sum(map(is_unspaced_script, sample_texts)) > len(sample_texts)
    if is_unspaced and not any(map(is_import_path, bias_model.extractor.feature_names)):
        warn_user(
            f"{text_dataset.source} has text without spaces, which this bias model cannot "
            "tokenize. Use the default query, guarded, which tokenizes any script."
        )
    bias_probs = softmax(bias_model.compute_logits(text_dataset.pair_frame))
    return replace(dataset, bias=project_bias_probs(dataset.task, bias_probs, scored_dataset.task))


@dataclass(frozen=True)
class DebiaserState:
    """A fitted debiaser: edits of the model's input, then an optional correction of its scores.

    Attributes:
        task: The task.
        columns: The class of each model output column, keyed by the column's name in the fit.
        validation_summary: The validation scores at the fitted strength and along the trade-off
            curves, and the temperature.
        edits: The edits to ignore.
        correction: The correction, or None if the debiaser only ignores edits.
        choices: For each column that holds a judge's candidate response, the class that selects it.
        model: The name of the model, if it has one.
        fingerprint: A checksum of the model's files.
        model_options: The model's `prompt`, `answers`, `scores` and `api` options.
        example_row_indices: The index of one validation row for each gold label. Not serialized.
        regression_message: The error to raise on saving, if the validation labels showed that the
            correction is harmful. Not serialized.
    """

    task: Task
    columns: dict[str, str]
    validation_summary: dict[str, Any]
    edits: Sequence[Edit] = ()
    correction: ScoreCorrection | None = None
    choices: Mapping[str, str] = field(default_factory=dict)
    model: str | None = None
    fingerprint: str | None = None
    model_options: Mapping[str, Any] = field(default_factory=dict)
    example_row_indices: dict[str, int] = field(default_factory=dict, compare=False)
    regression_message: str | None = None

    @property
    def scored_task(self) -> Task:
        """The task, or its binary form if the model scores only the bias class and the rest."""
        scores_all_classes = len(self.task.classes) in (2, len(self.columns))
        return self.task if scores_all_classes else self.task.to_binary()

    @property
    def classes(self) -> tuple[str, ...]:
        return self.scored_task.classes

    @property
    def query(self) -> Query | None:
        return self.correction.query if self.correction else None

    @property
    def group_columns(self) -> list[str]:
        """The columns that the query's group flags read."""
        return get_group_columns(self.query.flags) if self.query else []

    @property
    def temperature(self) -> float:
        return self.validation_summary.get("temperature") or 1

    def validate_classes(self, model_classes: Sequence[str], source: str) -> None:
        """Check that a model has the classes that the debiaser was fitted on.

        A debiaser with a bias model is exempt, because it supports both the binary and the full
        form of its task.

        Args:
            model_classes: The classes that the model scores, in order.
            source: The name of the model or file, for the error message.

        Raises:
            InputError: If `model_classes` differs from `classes`.
        """
        if self.correction and self.correction.bias_model:
            return
        if tuple(model_classes) != self.classes:
            raise InputError(
                f"{source} scores {', '.join(model_classes)}, but this debiaser was fitted to a "
                f"model with the classes {', '.join(self.classes)}. Fit one debiaser per model."
            )

    def compute_effects(self, scored_dataset: ScoredDataset) -> Scores:
        """Correct the scores of `scored_dataset`, to which the edits must already be applied.

        Returns:
            An array of shape [rows, classes]. A row without a prediction is all NaN.
        """
        return np.concatenate(
            [effects for _, _, effects in self.iter_corrected_chunks(scored_dataset)]
        )

    def compute_probabilities(self, effects: Scores) -> Probs:
        """Convert `effects` to probabilities with the fitted temperature."""
        return softmax(effects / self.temperature)

    def apply_correction(self, scored_dataset: ScoredDataset) -> tuple[FlaggedDataset, Scores]:
        """Return the query's input for `scored_dataset`, and the corrected scores.

        Without a correction, the scores are the model's log probabilities.
        """
        if self.correction is None:
            dataset = build_flagged_dataset(
                scored_dataset.dataset, scored_dataset.model_task, scored_dataset.probs, None
            )
            return dataset, clipped_log(dataset.main)
        dataset = self.correction.build_dataset(scored_dataset)
        return dataset, self.correction.query.effects(dataset)

    def iter_corrected_chunks(
        self, scored_dataset: ScoredDataset, chunk_size: int | None = None
    ) -> Iterator[tuple[ScoredDataset, FlaggedDataset, Scores]]:
        """Apply the correction in chunks to bound memory use, and finally warn of drifted flags.

        Args:
            scored_dataset: Rows with the model's scores, after the edits.
            chunk_size: Rows per chunk. None means `CHUNK_ROWS`.

        Yields:
            Each chunk, the query's input for it, and its corrected scores.
        """
        query = self.query
        chunk_size = chunk_size or CHUNK_ROWS
        row_count = len(scored_dataset.probs)
        active_counts = Counter[str]()
        too_long_count = 0
        for start in range(0, row_count, chunk_size):
            chunk = scored_dataset
            if row_count > chunk_size:
                chunk = scored_dataset.select_rows(slice(start, start + chunk_size))
            dataset, effects = self.apply_correction(chunk)
            yield chunk, dataset, effects
            if query and (row_count >= DRIFT_MIN_ROWS or logger.isEnabledFor(logging.INFO)):
                active_mask = query.compute_active_mask(dataset)
                active_counts.update(dict(zip(query.flags, active_mask.sum(axis=0), strict=True)))
                too_long_mask = dataset.get_flag_mask(query.flags) > active_mask
                too_long_count += too_long_mask.any(axis=1).sum()
        if too_long_count:
            logger.info("%s flagged rows are too long to be corrected.", f"{too_long_count:,}")
        if row_count >= DRIFT_MIN_ROWS:
            flag_rates = {spec: count / row_count for spec, count in active_counts.items()}
            self._warn_of_drift(flag_rates, scored_dataset.dataset.source)

    def _warn_of_drift(self, flag_rates: Mapping[str, float], source: str) -> None:
        """Warn if any of `flag_rates` is far above the flag's rate on the validation rows."""
        descriptions = [
            f"{spec} matches {flag_rates[spec]:.0%} of the rows, against {fit_rate:.0%} in the fit"
            for spec, fit_rate in self.validation_summary.get("flagged", {}).items()
            if flag_rates.get(spec, 0)
            >= max(DRIFT_MIN_RATIO * fit_rate, fit_rate + DRIFT_MIN_RATE_INCREASE)
        ]
        if descriptions:
            warn_user(
                f"{source}: {'; '.join(descriptions)}. The cost of removing a shortcut was "
                "measured on a different distribution, and may be far larger here. Unless this is "
                "a challenge set, fit the debiaser on rows from this distribution."
            )
