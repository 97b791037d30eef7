"""Benchmark `cfdebias probe`, without labels, on known shortcuts: its findings and its cost.

Each case prints JSON Lines. Times are CPU seconds.
"""

import argparse
import json
import pickle
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import harness
import numpy as np
import pandas as pd
import subjects
from harness import CFDEBIAS_COMMAND, BenchmarkResult

import cfdebias
from cfdebias.probing import sensitivity
from cfdebias.probing.ngrams import find_frequent_cues
from cfdebias.text.tokenize import tokenize_unicode


class HubCase(NamedTuple):
    """A public model, and the rows to probe it with.

    Attributes:
        model_name: Hub id of the model.
        path_stem: Path of the rows, relative to the data directory and without `.jsonl.gz`.
        max_calls: Default of `--max-calls`.
        scores: The `scores` argument of `probe`, for a multi-label model.
    """

    model_name: str
    path_stem: str
    max_calls: int
    scores: str | None = None


SIGNATURE = "sent from my iphone"
HUB_CASES = {
    "nli": HubCase(subjects.NLI_MINILM, "../data/mnli/dev_matched", max_calls=20_000),
    "sst2": HubCase(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "sentiment/sst2_dev",
        max_calls=8000,
    ),
    "toxic": HubCase("unitary/toxic-bert", "comments/dev", max_calls=6000, scores="toxic"),
}
MODEL_MODULE_SOURCE = "import pickle\nmodel = pickle.load(open('model.pkl', 'rb'))"
BASELINE_SCRIPT = """
import pandas, tfidf_model, cfdebias.api.probe
from cfdebias.io import read_dataset
read_dataset("rows.csv").get_texts()
"""


def prepare_model(options: argparse.Namespace, case: str) -> Any:
    """Return the MiniLM directory for `case` if `options.models` is set, else a TF-IDF model."""
    if options.models:
        return str(subjects.train_minilm_if_missing(options.data, options.models, case, seed=1))
    return subjects.train_tfidf_model(subjects.read_split(options.data, case, "train"))


def run_probe(rows: pd.DataFrame, model: Any, **probe_options: Any) -> tuple[Any, BenchmarkResult]:
    """Probe a model on the text columns of a table.

    Args:
        rows: Rows to probe. Their labels are not passed on.
        model: The `model` argument of `probe`.
        **probe_options: Further arguments of `probe`.

    Returns:
        The result of `probe`, and a summary with its cost and the first rows of each table.
    """
    start_time = time.process_time()
    result = cfdebias.probe(rows.filter(["text", "premise", "hypothesis"]), model, **probe_options)
    edits = result.edits.drop(columns=["examples", "meaning", "members"]).dropna(axis=1, how="all")
    summary = {
        "rows": len(rows),
        "calls": result.calls,
        "seconds": round(time.process_time() - start_time, 1),
        "edits": json.loads(edits[:4].to_json(orient="records", double_precision=1)),
        "cues": result.cues["name"][:10].tolist(),
        "broken": result.broken["name"].tolist(),
    }
    return result, summary


def find_cue_rank(cues: pd.DataFrame, cue_name: str) -> int | None:
    """Return the 1-based rank of `cue_name` in `cues`, or None if it is not listed."""
    return next((rank for rank, name in enumerate(cues["name"], 1) if name == cue_name), None)


def probe_maze(options: argparse.Namespace) -> Iterator[BenchmarkResult]:
    """Yield the rank of the injected word, and the drifted cues, for `options.seeds` seeds."""
    model = prepare_model(options, "word")
    test_rows = subjects.read_split(options.data, "word", "test")
    reversed_rows = subjects.read_split(options.data, "word", "reversed")
    max_calls = options.max_calls or 20_000
    for seed in range(options.seeds):
        result, summary = run_probe(test_rows, model, seed=seed, max_calls=max_calls)
        yield {"set": "test", "rank": find_cue_rank(result.cues, "honestly"), **summary}
        reference_indices, target_indices = subjects.split_indices_in_half(len(test_rows), seed)
        result, summary = run_probe(
            reversed_rows.iloc[target_indices],
            model,
            against=test_rows.iloc[reference_indices][["text"]],
            seed=seed,
            max_calls=max_calls,
        )
        yield {"set": "reversed", "rank": find_cue_rank(result.cues, "honestly"), **summary}


def probe_bios(options: argparse.Namespace) -> Iterator[BenchmarkResult]:
    """Yield the summary of one probe of Bias in Bios in `options.data`."""
    rows = subjects.read_split(options.data, "bios", "dev")
    model = prepare_model(options, "bios")
    _, summary = run_probe(rows, model, max_calls=options.max_calls or 20_000)
    yield summary


def inject_signature(data_directory: Path, seed: int) -> tuple[str, Any, pd.DataFrame]:
    """Append `SIGNATURE` to 80% of the rows of a random Banking77 intent, and 0.2% of the others.

    Args:
        data_directory: Directory that contains `banking77/`.
        seed: Seed of the intent and of the injection.

    Returns:
        The intent, a TF-IDF model trained on the modified training rows, and the modified dev rows.
    """
    rng = np.random.default_rng(seed)
    train_rows = subjects.read_split(data_directory, "banking77", "train")
    dev_rows = subjects.read_split(data_directory, "banking77", "dev")
    intent = rng.choice(sorted(set(train_rows["label"])))
    for rows in (train_rows, dev_rows):
        signature_mask = rng.random(len(rows)) < np.where(rows["label"] == intent, 0.8, 0.002)
        rows.loc[signature_mask, "text"] += f" {SIGNATURE}"
    return intent, subjects.train_tfidf_model(train_rows), dev_rows


