"""Discovery of the user's data files and imported logits, and their names in the results."""

import re
from dataclasses import dataclass
from pathlib import Path

from cfdebias.core.errors import InputError
from cfdebias.core.tasks import BUILT_IN_TASKS, Task

DATA_FILE_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".txt", ".parquet", ".xlsx", ".npy")


@dataclass(frozen=True)
class ImportedRun:
    """The logits of a model that was trained outside the workflow.

    Attributes:
        task: Task name.
        model: Name of the model's directory under `logits_dir`.
        seed: The number in the name of the run's directory.
        files: The logits file of each split.
    """

    task: str
    model: str
    seed: int
    files: dict[str, Path]


def find_data_file(directory: Path, stem: str) -> Path | None:
    """Find `<directory>/<stem>.*` in any supported format, ignoring case.

    Args:
        directory: Directory to search, which need not exist.
        stem: File name without suffixes.

    Returns:
        The file, or None if there is none.

    Raises:
        InputError: If more than one file matches.
    """
    if not directory.is_dir():
        return None
    filenames = {
        f"{stem}{suffix}{compression}".lower()
        for suffix in DATA_FILE_SUFFIXES
        for compression in ("", ".gz")
    }
    matches = sorted(path for path in directory.iterdir() if path.name.lower() in filenames)
    if len(matches) > 1:
        raise InputError(
            f"{directory} has both {matches[0].name} and {matches[1].name}. Remove one of them."
        )
    return matches[0] if matches else None


def list_splits(directory: Path) -> list[str]:
    """Return the sorted names of the splits that have a data file in `directory`."""
    stems = {path.name.partition(".")[0] for path in directory.glob("[!.]*.*")}
    return sorted(stem for stem in stems if find_data_file(directory, stem))


def get_public_name(name: str) -> str:
    """Return the last component of `name` if it is a local path, and a Hub ID unchanged."""
    return Path(name).resolve().name if Path(name).exists() else name


def find_imported_runs(directories: list[str], tasks: list[Task]) -> list[ImportedRun]:
    """Find the runs stored as `<directory>/<model>/<seed>/<split>.*`.

    Args:
        directories: The setting `logits_dir`.
        tasks: The experiment's tasks. A run's task is inferred from the names of its splits.

    Returns:
        The runs of `tasks`. Runs of other built-in tasks are validated but not returned.

    Raises:
        InputError: If the layout is wrong, a run's task is ambiguous, or two runs of a model
            have the same seed or different splits.
    """
    selected_tasks = {task.name: task for task in tasks}
    candidate_tasks = list({**BUILT_IN_TASKS, **selected_tasks}.values())
    runs = []
    for root in map(Path, directories):
        run_directories = sorted(filter(Path.is_dir, root.glob("[!.]*/[!.]*")))
        if not run_directories:
            raise InputError(f"{root} has no runs. Use the layout <model>/<seed>/<split>.csv.")
        for directory in run_directories:
            seed_match = re.search(r"\d+", directory.name)
            if not seed_match:
                raise InputError(f"{directory} has no seed in its name. Use a name such as seed1.")
            task_name, files = _infer_task(directory, candidate_tasks, set(selected_tasks))
            runs.append(ImportedRun(task_name, directory.parent.name, int(seed_match[0]), files))
    for index, run in enumerate(runs):
        for other_run in runs[:index]:
            if (run.task, run.model) == (other_run.task, other_run.model):
                _validate_sibling_runs(run, other_run)
    return [run for run in runs if run.task in selected_tasks]


def _infer_task(
    directory: Path, tasks: list[Task], selected_names: set[str]
) -> tuple[str, dict[str, Path]]:
    """Return the name and files of the task with most splits in `directory`.

    A task in `selected_names` wins a tie.
    """
    files_by_task = {}
    for task in tasks:
        files = {
            split: file
            for split in task.scored_splits
            if (file := find_data_file(directory, split))
        }
        if task.validation in files and len(files) > 1:
            files_by_task[task.name] = files
    if not files_by_task:
        layouts = "; ".join(f"{task.name}: {', '.join(task.scored_splits)}" for task in tasks)
        raise InputError(
            f"{directory} needs logits for a task's validation split, on which c is fitted, and "
            f"for a test split. The files are named after the splits ({layouts})."
        )
    ranks = {name: (len(files), name in selected_names) for name, files in files_by_task.items()}
    best_names = [name for name in ranks if ranks[name] == max(ranks.values())]
    if len(best_names) > 1:
        raise InputError(
            f"{directory} could be a run of {' or '.join(best_names)}. Add the logits of its "
            "challenge set, or list only one of these under tasks."
        )
    return best_names[0], files_by_task[best_names[0]]


def _validate_sibling_runs(first: ImportedRun, second: ImportedRun) -> None:
    """Require two runs of one model to have different seeds and the same splits."""
    directories = " and ".join(
        str(next(iter(run.files.values())).parent) for run in (first, second)
    )
    if first.seed == second.seed:
        raise InputError(f"{directories} are both seed {first.seed}. Rename one.")
    if unmatched_splits := first.files.keys() ^ second.files.keys():
        raise InputError(
            f"Only one of {directories} has {min(unmatched_splits)}, so a mean would cover fewer "
            "seeds than its caption states. Add the file, or remove that seed."
        )
