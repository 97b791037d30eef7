"""A user's model module that logs every batch it receives, and commands that run it."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pandas as pd

from cfdebias.cli import main
from cfdebias.core.arrays import softmax
from cfdebias.io import LoadSpec
from cfdebias.scorers.loading import build_lazy_model

TEXTS = [f"Review {i} was {'good' if i % 3 else 'bad'}{'!' * (i % 7)}" for i in range(2000)]
LABELS = ["pos" if "good" in text else "neg" for text in TEXTS]
MODEL_SPEC = "user_model:classify_texts"
# If FAILURE is set, the model fails on text 1,900. Its scores depend on the file confidence.txt.
MODEL_SOURCE = """
import json, os, pathlib
WORD = "good"
def classify_texts(texts):
    with open("batches.jsonl", "a") as log_file:
        log_file.write(json.dumps(texts) + "\\n")
    if os.environ.get("FAILURE") and any(text.startswith("Review 1899 ") for text in texts):
        if os.environ["FAILURE"] == "kill":
            os.kill(os.getpid(), 9)
        raise RuntimeError("HTTP 429")
    confidence = float(pathlib.Path("confidence.txt").read_text())
    probs = [confidence if WORD in text else 1 - confidence for text in texts]
    return [{"text": text, "neg": 1 - prob, "pos": prob} for text, prob in zip(texts, probs)]
"""


def compute_positive_prob(text):
    """Return the probability of `pos` that the logged model gives `text` by default."""
    return 0.9 if "good" in text else 0.1


def enter_model_directory(directory, monkeypatch):
    """Make `directory` the working directory, and write the model's files and rows.csv there."""
    monkeypatch.chdir(directory)
    Path("user_model.py").write_text(MODEL_SOURCE)
    Path("confidence.txt").write_text("0.9")
    pd.DataFrame({"text": TEXTS, "label": LABELS}).to_csv("rows.csv", index=False)


def read_logged_batches():
    return list(map(json.loads, Path("batches.jsonl").read_text().splitlines()))


def run_with_logged_model(command, failure=""):
    """Run `command` on the logged model, and return its exit status and the batches sent.

    With `failure` "raise" the model raises an error, and with "kill" it kills its process.
    """
    Path("batches.jsonl").write_text("")
    argv = [*command.split(), "--model", MODEL_SPEC]
    with mock.patch.dict(os.environ, FAILURE=failure):
        if failure == "kill":
            exit_status = subprocess.run([sys.executable, "-m", "cfdebias", *argv]).returncode
        else:
            exit_status = main(argv)
            sys.modules.pop("user_model", None)  # so that the next command imports it again
    return exit_status, read_logged_batches()


def read_positive_probs():
    """Return the probability of `pos` for each row of the logits file out.csv."""
    return softmax(pd.read_csv("out.csv")[["neg", "pos"]].to_numpy())[:, 1]


def score_texts(model, texts=TEXTS[:150], **model_options):
    """Run the in-memory `model` on labeled `texts`, and return each probability of `pos`."""
    rows = [{"text": text, "label": "pos" if "good" in text else "neg"} for text in texts]
    scored_rows, _ = build_lazy_model(model, **model_options).score_rows(
        rows, LoadSpec(allow_hard_predictions=True)
    )
    return scored_rows.probs[:, scored_rows.model_task.classes.index("pos")]
