"""Update the removal scoreboard: original model, guarded query, --ignore and repair.

Each job, such as nli:2 or word:tfidf, replaces its rows in accuracies.csv in --folder.
README.md in that directory is then rendered again, from the result files alone.
"""

import argparse
import warnings
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from score_tables import ScoreRecord

from cfdebias import InputWarning
from cfdebias.core.storage import create_file_lock, write_text

DEFAULT_RESULTS_DIRECTORY = Path(__file__).resolve().parents[1] / "results/reference/removal"
SEEDS = ("1", "2", "3")
JOBS = [
    *(f"{case}:tfidf" for case in ("word", "synonyms", "tone", "bios")),
    *(f"{case}:{seed}" for case in ("word", "synonyms") for seed in SEEDS),
    "bios:1",
    *(f"nli:{run}" for run in ("plain", *SEEDS, "trainer")),
]


def run_job(case: str, run: str, data_root: Path, models_directory: Path) -> Iterator[ScoreRecord]:
    """Compute the accuracies of the job `<case>:<run>`.

    Args:
        case: `"nli"`, or a key of `subjects.BENCHMARK_CASES`.
        run: A seed, `"tfidf"`, `"plain"` or `"trainer"`.
        data_root: Directory that contains `data/` and `other-data/`.
        models_directory: Directory in which trained models are saved and reused.

    Returns:
        A lazy iterator with a record for each method and test set.
    """
    from cfdebias.models.devices import tune_process

    tune_process(training=True)
    if case != "nli":
        import removal_texts

        return removal_texts.score_case(data_root / "other-data", models_directory, case, run)
    import removal_nli

    if run == "plain":
        return removal_nli.score_original_model(data_root / "data")
    if run == "trainer":
        return removal_nli.score_trainer_baseline(data_root / "data", models_directory)
    return removal_nli.score_repaired_model(data_root / "data", models_directory, int(run))


def update_scores(csv_path: Path, case: str, run: str, records: list[ScoreRecord]) -> None:
    """Replace the rows of `case` and `run` in `csv_path` with `records`."""
    scores = pd.DataFrame(
        [(case, run, *record) for record in records],
        columns=["case", "run", "way", "set", "rows", "score"],
    )
    if csv_path.exists():
        previous_scores = pd.read_csv(csv_path, dtype={"run": str})
        other_job_mask = (previous_scores["case"] != case) | (previous_scores["run"] != run)
        scores = pd.concat([previous_scores[other_job_mask], scores])
    scores = scores.sort_values(["case", "run"], kind="stable")
    write_text(csv_path, scores.to_csv(index=False, float_format="%.2f"))


def main() -> None:
    """Run the requested jobs, and render the scoreboard's page."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"all, or any of: {' '.join(JOBS)}")
    parser.add_argument("--data", type=Path, help="directory with data/ and other-data/")
    parser.add_argument("--models", type=Path, help="directory to save and reuse trained models in")
    parser.add_argument(
        "--folder",
        dest="results_directory",
        type=Path,
        default=DEFAULT_RESULTS_DIRECTORY,
        help="directory of the result files",
    )
    options = parser.parse_args()
    jobs = JOBS if options.jobs == ["all"] else options.jobs
    if jobs and not (options.data and options.models and set(jobs) <= set(JOBS)):
        parser.error("pass --data, --models, and only jobs that --help lists")
    warnings.simplefilter("ignore", InputWarning)
    for job in jobs:
        case, run = job.split(":")
        records = list(run_job(case, run, options.data, options.models))
        with create_file_lock(options.models / "scores.lock"):
            update_scores(options.results_directory / "accuracies.csv", case, run, records)
        print(f"Finished {job}.", flush=True)
    from removal_page import render_page

    write_text(options.results_directory / "README.md", render_page(options.results_directory))


if __name__ == "__main__":
    main()
