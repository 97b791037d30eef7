"""The step `artifacts`: the dataset audit of a task's training split."""

from pathlib import Path

from cfdebias.auditing.data_audit import audit_data
from cfdebias.core.tasks import load_task
from cfdebias.datasets.splits import read_prepared_split
from cfdebias.experiment.records import TaskArtifacts


def artifacts(task_source: str, dataset_path: Path, output: Path) -> None:
    """Find the features that predict the label, as `cfdebias audit` does without a model.

    Args:
        task_source: A built-in task's name or a task file.
        dataset_path: The training split.
        output: The `TaskArtifacts` JSON file to write.
    """
    dataset = read_prepared_split(dataset_path)
    task = load_task(task_source).replace_text_count(len(dataset.fields))
    audit = audit_data(dataset, task)
    TaskArtifacts(
        task=task.name, artifacts=audit.artifacts.to_dict("records"), **audit.build_summary()
    ).write(output)
