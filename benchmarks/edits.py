"""Benchmark the edits (perturbations): validity, coverage, and the accuracy gain of `--ignore`.

Each job prints a table of docs/edits.md. `draw` prints a sample of edited rows for labeling.
`labels` counts the faults in edit_labels.json, provided that the code still produces that sample.
"""

import json
import time
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from itertools import islice, zip_longest
from pathlib import Path
from random import Random
from typing import Any

import edit_sets
import pandas as pd
from edit_sets import extract_text_rows, read_jsonl
from score_tables import format_markdown_table
from subjects import NLI_MINILM

from cfdebias import Debiaser
from cfdebias.core.scorer import TextRow
from cfdebias.core.storage import compute_fingerprint
from cfdebias.edits.base import TextChange
from cfdebias.edits.registry import resolve_edit

LABELS_PATH = Path(__file__).with_name("edit_labels.json")
SWAP_EDITS = ("gender", "identity", "names", "places")
# Changes to sample of each type. "added" is a template sentence that `identity` appends.
SAMPLE_SIZES = {
    **dict.fromkeys(SWAP_EDITS, 75),
    **dict.fromkeys(("added", "filler", "punctuation", "typos"), 15),
}
# The edit rules were developed on other splits of these four datasets.
HELD_OUT_SPLITS = {
    "Banking77": ["other-data/banking77/test", "other-data/banking77/dev"],
    "Tweets": ["other-data/sentiment/tweets_test"],
    "Reviews": ["other-data/sentiment/imdb_original_test", "other-data/sentiment/sst2_dev"],
    "MNLI": ["data/mnli/dev_matched", "data/mnli/dev_mismatched"],
}
COVERAGE_ONLY_SPLITS = {"Comments": ["other-data/comments/dev"], "Bios": ["other-data/bios/test"]}
COVERAGE_ROW_COUNT = 1000


def read_shuffled_rows(data_root: Path, splits: list[str], seed: int) -> list[TextRow]:
    """Read the distinct text rows of `splits` in `data_root`, shuffled by `seed`."""
    frame = pd.concat(read_jsonl(data_root / f"{split}.jsonl.gz") for split in splits)
    return list(dict.fromkeys(extract_text_rows(frame.sample(frac=1, random_state=seed))))


def evaluate_winogender(options: Namespace) -> str:
    """Tabulate how often `gender` gives the paired Winogender sentence in `options.data`."""
    pairs = read_jsonl(options.data / "other-data/identity/winogender.jsonl.gz")
    edit = resolve_edit("gender")
    table_rows = []
    for source, target in (("male", "female"), ("female", "male")):
        changes = (edit.sample_change((text,), Random(0)) for text in pairs[source])
        swapped_texts = [change.after[0] if change else None for change in changes]
        correct_count = (pairs[target] == swapped_texts).sum()
        table_rows.append([f"{source} to {target}", len(pairs), correct_count])
    return format_markdown_table(table_rows, ["Winogender", "Rows", "Right"])


def evaluate_ignore(
    model_name: str, rows: pd.DataFrame, edit_name: str, **debiaser_options: Any
) -> pd.DataFrame:
    """Evaluate a model with and without `--ignore`. Nothing is fitted to the labels.

    Args:
        model_name: Hub id of the model.
        rows: Labeled rows.
        edit_name: Value of `--ignore`.
        **debiaser_options: Further arguments of `Debiaser`.

    Returns:
        Three Boolean columns: whether the edit applies to the row (`covered`), and whether the
        original (`plain`) and the `debiased` prediction are correct.
    """
    text_rows = extract_text_rows(rows)
    debiaser = Debiaser(model=model_name, ignore=edit_name, **debiaser_options).fit(text_rows[:50])
    predictions = debiaser.explain(text_rows)[["plain", "debiased"]]
    outcomes = predictions.eq(rows["label"].to_numpy(), axis=0)
    outcomes.insert(0, "covered", list(map(resolve_edit(edit_name).can_change_row, text_rows)))
    return outcomes


def format_accuracy_table(outcomes_by_group: dict[str, pd.DataFrame]) -> str:
    """Tabulate the coverage and accuracies of `outcomes_by_group`, from `evaluate_ignore`."""
    table_rows = [
        [name, len(outcomes), *(100 * outcomes.mean()).round(1)]
        for name, outcomes in outcomes_by_group.items()
    ]
    return format_markdown_table(table_rows, ["", "Rows", "Reached", "Plain", "Ignored"])


def evaluate_snli(options: Namespace) -> str:
    """Tabulate the accuracy of `--ignore gender` on SNLI dev in `options.data`."""
    contrast_pairs = edit_sets.load_gender_contrast_pairs(options.data)
    other_pairs = read_jsonl(options.data / "data/mnli/snli_dev.jsonl.gz").drop(
        contrast_pairs.index
    )
    rows = pd.concat([contrast_pairs, other_pairs.sample(500, random_state=options.seed)])
    outcomes = evaluate_ignore(NLI_MINILM, rows, "gender", cache=options.cache)
    contrast_count = len(contrast_pairs)
    return format_accuracy_table(
        {"A man and a woman": outcomes[:contrast_count], "Others": outcomes[contrast_count:]}
    )


