"""The descriptions of an experiment's data, models and training in captions."""

from dataclasses import replace

from cfdebias.experiment.report import captions, published
from cfdebias.experiment.report.results import ExperimentResults
from tests.helpers.data import REPOSITORY_ROOT
from tests.helpers.experiment_results import (
    build_paper_settings,
    build_single_task_results,
    filter_laptop_results,
    load_laptop_results,
)


def test_describe_setup_notes_encoder_fine_tuned_on_task_despite_data_note():
    encoder_note = "had already been trained on SNLI and all of MNLI"
    # The laptop experiment only scores that encoder, as an existing model.
    assert encoder_note not in captions.describe_setup(load_laptop_results())
    results = build_single_task_results()
    scores = results.scores.assign(model="cross-encoder/nli-MiniLM2-L6-H768")
    assert encoder_note in captions.describe_setup(replace(results, scores=scores))


def test_describe_setup_labels_sampled_test_split_as_different_from_paper():
    results = ExperimentResults.load(REPOSITORY_ROOT / "results/reference/existing")
    (system,) = (system for system in results.systems if "roberta" in system.model)
    assert "sampled" not in captions.describe_setup(results)
    assert not published.list_setup_differences(results, system, "mnli")
    results.provenance.data["mnli"]["dev_mismatched"].rows = 500
    results.settings.test_rows = 500
    assert "dev-m 9,815, dev-mm 500 sampled, HANS 30,000" in captions.describe_setup(results)
    assert "subset" in published.list_setup_differences(results, system, "mnli")[0]


def test_describe_training_lists_batch_sizes_only_if_tasks_differ():
    size_fields = {"train_rows", "batch_size"}
    assert build_paper_settings().model_dump(include=size_fields) == {
        "train_rows": {"default": None},
        "batch_size": {"default": 32},
    }
    settings = build_paper_settings(train_rows=900, batch_size={"fever": 16})
    expected = {"train_rows": {"default": 900}, "batch_size": {"default": 32, "fever": 16}}
    assert settings.model_dump(include=size_fields) == expected
    results = filter_laptop_results("task == task", task_count=3, batch_size=settings.batch_size)
    assert "batches of 32 (MNLI), 16 (FEVER), 32 (QQP)" in captions.describe_training(results)
    assert "batches" not in captions.describe_training(load_laptop_results())
