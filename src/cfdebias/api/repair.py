"""The public `repair` function, and the parts that it shares with `cfdebias repair`."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

from cfdebias.api.cue_selection import CueSelection, select_cues_to_ignore
from cfdebias.api.fit import parse_ignore_option
from cfdebias.api.output_directory import lock_work_directory, validate_output_directory
from cfdebias.api.review import get_default_review_path
from cfdebias.core import __version__
from cfdebias.core.errors import InputError, warn_user
from cfdebias.core.scorer import TextRow
from cfdebias.core.storage import PathLike, write_atomically, write_versioned_json
from cfdebias.edits.ignore import AUTO, DeletionEdit, is_cue_spec, resolve_edits
from cfdebias.io import LabeledRows, LoadSpec, read_dataset
from cfdebias.models.repair.config import NOT_TRAINABLE_HINT, RepairConfig
from cfdebias.models.repair.report import (
    RepairReport,
    compute_held_out_accuracy,
    format_model_card,
    iter_repair_warnings,
    validate_no_regression,
)
from cfdebias.scorers.adapters import TransformerAdapter
from cfdebias.scorers.arguments import CommonOptions
from cfdebias.scorers.loading import LazyModel, build_model_and_load_spec

logger = logging.getLogger("cfdebias.data")

RECORD_FILENAME = "repair.json"
RECORD_FORMAT = "repair record"


@dataclass(frozen=True)
class RepairOptions:
    """The arguments of `repair` that are not hyperparameters. `repair` describes each."""

    ignore: str | Sequence[str]
    output: PathLike
    against: Any
    review: PathLike | None
    validation: Any
    max_loss: float | None


def repair(
    rows: Any,
    model: Any,
    *,
    ignore: str | Sequence[str],
    output: PathLike,
    against: Any = None,
    review: PathLike | None = None,
    validation: Any = None,
    max_loss: float | None = None,
    layers: int | None = None,
    learning_rate: float | None = None,
    epochs: int | None = None,
    batch_size: int = RepairConfig.batch_size,
    seed: int = RepairConfig.seed,
    **common: Unpack[CommonOptions],
) -> RepairReport:
    """Fine-tune a copy of a transformers classifier to ignore some cues, and save it in `output`.

    Args:
        rows: The rows to fine-tune on, in any form that `Debiaser` accepts. Labels are optional,
            and are never trained on.
        model: The classifier: a Hub id, a directory, `(model, tokenizer)`, a pipeline or a
            `CrossEncoder`. It is not modified.
        ignore: The cues to ignore: perturbations such as "gender", or words and phrases such as
            "word:honestly". "auto" selects, among the cues that have drifted since `against`,
            those whose deletion significantly improves accuracy on labeled rows.
        output: The directory for the new model. It must be new, empty, or a previous output of
            `repair` with no files added.
        against: For `ignore="auto"`: reference rows on which the model performed well.
        review: For `ignore="auto"` on unlabeled rows: a CSV file. The first call writes the rows
            to label there, and the next call reads their labels. The default is
            `<output>.review.csv`.
        validation: The rows to evaluate on. By default a fifth of `rows`, up to 300, is held out.
        max_loss: The drop in accuracy on labeled held-out rows to accept, in percentage points.
            By default no significant drop is accepted.
        layers: The number of top layers to fine-tune. The default is a third, and at least 2.
        learning_rate: The default is 5e-5 for a hidden size of 768, and higher for a smaller one.
        epochs: The default is 1, or up to 5 on few rows.
        batch_size: The training batch size.
        seed: The seed for the held-out split, the perturbations and the training.
        **common: Options for reading the rows and running the model, as for `audit`.

    Returns:
        The report, which is also saved as repair.json in `output`. `edits` has each
        perturbation's flip rate `before` and `after`, `agreement` is the agreement with the
        original model, and `accuracy` is set if there are labels. Rates are in percent. If "auto"
        selects no cue, `ignore` is empty and nothing is saved.

    Raises:
        InputError: If an input cannot be read, an argument is invalid, or `model` is not a
            transformers classifier.
        WorseError: If the new model has collapsed, or labels show that it is worse by more than
            `max_loss`. Nothing is saved.
        UndecidedError: If "auto" needs labels in `review`.
    """
    lazy_model, load_spec = build_model_and_load_spec(model, common)
    config = RepairConfig(
        layers=layers, learning_rate=learning_rate, epochs=epochs, batch_size=batch_size, seed=seed
    )
    options = RepairOptions(
        ignore=ignore,
        output=output,
        against=against,
        review=review,
        validation=validation,
        max_loss=max_loss,
    )
    return repair_model(rows, lazy_model, load_spec, options, config)


def repair_model(
    rows: Any,
    model: LazyModel | None,
    load_spec: LoadSpec,
    options: RepairOptions,
    config: RepairConfig,
) -> RepairReport:
    """Run the repair for both `repair` and `cfdebias repair`.

    Args:
        rows: The rows to fine-tune on, as a path or an in-memory table.
        model: The transformers classifier to copy.
        load_spec: How to read `rows` and the other datasets.
        options: The cues to ignore, the output directory and the evaluation options.
        config: The hyperparameters.

    Returns:
        The report. `repair` describes it, and the errors that are raised.
    """
    if model is None or model.adapter_class is not TransformerAdapter:
        raise InputError(f"Only a transformers classifier can be repaired. {NOT_TRAINABLE_HINT}")
    ignore_names = _validate_repair_options(options, model, load_spec)
    output_directory = Path(options.output).resolve()
    validate_output_directory(output_directory, model.name, RECORD_FILENAME, RECORD_FORMAT)

    from cfdebias.models import devices, loading
    from cfdebias.models.repair import export
    from cfdebias.models.repair.trainer import RepairTrainer

    model_spec = model.resolved_model
    model_options = model.options
    source_name = loading.get_model_name(
        model_spec if loading.is_model_name(model_spec) else loading.unwrap_model(model_spec)[0]
    )
    # An in-memory model has no `model.name`, but the directory it came from must be kept too.
    validate_output_directory(output_directory, source_name, RECORD_FILENAME, RECORD_FORMAT)
    with lock_work_directory(output_directory, "repairing") as work_directory:
        selection_record = None
        if ignore_names == [AUTO]:
            selection = _select_cues(rows, model, load_spec, options, config.seed)
            selection_record = selection.to_dict()
            ignore_names = selection.selected_cues
            if not ignore_names:
                warn_user(
                    f"{selection.summary} There is nothing to repair, so no directory was written."
                )
                return {"ignore": [], "auto": selection_record}
        device = devices.select_device(model_options.precision)
        loaded_model = loading.load_model(
            model_spec, device.torch_device, trust_remote_code=model_options.trust_remote_code
        )
        has_classes = loaded_model.classifier.has_classes
        texts, labeled_rows = _read_texts_and_labels(rows, model, load_spec, has_classes)
        validation_texts = None
        if options.validation is not None:
            validation_texts, labeled_rows = _read_texts_and_labels(
                options.validation, model, load_spec, has_classes
            )
            if len(validation_texts[0]) != len(texts[0]):
                raise InputError("The rows and --validation differ in their number of texts.")
        if options.max_loss is not None and not (labeled_rows and labeled_rows.gold.max() >= 0):
            raise InputError("--max-loss needs labels on the held-out rows. Omit it.")
        for cue in filter(is_cue_spec, ignore_names):
            if not any(map(DeletionEdit([cue]).can_change_row, texts)):
                warn_user(f"No row has {cue}, so it is only inserted. Check its spelling.")

        if model_options.is_cli_process:
            devices.tune_process(training=True)
        selected_output = model_options.scores[0] if model_options.scores else None
        trainer = RepairTrainer(loaded_model, config, device, work_directory, selected_output)
        edits = resolve_edits(ignore_names, encoding=load_spec.read_options.encoding)
        outcome = trainer.run_repair(texts, edits, validation_texts)
        accuracy = None
        if labeled_rows:
            accuracy = compute_held_out_accuracy(outcome, trainer.output_spec, labeled_rows)
        source_path = Path(source_name)
        report = {
            "cfdebias": __version__,
            "model": source_path.resolve().name if source_path.exists() else source_name,
            "classes": trainer.output_spec.names,
            "outputs": trainer.output_spec.output_type,
            "scores": selected_output,
            "ignore": ignore_names,
            "auto": selection_record,
            "accuracy": accuracy,
            **outcome.metrics,
        }
        validate_no_regression(report, options.max_loss or 0)
        # Training may take hours, during which the directory may have changed.
        validate_output_directory(output_directory, source_name, RECORD_FILENAME, RECORD_FORMAT)
        with write_atomically(output_directory) as temporary_directory:
            export.save_repaired_model(loaded_model, model_spec, temporary_directory)
            base_metadata = export.read_model_card_metadata(model_spec)
            _write_model_card_and_record(temporary_directory, report, base_metadata)
    for message in iter_repair_warnings(report):
        warn_user(message)
    return report


def _validate_repair_options(
    options: RepairOptions, model: LazyModel, load_spec: LoadSpec
) -> list[str]:
    """Reject invalid `options` before torch is imported, and return the names to ignore."""
    if load_spec.read_options.choices:
        raise InputError(f"repair cannot train a judge of --choices. {NOT_TRAINABLE_HINT}")
    model.options.reject_options("a repair", "api", "concurrency")
    if options.max_loss is not None and not 0 <= options.max_loss <= 100:
        raise InputError(
            f"--max-loss is in percentage points, from 0 to 100, not {options.max_loss}."
        )
    ignore_names = parse_ignore_option(options.ignore or [], model, options.against)
    if ignore_names != [AUTO]:
        resolve_edits(ignore_names, encoding=load_spec.read_options.encoding)
        model.options.reject_options("a repair without --ignore auto", "cache")
        if options.review:
            raise InputError("--review has no effect without --ignore auto. Omit it.")
    return ignore_names


def _select_cues(
    rows: Any, model: LazyModel, load_spec: LoadSpec, options: RepairOptions, seed: int
) -> CueSelection:
    """Select the cues for `--ignore auto` from the drift between `options.against` and `rows`."""
    labeled_rows, scorer, _ = model.open_scorer(rows, replace(load_spec, label_policy="checked"))
    unlabeled_options = replace(load_spec.read_options, label=None, id=None)
    selection = select_cues_to_ignore(
        scorer,
        labeled_rows.class_mapping.scored_task,
        labeled_rows.dataset,
        labeled_rows.gold,
        reference_dataset=read_dataset(options.against, None, unlabeled_options),
        review_path=options.review or get_default_review_path(options.output),
        seed=seed,
    )
    if selection.selected_cues:
        logger.info("%s", selection.summary)
    return selection


def _read_texts_and_labels(
    rows: Any, model: LazyModel, load_spec: LoadSpec, has_classes: bool
) -> tuple[list[TextRow], LabeledRows | None]:
    """Read the texts of `rows`, and their labels if `has_classes` or an option implies classes."""
    read_options = load_spec.read_options
    if (
        has_classes
        or load_spec.task
        or read_options.scores
        or read_options.label
        or read_options.labels
        or read_options.gold_labels
    ):
        labeled_rows = model.open_scorer(rows, replace(load_spec, label_policy="known"))[0]
        return labeled_rows.dataset.get_texts(), labeled_rows
    return read_dataset(rows, None, read_options).get_texts(), None


def _write_model_card_and_record(
    directory: Path, report: RepairReport, base_metadata: dict[str, Any]
) -> None:
    """Write README.md, and then repair.json with the list of all files in `directory`."""
    (directory / "README.md").write_text(format_model_card(report, base_metadata), encoding="utf-8")
    record = {**report, "files": sorted([*os.listdir(directory), RECORD_FILENAME])}
    write_versioned_json(directory / RECORD_FILENAME, RECORD_FORMAT, 1, record)
