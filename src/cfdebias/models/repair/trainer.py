"""The steps of a repair: compute soft targets, fine-tune the top layers, and evaluate."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np

from cfdebias.core.arrays import FloatArray
from cfdebias.core.cache import CachingScorer, PredictionCache
from cfdebias.core.errors import InputError
from cfdebias.core.progress import ProgressCallback
from cfdebias.core.scorer import Scorer, TextRow
from cfdebias.core.storage import compute_fingerprint
from cfdebias.edits.base import Edit
from cfdebias.models.checkpoints import CheckpointManager
from cfdebias.models.devices import Device
from cfdebias.models.inference import Logits, TextModel, check_inference_parity, infer_logits
from cfdebias.models.loading import LoadedClassifier
from cfdebias.models.repair.augmentation import (
    build_training_examples,
    compute_soft_targets,
    split_held_out_rows,
)
from cfdebias.models.repair.config import NOT_TRAINABLE_HINT, RepairConfig
from cfdebias.models.repair.evaluation import (
    EditEvaluation,
    PredictionSnapshot,
    RepairMetrics,
    collect_change_texts,
    compute_agreement,
    compute_off_target_metrics,
)
from cfdebias.models.repair.outputs import build_output_spec
from cfdebias.models.repair.top_layers import TopLayersClassifier
from cfdebias.models.tokenization import TokenizedTexts
from cfdebias.models.training.loop import TrainingConfig, run_steps
from cfdebias.models.training.step import StepRunner, TrainingExamples

logger = logging.getLogger(__name__)

CHECKPOINT_INTERVAL_SECONDS = 120
# The default number of epochs aims at MIN_STEPS optimizer steps, up to MAX_EPOCHS epochs.
MIN_STEPS = 200
MAX_EPOCHS = 5
# If there are fewer held-out rows than this, the collapse check also uses training rows.
MIN_COLLAPSE_CHECK_ROWS = 200

FlipRates = list[float | None]


@dataclass(frozen=True)
class RepairResult:
    """The evaluation of a repair.

    Attributes:
        held_out_rows: Rows that were not trained on.
        logits_before: The original model's logits for the unedited `held_out_rows`.
        logits_after: The repaired model's logits for the same rows.
        metrics: The `edits`, `agreement`, `untouched`, `strays` and `training` entries of
            `repair.json`.
    """

    held_out_rows: list[TextRow]
    logits_before: FloatArray
    logits_after: FloatArray
    metrics: RepairMetrics


def compute_default_learning_rate(hidden_size: int) -> float:
    """Scale BERT-base's learning rate of 5e-5 to a model of `hidden_size`, up to 5e-4.

    At 5e-5, a model of half BERT-base's hidden size is left with twice the flip rate.
    """
    return min(5e-4, 5e-5 * (768 / hidden_size) ** 2)


class RepairTrainer(TextModel):
    """Fine-tunes a classifier in place to predict the same for a row and its edited versions.

    Args:
        loaded_classifier: The classifier to repair, with its tokenizer.
        config: Hyperparameters.
        device: Device and precision of training and inference.
        work_directory: Directory for the original model's logits and for checkpoints, from which
            an identical repair resumes. None saves neither.
        selected_output: Output of a multi-label model to report metrics for. None means all.
    """

    name = "the model"

    def __init__(
        self,
        loaded_classifier: LoadedClassifier,
        config: RepairConfig,
        device: Device,
        work_directory: Path | None = None,
        selected_output: str | None = None,
    ) -> None:
        self.loaded_classifier = loaded_classifier
        self.config = config
        self.device = device
        self.work_directory = work_directory
        self.output_spec = build_output_spec(loaded_classifier.classifier, selected_output)
        self.model = TopLayersClassifier(
            loaded_classifier.classifier, config.layers, device, self.output_spec.zero_column_count
        )
        self.classes = self.model.classes
        self.tokenizer = loaded_classifier.tokenizer
        self.max_length = loaded_classifier.max_length

    def _tokenize_rows(self, rows: Sequence[TextRow]) -> TokenizedTexts:
        return self.loaded_classifier.tokenize_rows(rows)

    def _infer_logits(self, tokens: TokenizedTexts, progress: ProgressCallback) -> Logits:
        return infer_logits(self.model, tokens, self.device, progress)

    def _get_identity_settings(self) -> list[Any]:
        return [*super()._get_identity_settings(), self.loaded_classifier.prompt]

    def compute_logits(self, texts: Sequence[TextRow]) -> FloatArray:
        """Compute the logits of `texts` with the current weights."""
        return CachingScorer(self).logits(texts)

    def run_repair(
        self,
        rows: Sequence[TextRow],
        edits: Sequence[Edit],
        held_out_rows: Sequence[TextRow] | None = None,
    ) -> RepairResult:
        """Train the classifier, and compare its predictions before and after.

        Args:
            rows: Unlabeled rows to train on.
            edits: Edits to which the classifier is made invariant.
            held_out_rows: Rows to evaluate on, which are excluded from training. None holds out a
                part of `rows`.

        Returns:
            The logits and metrics on the held-out rows.

        Raises:
            InputError: If there are too few rows, an edit applies to none of them, or the
                classifier does not support padding.
        """
        seed = self.config.seed
        classifier = self.loaded_classifier.classifier
        output_spec = self.output_spec
        rows, held_out_rows = split_held_out_rows(rows, held_out_rows, seed)
        check_inference_parity(classifier, self._tokenize_rows(rows[:100]), self.device)
        if not classifier.can_pad:
            raise InputError(
                f"This model cannot be trained in padded batches. {NOT_TRAINABLE_HINT}"
            )
        source_rows = build_training_examples(rows, edits, seed)
        evaluations = [EditEvaluation(edit, held_out_rows, seed) for edit in edits]

        cache = None
        if self.work_directory:
            cache = PredictionCache(self.work_directory / "answers.jsonl", self.identity)
        teacher = CachingScorer(self, cache)
        texts = list(source_rows)
        soft_targets = compute_soft_targets(teacher, output_spec, list(source_rows.values()), edits)
        reference_rows = [*held_out_rows, *rows][: max(len(held_out_rows), MIN_COLLAPSE_CHECK_ROWS)]
        reference_targets = compute_soft_targets(teacher, output_spec, reference_rows, edits)
        reference_logits = teacher.logits(reference_rows)
        evaluation_texts = reference_rows + [
            text for evaluation in evaluations for text in evaluation.texts
        ]

        def take_snapshot(scorer: Scorer, snapshot_texts: list[TextRow]) -> PredictionSnapshot:
            logits_by_text = dict(zip(snapshot_texts, scorer.logits(snapshot_texts), strict=True))
            return PredictionSnapshot(output_spec, logits_by_text, reference_logits)

        def measure_unseen_flip_rate(evaluation: EditEvaluation) -> float | None:
            changes = evaluation.held_out_term_changes
            snapshot = take_snapshot(CachingScorer(self), collect_change_texts(changes))
            return snapshot.compute_flip_rate(changes)

        before = take_snapshot(teacher, evaluation_texts)
        held_out_term_mask = [
            any(evaluation.has_held_out_term(text) for evaluation in evaluations) for text in texts
        ]
        training_metadata, unseen_flip_rates = self._train_in_two_rounds(
            texts,
            soft_targets,
            held_out_term_mask,
            lambda: [*map(measure_unseen_flip_rate, evaluations)],
        )
        after = take_snapshot(CachingScorer(self), evaluation_texts)

        unaffected_rows = [
            row
            for row in held_out_rows
            if not any(edit.can_ignore and edit.can_change_row(row) for edit in edits)
        ]
        metrics = {
            "edits": [
                evaluation.compute_metrics(before, after, flip_rate)
                | {"reached": sum(map(evaluation.edit.can_change_row, rows))}
                for evaluation, flip_rate in zip(evaluations, unseen_flip_rates, strict=True)
            ],
            "agreement": compute_agreement(before, after, held_out_rows),
            "untouched": compute_agreement(before, after, unaffected_rows),
            "strays": compute_off_target_metrics(
                output_spec, reference_logits, reference_targets, after.get_logits(reference_rows)
            ),
            "training": {"rows": len(rows), "texts": len(texts), **training_metadata},
        }
        return RepairResult(
            held_out_rows,
            logits_before=before.get_logits(held_out_rows),
            logits_after=after.get_logits(held_out_rows),
            metrics=metrics,
        )

    def _train_in_two_rounds(
        self,
        texts: Sequence[TextRow],
        soft_targets: FloatArray,
        held_out_term_mask: Sequence[bool],
        measure_flip_rates: Callable[[], FlipRates],
    ) -> tuple[RepairMetrics, FlipRates]:
        """Train on the `texts` outside `held_out_term_mask`, then on all of them.

        Calling `measure_flip_rates` between the rounds shows how the repair generalizes to unseen
        terms, yet the final model is trained on every term. Return the training metadata and those
        flip rates.
        """
        tokens = self._tokenize_rows(texts)
        config = self.config
        steps_per_epoch = ceil(len(texts) / config.batch_size)
        epochs = config.epochs or min(MAX_EPOCHS, max(1, round(MIN_STEPS / steps_per_epoch)))
        learning_rate = config.learning_rate or compute_default_learning_rate(
            self.model.encoder.config.hidden_size
        )
        training_config = TrainingConfig(
            learning_rate, epochs, config.batch_size, weight_decay=0.0, seed=config.seed
        )
        metadata: RepairMetrics = {
            "layers": self.model.trainable_layer_count,
            "learning_rate": learning_rate,
            "epochs": epochs,
            "batch_size": config.batch_size,
            "seed": config.seed,
        }
        # "midway" is None in the first round, and holds the measured flip rates in the second.
        checkpoint: dict[str, Any] = {"model": {}, "midway": None, "step": 0}
        checkpoints = None
        if self.work_directory:
            identity = compute_fingerprint(self.identity, metadata, texts, soft_targets.tolist())
            checkpoints = CheckpointManager(
                self.work_directory / "state", identity, CHECKPOINT_INTERVAL_SECONDS
            )
            checkpoint = checkpoints.load() or checkpoint
        self.model.inner.load_state_dict(checkpoint["model"], strict=False)

        def train_round(row_indices: Any, flip_rates: FlipRates | None) -> None:
            targets = soft_targets[row_indices]
            examples = TrainingExamples(
                tokens.select_rows(row_indices), targets.argmax(axis=1), teacher_logits=targets
            )
            step_runner = StepRunner(
                self.model, examples, self.output_spec.compute_loss, self.device, weight_decay=0
            )
            start_step = checkpoint["step"] if checkpoint["midway"] == flip_rates else 0
            if start_step:
                step_runner.load_state_dict(checkpoint["stepper"])
            state = {"model": self.model.get_trainable_parameters(), "midway": flip_rates}
            run_steps(
                step_runner, examples, training_config, start_step, checkpoints, lambda: state
            )

        device_description = self.device.format_description()
        logger.info("Training the top %d layer(s) on %s.", metadata["layers"], device_description)
        if checkpoint["midway"] is None and any(held_out_term_mask) and not all(held_out_term_mask):
            train_round(np.flatnonzero(np.logical_not(held_out_term_mask)), None)
            logger.info("Training on all texts, including those with held-out terms.")
        unseen_flip_rates = checkpoint["midway"] or measure_flip_rates()
        train_round(np.arange(len(texts)), unseen_flip_rates)
        metadata |= {
            "truncated": tokens.truncated_count,
            "resumed_from_step": checkpoint["step"],
            "device": device_description,
        }
        return metadata, unseen_flip_rates
