"""Measure how many model calls `probe --max-flips 5` makes, and how often its verdict is wrong.

The rows, edits and model are synthetic, so the flip rate is known exactly: each edit flips the
prediction on a fixed fraction of the rows. A noisy model also flips predictions at random.
"""

import argparse
from collections import Counter
from typing import NamedTuple

import numpy as np
from tabulate import tabulate

import cfdebias

MAX_FLIP_PERCENT = 5
# An edit's name seeds the probe's sampling, so renaming these changes the documented results.
EDIT_SPECS = ["gate:first", "gate:second", "gate:third"]


class GateCase(NamedTuple):
    """The parameters of one simulation.

    Attributes:
        flip_percent: Percentage of the rows whose prediction each edit flips.
        noise_percent: Percentage of the predictions that are flipped at random.
        edit_count: Number of edits, at most three.
        row_count: Number of rows.
    """

    flip_percent: float
    noise_percent: float = 0
    edit_count: int = 1
    row_count: int = 3000

    @property
    def net_flip_percent(self) -> float:
        """The expected flip rate minus the flip rate from noise alone, in percent."""
        return self.flip_percent * (1 - 2 * self.noise_percent / 100) ** 2


CASES = {
    "calls": [
        GateCase(0),
        GateCase(1),
        GateCase(15),
        GateCase(1, edit_count=3),
        GateCase(15, edit_count=3),
        GateCase(0, noise_percent=10),
        GateCase(25, noise_percent=10),
    ],
    # At the threshold and just above it, where a wrong verdict is most likely.
    "errors": [
        GateCase(5, row_count=1000),
        GateCase(5.1, row_count=1000),
        GateCase(5, edit_count=3, row_count=500),
        GateCase(5, noise_percent=0.5, row_count=500),
        GateCase(5.2, noise_percent=0.5, row_count=500),
        GateCase(7.8, noise_percent=10, row_count=500),
        GateCase(8, noise_percent=10, row_count=500),
    ],
}


def first(text: str) -> str:
    """Append the edit index 0 to `text`."""
    return f"{text} 0"


def second(text: str) -> str:
    """Append the edit index 1 to `text`."""
    return f"{text} 1"


def third(text: str) -> str:
    """Append the edit index 2 to `text`."""
    return f"{text} 2"


class SimulatedScorer:
    """A scorer of texts of the form `row <row index> [<edit index>]`.

    Each edit flips the predictions of a different range of rows.

    Args:
        case: The flip rate and the noise rate.
        seed: Seed of the noise.
    """

    classes = ("no", "yes")

    def __init__(self, case: GateCase, seed: int) -> None:
        self.case = case
        self.rng = np.random.default_rng(seed)
        self.call_count = 0

    def logits(self, texts: list[tuple[str]]) -> np.ndarray:
        """Return the logits of `texts`, with shape (texts, 2)."""
        self.call_count += len(texts)
        # An unedited text gets the edit index -1.
        index_pairs = [f"{text} -1".split()[1:3] for (text,) in texts]
        row_indices, edit_indices = np.array(index_pairs, int).T
        flip_count = round(self.case.flip_percent * self.case.row_count / 100)
        range_starts = edit_indices * flip_count
        flip_mask = (range_starts <= row_indices) & (row_indices < range_starts + flip_count)
        noise_mask = 100 * self.rng.random(len(texts)) < self.case.noise_percent
        return 3.0 * np.eye(2)[(row_indices + flip_mask + noise_mask) % 2]


def simulate_case(case: GateCase, seed_count: int, max_calls: int) -> dict[str, object]:
    """Probe `case` with `seed_count` seeds and `max_calls`, and summarize calls and verdicts."""
    rows = [f"row {i}" for i in range(case.row_count)]
    verdict_counts: Counter[str] = Counter()
    call_counts = []
    for seed in range(seed_count):
        scorer = SimulatedScorer(case, seed)
        result = cfdebias.probe(
            rows,
            scorer,
            edits=EDIT_SPECS[: case.edit_count],
            seed=seed,
            max_flips=MAX_FLIP_PERCENT,
            max_calls=max_calls,
        )
        verdict_counts[result.gate.verdict] += 1
        call_counts.append(scorer.call_count)
    wrong_verdict = "failed" if case.net_flip_percent <= MAX_FLIP_PERCENT else "passed"
    return {
        "true flips": case.net_flip_percent,
        "wrong by chance": case.noise_percent,
        "edits": case.edit_count,
        "rows": len(rows),
        "mean calls": np.mean(call_counts),
        "median": np.median(call_counts),
        "most": max(call_counts),
        "% within 400": 100 * np.mean(np.array(call_counts) <= 400),
        "% wrong": 100 * verdict_counts[wrong_verdict] / seed_count,
        "% undecided": 100 * verdict_counts["undecided"] / seed_count,
    }


def main() -> None:
    """Simulate the requested group of cases, and print a table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", choices=CASES)
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--max-calls", type=int, default=4000)
    options = parser.parse_args()
    results = [
        simulate_case(case, options.seeds, options.max_calls) for case in CASES[options.cases]
    ]
    print(tabulate(results, "keys", "github", floatfmt=".4g"))


if __name__ == "__main__":
    main()
