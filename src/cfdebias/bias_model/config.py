"""Bias model configurations: the features and regression settings of each named feature set."""

from dataclasses import dataclass, replace
from typing import Any

from cfdebias.core.errors import validate_known_name
from cfdebias.core.task_metadata import get_task_metadata
from cfdebias.core.tasks import Task

FEATURE_SETS = ("as_released", "as_written", "extended", "second_sentence")


@dataclass(frozen=True)
class BiasModelConfig:
    """The features and hyperparameters of a bias model.

    Attributes:
        features: Names of built-in features, or import paths of custom ones.
        inverse_penalty: The inverse regularization strength, which is scikit-learn's `C`.
        reference_rows: If set, `inverse_penalty` applies to this many training rows, and is scaled
            for other sizes so that the penalty per row is constant.
        balanced: Whether classes are weighted inversely to their frequency.
        scaled: Whether features are min-max scaled before fitting.
        top_ngrams: The number of unigrams, and of bigrams, to select per class and feature.
    """

    features: tuple[str, ...]
    inverse_penalty: float = 1.0
    reference_rows: int | None = None
    balanced: bool = True
    scaled: bool = False
    top_ngrams: int = 50

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under their TOML keys. Training keys hash these exact names."""
        return {
            "features": self.features,
            "inverse_penalty": self.inverse_penalty,
            "reference_rows": self.reference_rows,
            "balanced": self.balanced,
            "scaled": self.scaled,
            "top_ngrams": self.top_ngrams,
        }


SECOND_SENTENCE_CONFIG = BiasModelConfig(("ngrams_second",), top_ngrams=300)


def get_bias_model_config(task: Task, feature_set: str, entities: str = "rule") -> BiasModelConfig:
    """Return the bias model configuration of a feature set.

    Every task has the same `second_sentence` set. For any other set that its TOML file omits, a
    built-in task uses `as_released`. A task without `bias_model_configs` uses `task.features`.

    Args:
        task: The task of the bias model.
        feature_set: One of `FEATURE_SETS`.
        entities: The named-entity recognizer of `entity_overlap`: `"rule"` or `"spacy"`.

    Raises:
        InputError: If `feature_set`, or a key in the task's TOML file, is unknown.
    """
    validate_known_name("feature set", feature_set, FEATURE_SETS)
    if feature_set == "second_sentence":
        return SECOND_SENTENCE_CONFIG
    config = BiasModelConfig(task.features)
    if task_configs := get_task_metadata(task.name).bias_model_configs:
        entries = config.to_dict()
        for key, value in task_configs.get(feature_set, task_configs["as_released"]).items():
            validate_known_name("key under bias_model_configs", key, entries)
            entries[key] = value
        config = BiasModelConfig(
            features=tuple(entries["features"]),
            inverse_penalty=entries["inverse_penalty"],
            reference_rows=entries["reference_rows"],
            balanced=entries["balanced"],
            scaled=entries["scaled"],
            top_ngrams=entries["top_ngrams"],
        )
    if entities == "spacy":
        features = tuple(
            "spacy_entity_overlap" if name == "entity_overlap" else name for name in config.features
        )
        return replace(config, features=features)
    return config


def requires_spacy(task: Task, feature_set: str = "as_released") -> bool:
    """Return whether `feature_set` of `task` needs spaCy under the setting `entities=spacy`."""
    return (
        feature_set in FEATURE_SETS
        and "entity_overlap" in get_bias_model_config(task, feature_set).features
    )
