"""The step `audit`: the shortcuts that each of a task's runs relies on."""

from pathlib import Path

from pydantic import Json

from cfdebias.core.tasks import load_task
from cfdebias.datasets.splits import read_split_metadata
from cfdebias.experiment.report.results import write_scores
from cfdebias.experiment.scoring import audit_runs
from cfdebias.experiment.steps.score import load_split

# The model name, the system name, the seed, and the class order if the outputs are unnamed.
AuditedRun = tuple[str, str, int, list[str] | None]


def audit(
    task_source: str,
    dataset_path: Path,
    runs: Json[list[AuditedRun]],
    logits_paths: list[Path],
    output: Path,
) -> None:
    """Audit several runs on the same split.

    Args:
        task_source: A built-in task's name or a task file.
        dataset_path: The in-distribution test split.
        runs: The runs to audit.
        logits_paths: The logits file or `training.json` of each of `runs`.
        output: The CSV file to write, with a row for each run and shortcut.
    """
    metadata = read_split_metadata(dataset_path)
    task = load_task(task_source).replace_text_count(metadata.get("texts", 2))
    shortcuts = audit_runs(
        {
            (model_name, system_name, seed): load_split(
                task, dataset_path, logits_path, labels, bias_paths={}
            )
            for (model_name, system_name, seed, labels), logits_path in zip(
                runs, logits_paths, strict=True
            )
        }
    )
    shortcuts.insert(0, "task", task.name)
    shortcuts.insert(4, "split", metadata["split"])
    write_scores(output, shortcuts)
