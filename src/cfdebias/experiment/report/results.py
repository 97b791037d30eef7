"""Reading, writing and querying the score files of an experiment.

Every table, figure and verdict is derived from these files alone. Each records its format version.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import ValidationError

from cfdebias.core.errors import InputError, summarize_error
from cfdebias.core.storage import read_versioned_json, validate_format_version
from cfdebias.core.task_metadata import get_task_metadata
from cfdebias.core.tasks import BUILT_IN_TASKS, Task, parse_task
from cfdebias.debias.queries.counterfactual import PAPER_FEATURES
from cfdebias.debias.queries.registry import QUERIES, QUERY_TITLES, CustomQuery
from cfdebias.experiment.config_entries import get_task_setting
from cfdebias.experiment.provenance import Provenance, RecordedSettings
from cfdebias.experiment.records import TaskArtifacts
from cfdebias.experiment.report.manifest import ARTIFACTS_FILE, AUDIT_FILE, FOLDS_FILE, SCORE_FILES
from cfdebias.io import write_csv
from cfdebias.models.methods import EXISTING, IMPORTED, METHODS, WORST_GROUP
from cfdebias.stats.seed_intervals import FOLD_COLUMNS

RESULTS_VERSION = 1
NUMERIC_COLUMNS = {
    "seed",
    "seeds",
    "value",
    "c",
    "gain",
    "low",
    "high",
    "eps_min",
    "format_version",
    "rows",
    "rate",
    "rate_elsewhere",
    "q",
    "chance",
    *FOLD_COLUMNS,
}
# These queries follow the `features` and `sharpness` settings. Other queries define their own.
PAPER_QUERIES = ("tie", "te")
SPLIT_TITLES = {
    "dev_matched": "dev-m",
    "dev_mismatched": "dev-mm",
    "hans": "HANS",
    "symmetric_v1": "symm v1",
    "symmetric_v2": "symm v2",
    "paws": "PAWS",
}
# Rows of folds.csv that agree in these columns differ only in seed. scores.csv also has `metric`.
KEY_COLUMNS = ["task", "model", "method", "query", "features", "sharpness", "split", "group"]

ScoreArray = NDArray[np.float64]
TaskSplit = tuple[str, str]


def write_scores(path: Path, frame: pd.DataFrame) -> None:
    """Write `frame` to the CSV file `path`, with a `format_version` column."""
    write_csv(path, [frame.assign(format_version=RESULTS_VERSION)])


def read_scores(path: Path) -> pd.DataFrame:
    """Read a CSV file written by `write_scores`.

    Args:
        path: A score file, such as `scores.csv`.

    Returns:
        The table, with `NUMERIC_COLUMNS` as numbers and all other columns as strings.

    Raises:
        InputError: If the file is missing, malformed or of a newer format version.
    """
    try:
        frame = pd.read_csv(path, dtype=str, keep_default_na=False)
        for version in frame["format_version"].unique():
            validate_format_version(path, int(version), RESULTS_VERSION)
        for column in frame:
            # Remove the apostrophe with which `write_csv` escapes spreadsheet formulas.
            cells = frame[column].str.replace(r"^'(?=\s*[=+\-@])", "", regex=True)
            frame[column] = (
                pd.to_numeric(cells.replace("", None)) if column in NUMERIC_COLUMNS else cells
            )
    except InputError:
        raise
    except (OSError, KeyError, ValueError) as error:
        raise InputError(
            f"Cannot read {path} ({summarize_error(error)}). Pass the directory of a finished "
            "experiment."
        ) from error
    return frame


def read_provenance(path: Path) -> Provenance:
    """Read and validate the `provenance.json` at `path`."""
    with _convert_validation_errors(path):
        return Provenance(**read_versioned_json(path, "provenance", RESULTS_VERSION))


def read_artifacts(path: Path) -> list[TaskArtifacts]:
    """Read the `artifacts.json` at `path`, or return no tasks if the run predates that file."""
    if not path.exists():
        return []
    tasks = read_versioned_json(path, "artifacts", RESULTS_VERSION)["tasks"]
    with _convert_validation_errors(path):
        return list(map(TaskArtifacts.model_validate, tasks))


@contextmanager
def _convert_validation_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(
            f"{path} has no valid {key}. Restore the file, or run the workflow again."
        ) from error


def get_reported_sharpness_rule(query: str, settings: RecordedSettings) -> str:
    """Return the rule for the sharpness `c` that the tables use for `query` under `settings`."""
    if query == "plain":
        return "none"
    if query in PAPER_QUERIES:
        return settings.sharpness
    return QUERIES.get(query, CustomQuery).strength_rules[0]


class ScoredSystem(NamedTuple):
    """A model under one training method, over all of its seeds.

    Attributes:
        model: Name of the encoder, or of the existing or imported model.
        method: Training method, key in the `systems` setting, `existing` or `imported`.
    """

    model: str
    method: str

    @property
    def is_trained(self) -> bool:
        """Whether the experiment trained the model."""
        return self.method not in (IMPORTED, EXISTING)

    @property
    def title(self) -> str:
        """The system's name in tables and figures."""
        if not self.is_trained:
            return self.model
        return METHODS[self.method].title if self.method in METHODS else self.method


