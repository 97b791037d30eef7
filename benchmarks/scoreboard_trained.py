"""Print the scoreboard for the models of a finished experiment, from its score files."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from score_tables import format_markdown_table

from cfdebias.experiment.report.results import ExperimentResults, ScoredSystem
from cfdebias.render.tables import SIGNED_FORMAT, NumericCell, TableCell

QUERY_TITLES = {"te": "TE", "log_te": "log-TE", "guarded": "Guarded", "control_guarded": "Constant"}


def iter_table_rows(
    results: ExperimentResults, task_name: str, system: ScoredSystem
) -> Iterator[list[TableCell]]:
    """Yield a heading, then the scores in `results` of `system` on each test set of `task_name`."""
    task = results.tasks[task_name]
    task_title = results.format_task_title(task_name)
    yield [f"**{task_title}, {system.title}**, {results.count_seeds(system)} models"]
    for split in task.scored_splits[1:]:
        row_count = results.provenance.data[task_name][split].rows
        split_title = results.format_split_title(task_name, split)
        header_cells_by_metric = {task.metric: [split_title, f"{row_count:,}"]}
        if split in task.challenges:
            header_cells_by_metric["bias_class_accuracy"] = [f"… its class *{task.bias_class}*", ""]
        for metric, header_cells in header_cells_by_metric.items():
            original_scores = results.get_values(system, task_name, split, metric=metric)
            gains = (
                results.compute_gains(system, task_name, split, query, metric=metric)
                for query in QUERY_TITLES
            )
            yield [
                *header_cells,
                NumericCell.from_values(original_scores),
                *(NumericCell.from_values(gain, format_spec=SIGNED_FORMAT) for gain in gains),
            ]


def main() -> None:
    """Print the scoreboard for all tasks and systems of an experiment."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results_directory", type=Path, help="directory of a run or a snapshot")
    results = ExperimentResults.load(parser.parse_args().results_directory)
    table_rows = [
        row
        for task_name in results.tasks
        for system in results.get_task_systems(task_name)
        for row in iter_table_rows(results, task_name, system)
    ]
    headers = [
        "Test set",
        "Rows",
        "Plain",
        *(f"Change: {title}" for title in QUERY_TITLES.values()),
    ]
    print(format_markdown_table(table_rows, headers))


if __name__ == "__main__":
    main()
