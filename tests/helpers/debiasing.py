"""Synthetic model outputs, and a command runner, for the tests of the debiaser."""

import numpy as np

from cfdebias.cli import main
from cfdebias.core.arrays import softmax
from cfdebias.core.tasks import BUILT_IN_TASKS
from cfdebias.cues.flagged_data import FlaggedDataset
from tests.helpers.data import generate_logits, generate_nli_rows

MNLI = BUILT_IN_TASKS["mnli"]
QQP = BUILT_IN_TASKS["qqp"]

# One row, for hand calculations.
MAIN_PROBS = np.array([[0.6, 0.3, 0.1]])
BIAS_PROBS = np.array([[0.7, 0.1, 0.2]])

NLI_ROWS = generate_nli_rows(300)
NLI_LOGITS = generate_logits(NLI_ROWS, gold_margin=3)
NLI_LABELS = np.array([row["label"] for row in NLI_ROWS])


def run_command(command):
    """Run the cfdebias arguments in the string `command`, and return the exit code."""
    return main(command.split())


def generate_calibrated_dataset(seed, task=MNLI, row_count=1500):
    """Sample the labels from the main model, whose logits include those of the bias model."""
    rng = np.random.default_rng(seed)
    shape = (row_count, len(task.classes))
    bias_logits = rng.normal(size=shape).clip(-1, 1)
    main_probs = softmax(bias_logits + 2.5 * rng.normal(size=shape))
    labels = (main_probs.cumsum(axis=1) < rng.random((row_count, 1))).sum(axis=1)
    return FlaggedDataset(task, main_probs, softmax(bias_logits), labels)