def evaluate_templates(options: Namespace) -> str:
    """Tabulate the accuracy of `--ignore identity` on the toxicity data in `options.data`."""
    templates = edit_sets.load_identity_templates(options.data).assign(source="Templates")
    comments = read_jsonl(options.data / "other-data/comments/dev.jsonl.gz")
    comments = comments.sample(300, random_state=options.seed)
    comments["label"] = comments["label"].replace("nontoxic", "not_toxic")
    rows = pd.concat([templates, comments.assign(source="Comments")], ignore_index=True)
    outcomes = evaluate_ignore(
        "unitary/toxic-bert", rows, "identity", scores="toxic", cache=options.cache
    )
    group_names = rows["source"] + ", " + rows["label"]
    return format_accuracy_table(dict(list(outcomes.groupby(group_names))))


def measure_coverage(options: Namespace) -> str:
    """Tabulate each swap's coverage in percent, and its CPU milliseconds per row.

    A row of `options.data` counts only if the swap changes its text without appending a sentence.
    """
    edits = list(map(resolve_edit, SWAP_EDITS))
    # Load the language models before timing.
    edits[0].build_versions(("She loads the models.",))
    table_rows = []
    for name, splits in (HELD_OUT_SPLITS | COVERAGE_ONLY_SPLITS).items():
        rows = read_shuffled_rows(options.data, splits, options.seed)[:COVERAGE_ROW_COUNT]
        cells = [name, len(rows)]
        for edit in edits:
            start_time = time.process_time()
            covered_count = sum(map(edit.can_change_row, rows))
            milliseconds = 1000 * (time.process_time() - start_time) / len(rows)
            cells.append(f"{100 * covered_count / len(rows):.1f} ({milliseconds:.1f})")
        table_rows.append(cells)
    return format_markdown_table(table_rows, ["", "Rows", *SWAP_EDITS])


def sample_changes(data_root: Path, seed: int) -> list[tuple[str, TextChange]]:
    """Sample the changes to label, round-robin from the datasets that still have editable rows.

    Args:
        data_root: Directory that contains `data/` and `other-data/`.
        seed: Seed of the rows and of the changes.

    Returns:
        Each change with its type, which is a key of `SAMPLE_SIZES`.
    """
    # The rules were corrected after these rows had been inspected, so they are not held out.
    inspected_fingerprints = set(_read_labels()["read_before"].split())
    datasets = [
        [
            row
            for row in read_shuffled_rows(data_root, splits, seed)
            if compute_fingerprint(row)[:6] not in inspected_fingerprints
        ]
        for splits in HELD_OUT_SPLITS.values()
    ]
    sample = []
    for change_type, sample_size in SAMPLE_SIZES.items():
        iterators = [
            _iter_changes(change_type, rows, Random(f"{seed} {change_type}")) for rows in datasets
        ]
        interleaved = (change for group in zip_longest(*iterators) for change in group if change)
        sample += [(change_type, change) for change in islice(interleaved, sample_size)]
    return sample


def _iter_changes(change_type: str, rows: list[TextRow], rng: Random) -> Iterator[TextChange]:
    """Yield a change of `change_type` for each eligible row of `rows`, in random order."""
    is_appended = change_type == "added"
    edit = resolve_edit("identity" if is_appended else change_type)
    for row in rng.sample(rows, len(rows)):
        # `identity` appends a sentence only to rows in which it has nothing to swap.
        if edit.can_change_row(row) != is_appended and (change := edit.sample_change(row, rng)):
            yield change


def format_sample(options: Namespace) -> str:
    """Format the sample of `options.seed` as JSON Lines, with its fingerprint on the last line."""
    sample = sample_changes(options.data, options.seed)
    records = [
        {"number": index, "kind": change_type, "before": change.before, "after": change.after}
        for index, (change_type, change) in enumerate(sample)
    ]
    records.append({"seed": options.seed, "fingerprint": _compute_sample_fingerprint(sample)})
    return "\n".join(map(json.dumps, records))


def _compute_sample_fingerprint(sample: list[tuple[str, TextChange]]) -> str:
    return compute_fingerprint([change.after for _, change in sample])


def _read_labels() -> dict[str, Any]:
    return json.loads(LABELS_PATH.read_text(encoding="utf-8"))


def count_faults(options: Namespace) -> str:
    """Tabulate the labeled faults by type, or exit if the sample of `options.data` has changed."""
    labels = _read_labels()
    sample = sample_changes(options.data, labels["seed"])
    if _compute_sample_fingerprint(sample) != labels["fingerprint"]:
        raise SystemExit(
            f"The edits have changed since {LABELS_PATH.name} was written. "
            "Run the job `draw`, and label the new sample."
        )
    fault_counts = Counter(sample[int(index)][0] for index in labels["faults"])
    table_rows = [
        [change_type, sample_size, fault_counts[change_type]]
        for change_type, sample_size in SAMPLE_SIZES.items()
    ]
    return format_markdown_table(table_rows, ["Edit", "Drawn", "Faults"])


JOBS = {
    "winogender": evaluate_winogender,
    "snli": evaluate_snli,
    "templates": evaluate_templates,
    "reach": measure_coverage,
    "draw": format_sample,
    "labels": count_faults,
}


def main() -> None:
    """Run the requested jobs, and print their output."""
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=JOBS)
    parser.add_argument(
        "--data", type=Path, required=True, help="directory with data/ and other-data/"
    )
    parser.add_argument("--seed", type=int, default=0, help="seed for sampling rows")
    parser.add_argument("--cache", help="cache file for the models' predictions")
    options = parser.parse_args()
    for job in options.jobs:
        print(JOBS[job](options), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
