"""Settings that no job would read are rejected."""

import pytest

from cfdebias import InputError
from cfdebias.experiment.config import load_settings
from cfdebias.experiment.unused_settings import reject_unused_settings
from tests.helpers.data import (
    NLI_CLASSES,
    generate_logits,
    generate_nli_rows,
    write_logits,
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("experiment", "unused_overrides", "prerequisite"),
    [
        ("laptop", {"weak_rows": 100}, {"systems": {"a": {"features": "weak_learner"}}}),
        ("laptop", {"bias_dir": "."}, {"features": {"qqp": "file"}}),
        ("midsize", {"entities": "spacy"}, {"tasks": "fever"}),
        ("laptop", {"labels": {"a/b": NLI_CLASSES}}, {"hub_models": "a/b"}),
        ("midsize", {"learning_rate": {"qqp": 1e-4}}, {"tasks": "qqp"}),
        ("midsize", {"batch_size": {"qqp": 8}}, {"tasks": "qqp"}),
        ("midsize", {"train_rows": {"qqp": 8}}, {"tasks": "qqp"}),
        ("midsize", {"features": {"qqp": "extended"}}, {"tasks": "qqp"}),
        ("midsize", {"shortcuts": {"qqp": "auto"}}, {"tasks": "qqp"}),
        ("midsize", {"systems": {"a": {"learning_rate": {"qqp": 1e-4}}}}, {"tasks": "qqp"}),
        ("existing", {"epochs": 1}, {"methods": "baseline"}),
        ("laptop", {"losses": {"a": "cfdebias.models.losses:cross_entropy"}}, {"methods": "a"}),
    ],
)
def test_reject_unused_settings_requires_prerequisite(experiment, unused_overrides, prerequisite):
    defaults, settings, valid_settings = (
        load_settings({"experiment": experiment, **overrides})
        for overrides in ({}, unused_overrides, unused_overrides | prerequisite)
    )
    with pytest.raises(
        InputError, match="loss a" if "losses" in unused_overrides else next(iter(unused_overrides))
    ):
        reject_unused_settings(settings, defaults)
    reject_unused_settings(valid_settings, defaults)


@pytest.mark.parametrize("experiment", ["demo", "laptop", "base", "paper"])
def test_reject_unused_settings_accepts_defaults_for_other_tasks(experiment):
    defaults = load_settings({"experiment": experiment})
    reject_unused_settings(load_settings({"experiment": experiment, "tasks": "qqp"}), defaults)


def test_reject_unused_settings_accepts_labels_of_imported_model(tmp_path):
    for split in ("dev_matched", "hans"):
        write_logits(
            tmp_path / f"logits/m/seed1/{split}.csv", generate_logits(generate_nli_rows(5))
        )
    settings = load_settings({"logits_dir": "logits", "labels": {"m": NLI_CLASSES}})
    reject_unused_settings(settings, load_settings({}))
