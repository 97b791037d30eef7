"""Rendering of the removal scoreboard's page from its result files."""

import json
from pathlib import Path
from typing import NamedTuple

import jinja2
import pandas as pd
from score_tables import format_markdown_table
from tabulate import tabulate

from cfdebias.render.tables import NumericCell

TEMPLATE_PATH = Path(__file__).resolve().with_name("removal_page.md.j2")
METHOD_TITLES = {
    "guarded": "Guarded rule",
    "ignore": "`--ignore`",
    "repair": "`repair`",
    "repair_guarded": "`repair` and guarded",
}
CASE_TITLES = {
    "word": "Maze word",
    "synonyms": "Maze synonyms",
    "bios": "Bios",
    "nli": "NLI",
    "tone": "Maze tone",
}
# The test sets on which a shortcut lowers accuracy come first. The others show the cost of removal.
TEST_SET_TITLES = {
    "reversed": "**reversed**",
    "worst_group": "**worst group**",
    "stress_negation": "**stress negation**",
    "hans": "**HANS**",
    "hans_entailed": "… its entailed half",
    "test": "test",
    "dev_mismatched": "dev-mm",
    "snli_hard": "SNLI-hard",
}


class Target(NamedTuple):
    """A metric and its thresholds.

    Attributes:
        metric_name: Title of the metric.
        value: Measured value, or NaN if the job has not run.
        minimum: Lowest acceptable value.
        goal: Higher threshold, or None if there is none.
    """

    metric_name: str
    value: float
    minimum: float
    goal: float | None = None


def read_scores(results_directory: Path) -> pd.DataFrame:
    """Read `accuracies.csv` from `results_directory`, and add a `model` column."""
    scores = pd.read_csv(results_directory / "accuracies.csv", dtype={"run": str})
    return scores.assign(
        model=scores["run"].map(lambda run: "TF-IDF" if run == "tfidf" else "MiniLM")
    )


def _format_accuracy(accuracies: pd.Series, original_accuracies: pd.Series | None = None) -> str:
    """Format the mean of `accuracies`, with its change from `original_accuracies` if passed."""
    if accuracies.empty:
        return ""
    text = str(NumericCell.from_values(accuracies, format_spec=".1f"))
    if original_accuracies is None:
        return text
    return f"{text} ({accuracies.mean() - original_accuracies.mean():+z.1f})"


def format_scoreboard(scores: pd.DataFrame) -> str:
    """Format `scores` as a table with a row for each case, model and test set."""
    table_rows = []
    for case, title in CASE_TITLES.items():
        for model, model_scores in reversed(list(scores[scores["case"] == case].groupby("model"))):
            run_count = model_scores.groupby(["way", "set"]).size().max()
            heading = f"{title}, {model}" + (f" (×{run_count})" if run_count > 1 else "")
            for test_set, test_set_title in TEST_SET_TITLES.items():
                set_scores = model_scores[model_scores["set"] == test_set]
                if set_scores.empty:
                    continue
                original_accuracies = set_scores["score"][set_scores["way"] == "plain"]
                size_cell = "" if test_set == "worst_group" else f"{set_scores['rows'].min():,.0f}"
                cells = [heading, test_set_title, size_cell, _format_accuracy(original_accuracies)]
                for method in METHOD_TITLES:
                    accuracies = set_scores["score"][set_scores["way"] == method]
                    cells.append(_format_accuracy(accuracies, original_accuracies))
                table_rows.append(cells)
                heading = ""
    headers = ["Case (runs)", "Set", "Rows", "Plain", *METHOD_TITLES.values()]
    return format_markdown_table(table_rows, headers, text_column_count=2)


def _format_threshold(value: float, threshold: float | None) -> str:
    """Format `threshold`, and whether `value` reaches it."""
    if threshold is None:
        return ""
    if pd.isna(value):
        return str(threshold)
    return f"{threshold}: {'met' if value >= threshold else '**missed**'}"


def format_target_table(mean_scores: pd.Series) -> str:
    """Format the table of targets. A case must meet all of its targets.

    Args:
        mean_scores: Mean accuracies, indexed by case, model, method and test set.

    Returns:
        A Markdown table with a row for each target.
    """

    def get_accuracy(case: str, method: str, test_set: str, model: str = "MiniLM") -> float:
        return mean_scores.get((case, model, method, test_set), float("nan"))

    def compute_gain(case: str, method: str, test_set: str, model: str = "MiniLM") -> float:
        original_accuracy = get_accuracy(case, "plain", test_set, model)
        return get_accuracy(case, method, test_set, model) - original_accuracy

    targets_by_title = {}
    for case in ("word", "synonyms"):
        targets_by_title[f"Maze {case}, `repair`"] = [
            Target("reversed", get_accuracy(case, "repair", "reversed"), 87, 91)
        ]
    for model, method in (("TF-IDF", "ignore"), ("MiniLM", "ignore"), ("MiniLM", "repair")):
        targets_by_title[f"Bios, {model}, `{method.replace('ignore', '--ignore gender')}`"] = [
            Target("worst group", get_accuracy("bios", method, "worst_group", model), 82, 88),
            Target("change in accuracy", compute_gain("bios", method, "test", model), -4),
        ]
    targets_by_title["NLI, `repair --ignore filler`"] = [
        Target("stress negation", get_accuracy("nli", "repair", "stress_negation"), 79, 84),
        Target("change on dev-mm", compute_gain("nli", "repair", "dev_mismatched"), -0.7, -0.2),
    ]
    targets_by_title["NLI, `repair` and guarded"] = [
        Target("HANS", get_accuracy("nli", "repair_guarded", "hans"), 74, 80)
    ]
    table_rows = [
        [
            "" if index else title,
            target.metric_name,
            "not run" if pd.isna(target.value) else f"{target.value:z.2f}",
            _format_threshold(target.value, target.minimum),
            _format_threshold(target.value, target.goal),
        ]
        for title, targets in targets_by_title.items()
        for index, target in enumerate(targets)
    ]
    headers = ["Case", "Figure", "Got", "Floor", "Goal"]
    return tabulate(table_rows, headers, "pipe", disable_numparse=True)


def render_page(results_directory: Path) -> str:
    """Render the page from `accuracies.csv` and any `speed.json` in `results_directory`."""
    scores = read_scores(results_directory)
    speed_path = results_directory / "speed.json"
    mean_scores = scores.groupby(["case", "model", "way", "set"])["score"].mean()
    template_source = TEMPLATE_PATH.read_text(encoding="utf-8")
    return jinja2.Template(template_source, keep_trailing_newline=True, trim_blocks=True).render(
        scoreboard=format_scoreboard(scores),
        targets=format_target_table(mean_scores),
        speed=json.loads(speed_path.read_text()) if speed_path.exists() else None,
        nli=scores.query("case == 'nli'").set_index(["run", "way", "set"])["score"].to_dict(),
    )