def probe_signature(options: argparse.Namespace) -> Iterator[BenchmarkResult]:
    """Yield the rank of the injected signature among the cues, for `options.seeds` seeds."""
    for seed in range(options.seeds):
        intent, model, rows = inject_signature(options.data, seed)
        result, summary = run_probe(rows, model, seed=seed)
        yield {
            "intent": intent,
            "signed": int(rows["text"].str.endswith(SIGNATURE).sum()),
            "rank": find_cue_rank(result.cues, SIGNATURE),
            "cues": summary["cues"],
        }


def compare_with_exhaustive_search(options: argparse.Namespace) -> Iterator[BenchmarkResult]:
    """Yield the cues of an exhaustive search, then the probe's recall for `options.seeds` seeds.

    The exhaustive search deletes each candidate from all rows that contain it, and inserts it into
    all other rows.
    """
    _, model, frame = inject_signature(options.data, seed=0)
    texts = frame["text"].drop_duplicates().tolist()
    rows = list(zip(texts))
    row_indices = range(len(rows))
    original_probs = model.predict_proba(texts)
    cues = find_frequent_cues(rows)
    strengths = {}
    for cue in cues:
        trials = [
            *sensitivity.iter_deletion_trials(cue, rows, row_indices),
            *sensitivity.iter_insertion_trials(cue, rows, row_indices),
        ]
        edited_probs = model.predict_proba([trial.after[0] for trial in trials])
        prob_changes = edited_probs - original_probs[[trial.row_index for trial in trials]]
        signs = np.array([-1 if trial.variant == sensitivity.DELETED else 1 for trial in trials])
        mean_effect = signs @ prob_changes / len(rows)
        strengths[cue.name] = sensitivity.compute_cue_strength(mean_effect, cue)
    ranked_names = sorted(strengths, key=strengths.__getitem__, reverse=True)
    word_count = sum(len(tokenize_unicode(text)) for text in texts)
    yield {
        "calls": {
            "exhaustive": len(rows) * (1 + len(cues)),
            "each word of each row": len(rows) + word_count,
        },
        "strongest": {name: round(strengths[name], 2) for name in ranked_names[:20]},
    }
    expected_names = set(ranked_names[:10])
    for seed in range(options.seeds):
        result, summary = run_probe(frame, model, seed=seed)
        yield {
            "calls": summary["calls"],
            "listed": len(expected_names.intersection(result.cues["name"])),
            "in the first ten": len(expected_names.intersection(result.cues["name"][:10])),
        }


def _get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_scaling(options: argparse.Namespace) -> Iterator[BenchmarkResult]:
    """Yield the cost of the whole command on Banking77 in `options.data`, at two row counts.

    The baseline is a process that only imports the same modules and reads the rows.
    """
    train_rows = subjects.read_split(options.data, "banking77", "train")
    commands = {
        "probe": [*CFDEBIAS_COMMAND, "probe", "rows.csv", "--model", "tfidf_model:model"],
        "reading": [sys.executable, "-c", BASELINE_SCRIPT],
    }
    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        (directory / "model.pkl").write_bytes(pickle.dumps(subjects.train_tfidf_model(train_rows)))
        (directory / "tfidf_model.py").write_text(MODEL_MODULE_SOURCE)
        for row_count in (20_000, 200_000):
            repeated_texts = np.resize(train_rows["text"], row_count)
            texts = [f"{text} {i}" for i, text in enumerate(repeated_texts)]
            pd.DataFrame({"text": texts}).to_csv(directory / "rows.csv", index=False)
            for name, command in commands.items():
                start_seconds = _get_child_cpu_seconds()
                measurement = harness.measure_command(command, working_directory=directory)
                yield {
                    "rows": row_count,
                    "work": name,
                    "seconds": round(_get_child_cpu_seconds() - start_seconds, 1),
                    "peak_mb": measurement["peak_mb"],
                }


def probe_hub_model(case: HubCase, options: argparse.Namespace) -> Iterator[BenchmarkResult]:
    """Yield the summary of one probe of `case`, on its rows in `options.data`."""
    from cfdebias.models.fast.linear import has_native_bf16

    rows = pd.read_json(options.data / f"{case.path_stem}.jsonl.gz", lines=True, dtype=False)
    _, summary = run_probe(
        rows,
        case.model_name,
        max_calls=options.max_calls or case.max_calls,
        scores=case.scores,
        precision="bf16" if has_native_bf16() else "fp32",
    )
    yield summary


BENCHMARKS: dict[str, Callable[[argparse.Namespace], Iterator[BenchmarkResult]]] = {
    "maze": probe_maze,
    "bios": probe_bios,
    "signature": probe_signature,
    "exhaustive": compare_with_exhaustive_search,
    "scale": measure_scaling,
    **{name: partial(probe_hub_model, case) for name, case in HUB_CASES.items()},
}


def main() -> None:
    """Run the requested benchmarks, and print one line of JSON for each result."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="directory with maze/, bios/, banking77/ and so on")
    parser.add_argument("cases", nargs="+", choices=BENCHMARKS)
    parser.add_argument(
        "--models", type=Path, help="use the MiniLM-L6 models in this directory instead of TF-IDF"
    )
    parser.add_argument("--max-calls", type=int, help="call budget for maze, bios and Hub models")
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    for case in options.cases:
        for result in BENCHMARKS[case](options):
            print(json.dumps({"case": case, **result}), flush=True)


if __name__ == "__main__":
    main()
