"""The table of a challenge set's lowest-scoring subcases, with misclassified examples."""

from typing import Any

from cfdebias.experiment.report.captions import build_ungrouped_columns
from cfdebias.experiment.report.paper_tables import MEAN_STD_NOTE
from cfdebias.experiment.report.results import ExperimentResults
from cfdebias.render.tables import NumericCell, ReportTable, TableCell, TableRow

WORST_SUBCASE_COUNT = 5


def build_worst_subcases_table(
    results: ExperimentResults, examples: list[dict[str, Any]]
) -> ReportTable | None:
    """Build the table of the subcases on which the first system has the lowest accuracy.

    Args:
        results: The experiment's scores.
        examples: Misclassified text pairs from `EXAMPLES_FILE`. Empty for a snapshot.

    Returns:
        The table, or None if no challenge set has subcases.
    """
    if not (grouping := results.find_groups("subcase")):
        return None
    task, split, subcases = grouping
    system = results.get_split_systems(task, split)[0]

    def get_accuracies(subcase: str, query: str = "plain") -> Any:
        return results.get_values(
            system, task, split, query, metric="group_accuracy", group=f"subcase={subcase}"
        )

    system_examples = [
        example
        for example in examples
        if (example["task"], example["model"], example["method"]) == (task, *system)
    ]
    queries = [query for query in results.queries if query != "tie"]
    subcases.sort(key=lambda subcase: get_accuracies(subcase).mean())
    rows: list[TableRow] = []
    for subcase in subcases[:WORST_SUBCASE_COUNT]:
        cells: list[TableCell] = [
            NumericCell.from_values(get_accuracies(subcase, query)) for query in ("plain", *queries)
        ]
        if system_examples:
            text_pairs = [
                "{first} → {second} ({label})".format_map(example)
                for example in system_examples
                if example["subcase"] == subcase
            ]
            cells.append(" / ".join(text_pairs[:2]))
        rows.append([subcase, *cells])
    headers = ["Subcase", "Plain", *(f"+ {results.get_query_title(query)}" for query in queries)]
    if system_examples:
        headers.append("Pairs it gets wrong")
    caption = (
        f"Accuracy of {system.title} on {results.format_split_title(task, split)}, as in the "
        "paper's section A.8."
    )
    columns = build_ungrouped_columns(*headers)
    return ReportTable("The worst subcases", caption, columns, rows, notes=[MEAN_STD_NOTE])