class FoldScores(NamedTuple):
    """The entries of `folds.csv` for one system, query and set of rows.

    Attributes:
        seed_scores: Each seed's score on all rows.
        jackknife_scores: Score without each fold, averaged over seeds. None below two folds.
        row_count: Number of rows that were scored.
        chance_score: Best expected score of a model that ignores the text.
    """

    seed_scores: ScoreArray
    jackknife_scores: ScoreArray | None
    row_count: int
    chance_score: float


@dataclass(frozen=True)
class ExperimentResults:
    """The score files of a finished experiment, with lookups and display titles.

    A query is an inference method, and `plain` is inference without debiasing. Scores are in
    percent.

    Attributes:
        scores: `scores.csv`, with a row for each run, query, split and metric.
        significance: `significance.csv`, with the ASO tests.
        curves: `curves.csv`, with the scores as a function of the sharpness `c`.
        provenance: `provenance.json`, with the settings and the split sizes.
        shortcuts: `shortcuts.csv`, with the audit of each run. None if the file is missing.
        folds: `folds.csv`, with the jackknife scores. None if the file is missing.
        artifacts: `artifacts.json`, with the audit of each task's training rows.
    """

    scores: pd.DataFrame
    significance: pd.DataFrame
    curves: pd.DataFrame
    provenance: Provenance
    shortcuts: pd.DataFrame | None = None
    folds: pd.DataFrame | None = None
    artifacts: Sequence[TaskArtifacts] = ()

    @classmethod
    def load(cls, directory: Path) -> "ExperimentResults":
        """Read the score files in `directory`, which holds an experiment or a snapshot.

        Raises:
            InputError: If a required file is missing, or any file is malformed.
        """
        scores, significance, curves = (read_scores(directory / name) for name in SCORE_FILES[:3])
        shortcuts, folds = (
            read_scores(path) if (path := directory / name).exists() else None
            for name in (AUDIT_FILE, FOLDS_FILE)
        )
        if folds is not None and (
            missing_columns := {*KEY_COLUMNS, "value", "rows", "chance"} - {*folds}
        ):
            raise InputError(
                f"{directory / FOLDS_FILE} has no column {min(missing_columns)}. Restore the file, "
                "or delete it, which widens the confidence intervals."
            )
        return cls(
            scores,
            significance,
            curves,
            provenance=read_provenance(directory / SCORE_FILES[3]),
            shortcuts=shortcuts,
            folds=folds,
            artifacts=read_artifacts(directory / ARTIFACTS_FILE),
        )

    @property
    def settings(self) -> RecordedSettings:
        """The settings with which the experiment ran."""
        return self.provenance.settings

    @cached_property
    def tasks(self) -> dict[str, Task]:
        """The experiment's tasks, by name."""
        return {task["name"]: parse_task(task) for task in self.provenance.tasks}

    @cached_property
    def systems(self) -> list[ScoredSystem]:
        """All systems: built-in methods in the paper's order, custom ones, then existing models."""
        pairs = self.scores[["model", "method"]].drop_duplicates().values
        ranks = {method: rank for rank, method in enumerate(METHODS)}
        return sorted(
            map(ScoredSystem._make, pairs),
            key=lambda system: ranks.get(system.method, 99 - system.is_trained),
        )

    def get_task_systems(self, task: str) -> list[ScoredSystem]:
        """Return the systems that have scores on `task`."""
        return [system for system in self.systems if (task, *system) in self._seeds_by_run]

    def get_split_systems(self, task: str, split: str) -> list[ScoredSystem]:
        """Return the systems that have scores on `split` of `task`."""
        return [system for system in self.systems if len(self.get_values(system, task, split))]

    def get_systems_by_method(self, *methods: str) -> list[ScoredSystem]:
        """Return the systems whose method is one of `methods`, in the order of `methods`."""
        return [system for method in methods for system in self.systems if system.method == method]

    def get_method_name(self, system: ScoredSystem) -> str:
        """Return the training method of `system`, resolving a key of the `systems` setting."""
        config = self.settings.systems.get(system.method)
        return config.method if config else system.method

    @cached_property
    def queries(self) -> list[str]:
        """The queries that have scores: built-in ones, then custom ones."""
        scored_queries = set(self.scores["query"])
        return [query for query in (*QUERIES, *self.settings.queries) if query in scored_queries]

    @property
    def table_queries(self) -> list[str]:
        """The queries in the paper's tables: `plain`, the paper's queries, then custom ones."""
        return ["plain", *PAPER_QUERIES, *self.settings.queries]

    def get_query_title(self, query: str) -> str:
        """Return the name of `query` in tables and figures."""
        return QUERY_TITLES.get(query) or self.provenance.query_titles.get(query, query)

    def format_row_title(
        self, system: ScoredSystem, query: str = "plain", *, short: bool = False
    ) -> str:
        """Format the title of `system` under `query`, such as "PoE + TIE".

        With `short`, the owner of a Hub model is omitted unless another model has the same name.
        """
        base_names = [other.title.split("/")[-1] for other in self.systems]
        base_name = system.title.split("/")[-1]
        title = base_name if short and base_names.count(base_name) == 1 else system.title
        return title if query == "plain" else f"{title} + {self.get_query_title(query)}"

    def count_seeds(self, system: ScoredSystem) -> int:
        """Return the largest number of seeds that `system` has on any task."""
        return max(len(seeds) for key, seeds in self._seeds_by_run.items() if key[1:] == system)

    @cached_property
    def _seeds_by_run(self) -> dict[tuple[str, str, str], Any]:
        return dict(self.scores.groupby(["task", "model", "method"])["seed"].unique().items())

    def get_feature_set(self, task: str, system: ScoredSystem | None = None) -> str:
        """Return the bias model's feature set on `task`, with any override that `system` has."""
        config = self.settings.systems.get(system.method) if system else None
        return get_task_setting(task, config.features if config else {}, self.settings.features)

    def list_test_splits(self, tasks: Iterable[str] | None = None) -> list[TaskSplit]:
        """List the test sets of `tasks`, or of all tasks if None, in the order of Table 1."""
        return [
            (task, split)
            for task in (self.tasks if tasks is None else tasks)
            for split in self.tasks[task].scored_splits[1:]
        ]

    def list_challenge_splits(self) -> list[TaskSplit]:
        """List the challenge sets of all tasks."""
        return [(task.name, split) for task in self.tasks.values() for split in task.challenges]

    def is_extra_challenge_set(self, task: str, split: str) -> bool:
        """Return whether the `challenges` setting added `split` to the challenge sets of `task`."""
        built_in_splits = BUILT_IN_TASKS[task].challenges if task in BUILT_IN_TASKS else ()
        return split in self.settings.challenges.get(task, ()) and split not in built_in_splits

    def get_inference_setting(self, system: ScoredSystem, task: str, query: str) -> tuple[str, str]:
        """Return the feature set and sharpness rule that the tables use for `system` on `task`.

        `query` may be a control, `control_<query>`, which has the setting of that query.
        """
        query = query.removeprefix("control_")
        if query in QUERIES and QUERIES[query].features not in PAPER_FEATURES:
            features = QUERIES[query].features
        else:
            features = self.get_feature_set(task, system)
        return features, get_reported_sharpness_rule(query, self.settings)

    def _build_key(
        self,
        system: ScoredSystem,
        task: str,
        split: str,
        query: str,
        sharpness: str | None = None,
        features: str | None = None,
    ) -> tuple[str, ...]:
        """Return the values of `KEY_COLUMNS` up to `split`. None means the tables' setting."""
        default_features, default_sharpness = self.get_inference_setting(system, task, query)
        features = features or default_features
        return task, *system, query, features, sharpness or default_sharpness, split

    @cached_property
    def _score_row_indices(self) -> dict[Any, Any]:
        # The worst group's name differs between seeds, so it is replaced by a constant.
        groups = self.scores["group"].mask(self.scores["metric"] == WORST_GROUP, WORST_GROUP)
        return self.scores.assign(group=groups).groupby([*KEY_COLUMNS, "metric"]).indices

    def get_values(
        self,
        system: ScoredSystem,
        task: str,
        split: str,
        query: str = "plain",
        *,
        sharpness: str | None = None,
        features: str | None = None,
        metric: str | None = None,
        group: str = "",
        column: str = "value",
    ) -> Any:
        """Look up one value for each seed in `scores.csv`.

        Args:
            system: The scored system.
            task: Task name.
            split: Split name.
            query: Inference method.
            sharpness: Rule for the sharpness `c`. None means the rule that the tables use.
            features: Feature set of the bias model. None means the set that the tables use.
            metric: Metric name. None means the task's metric.
            group: Group of rows, such as `"heuristic=subsequence"`. Empty means all rows.
            column: Column to return.

        Returns:
            An array in seed order, which is empty if this combination was not scored.
        """
        if task not in self.tasks:
            return np.empty(0)
        key = self._build_key(system, task, split, query, sharpness, features)
        row_indices = self._score_row_indices.get(
            (*key, group, metric or self.tasks[task].metric), []
        )
        dtype = object if column == "group" else np.float64
        return self.scores[column].to_numpy(dtype)[row_indices]

    def compute_gains(
        self, system: ScoredSystem, task: str, split: str, query: str, **filters: Any
    ) -> ScoreArray:
        """Return each seed's score under `query` minus its score under plain inference.

        The arguments, including the keywords in `filters`, are those of `get_values`. The result is
        empty if `query` was not scored.
        """
        scores = self.get_values(system, task, split, query, **filters)
        plain_scores = self.get_values(system, task, split, metric=filters.get("metric"))
        return scores - plain_scores if len(scores) else scores

    def get_fold_scores(
        self,
        system: ScoredSystem,
        task: str,
        split: str,
        query: str = "plain",
        *,
        sharpness: str | None = None,
        group: str = "",
    ) -> FoldScores | None:
        """Look up `folds.csv` with the arguments of `get_values`. Return None without a match."""
        key = self._build_key(system, task, split, query, sharpness)
        return self._fold_scores.get((*key, group))

    @cached_property
    def _fold_scores(self) -> dict[Any, FoldScores]:
        if self.folds is None:
            return {}
        values, row_counts, chance_scores = (
            self.folds[column].to_numpy() for column in ("value", "rows", "chance")
        )
        jackknife_scores = self.folds.filter(like="without_").to_numpy(np.float64)
        scores_by_key = {}
        for key, indices in self.folds.groupby(KEY_COLUMNS).indices.items():
            means = jackknife_scores[indices].mean(axis=0)
            means = means[~np.isnan(means)]  # a set of under 50 rows has fewer folds
            scores_by_key[key] = FoldScores(
                seed_scores=values[indices],
                jackknife_scores=means if len(means) > 1 else None,
                row_count=int(row_counts[indices[0]]),
                chance_score=float(chance_scores[indices[0]]),
            )
        return scores_by_key

    def get_significance_row(self, system: ScoredSystem, task: str, split: str, query: str) -> Any:
        """Return the row of `significance.csv` for `system` on `split` of `task`, or None.

        It tests `query` against plain inference, or for `plain`, `system` against the baseline.
        """
        return self._significance_rows.get(self._build_key(system, task, split, query))

    @cached_property
    def _significance_rows(self) -> dict[Any, Any]:
        return {
            tuple(getattr(row, column) for column in KEY_COLUMNS[:-1]): row
            for row in self.significance.itertuples()
        }

    def find_groups(self, group_column: str) -> tuple[str, str, list[str]] | None:
        """Find the first challenge set that has scores by group.

        Args:
            group_column: Column of the data that defines the groups, such as `"heuristic"`.

        Returns:
            The task, the split and the sorted group names. None if no challenge set has them.
        """
        group_rows = self.scores[self.scores["group"].str.startswith(f"{group_column}=")]
        # Exclude the groups that `Task.groups` defines, which also name a label.
        group_rows = group_rows[~group_rows["group"].str.contains(", label=")]
        for task, split in self.list_challenge_splits():
            split_mask = (group_rows["task"] == task) & (group_rows["split"] == split)
            if groups := set(group_rows["group"][split_mask]):
                return task, split, sorted(group.partition("=")[2] for group in groups)
        return None

    def is_generated(self, task: str, split: str) -> bool:
        """Return whether `split` of `task` was generated from templates."""
        return self.provenance.data[task][split].source == "generated"

    def is_sampled(self, task: str, split: str) -> bool:
        """Return whether the `test_rows` setting reduced `split` of `task` to a sample."""
        record = self.provenance.data[task][split]
        is_limited = split == self.tasks[task].test and record.rows == self.settings.test_rows
        return is_limited and record.rows < record.pool_rows

    def format_split_title(self, task: str, split: str) -> str:
        """Return the title of `split` of `task`, with "-like" if it imitates a real dataset."""
        title = SPLIT_TITLES.get(split, split)
        return (
            f"{title}-like" if split in SPLIT_TITLES and self.is_generated(task, split) else title
        )

    def format_task_title(self, task: str) -> str:
        """Return the title of `task`, with "-like" if its training data is generated."""
        title = get_task_metadata(task).title or task
        return f"{title}-like" if self.is_generated(task, "train") else title

    def format_challenge_title(self, task: str, split: str) -> str:
        """Return a heading for the challenge set `split` of `task`, such as "MNLI → HANS"."""
        return f"{self.format_task_title(task)} → {self.format_split_title(task, split)}"
