"""The workflow's `repair` method, which repairs the baseline model of the same seed."""

from collections.abc import Sequence
from random import Random

from cfdebias.edits.ignore import resolve_edits
from cfdebias.models.repair.config import RepairConfig
from cfdebias.models.repair.trainer import RepairTrainer
from cfdebias.models.training.run import BaselineContext, TrainingHistory


def repair_baseline(
    baseline: BaselineContext,
    ignore: Sequence[str],
    rows: int = 2000,
    layers: int | None = None,
    learning_rate: float | None = None,
    epochs: int | None = None,
    batch_size: int = RepairConfig.batch_size,
) -> tuple[TrainingHistory, None]:
    """Repair the baseline's classifier in place, on a random sample of its training texts.

    The parameters after `baseline` are set by users in the experiment's config.

    Args:
        baseline: The trained baseline, with its training texts and seed.
        ignore: Names of the edits to which the classifier is made invariant.
        rows: Size of the sample. Part of it is held out to measure flip rates.
        layers: See `RepairConfig`.
        learning_rate: See `RepairConfig`.
        epochs: See `RepairConfig`.
        batch_size: See `RepairConfig`.

    Returns:
        The training metadata and flip rates to record, and None for the validation logits, which
        the caller computes.
    """
    config = RepairConfig(layers, learning_rate, epochs, batch_size, baseline.seed)
    texts = Random(baseline.seed).sample(baseline.texts, min(rows, len(baseline.texts)))
    trainer = RepairTrainer(
        baseline.loaded_classifier, config, baseline.device, baseline.work_directory
    )
    metrics = trainer.run_repair(texts, resolve_edits(ignore)).metrics
    return {"repair": metrics["training"], "flips": metrics["edits"]}, None
