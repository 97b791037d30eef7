"""Saving of a repaired model, with the source model's inference settings and license."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import metadata_load

from cfdebias.models import loading
from cfdebias.models.classifier import PaperClassifier

# The first three files hold a CrossEncoder's activation, prompts and maximum length.
COPIED_FILES = (loading.CROSS_ENCODER_FILE, "modules.json", "sentence_bert_config.json", "LICENSE")
INHERITED_METADATA_KEYS = (
    "license",
    "license_name",
    "license_link",
    "language",
    "pipeline_tag",
    "library_name",
)


def save_repaired_model(
    loaded_classifier: loading.LoadedClassifier, source_model: Any, output_directory: Path
) -> None:
    """Save a repaired classifier in its source's format: a run's `weights`, or transformers'.

    Args:
        loaded_classifier: The repaired classifier and its tokenizer.
        source_model: The model that the user passed: a Hub id, a directory or a loaded model.
        output_directory: Directory to create.
    """
    classifier = loaded_classifier.classifier
    if isinstance(classifier, PaperClassifier):
        classifier.save(output_directory, loaded_classifier.tokenizer, loaded_classifier.max_length)
        return
    output_directory.mkdir()
    for filename in COPIED_FILES:
        if source_path := _find_source_file(source_model, filename):
            shutil.copyfile(source_path, output_directory / filename)
    if loading.is_cross_encoder(source_model):
        # This also saves the original weights, which are overwritten below.
        source_model.save(str(output_directory), create_model_card=False)
    classifier.get_submodule("model").save_pretrained(output_directory)  # type: ignore[operator]
    loaded_classifier.tokenizer.save_pretrained(output_directory)


def read_model_card_metadata(source_model: Any) -> dict[str, Any]:
    """Read the model card metadata that also applies to the repaired model.

    Args:
        source_model: The model that the user passed: a Hub id, a directory or a loaded model.

    Returns:
        The entries in `INHERITED_METADATA_KEYS`. Empty if the model card is missing or invalid.
    """
    metadata = None
    if model_card_path := _find_source_file(source_model, "README.md"):
        with suppress(ValueError, yaml.YAMLError):
            metadata = metadata_load(model_card_path)
    return {key: value for key, value in (metadata or {}).items() if key in INHERITED_METADATA_KEYS}


def _find_source_file(source_model: Any, filename: str) -> Path | None:
    model_name = (
        str(source_model)
        if loading.is_model_name(source_model)
        else loading.unwrap_model(source_model)[0].name_or_path
    )
    return loading.find_model_file(model_name, filename) if model_name else None
