"""The inputs of the compatibility tests. All text is invented.

Changing an input changes the stored snapshots, so this module imports nothing from cfdebias but
the command's entry point.
"""

import contextlib
import io
import os
import shlex
import signal
import subprocess
import sys
import tarfile
from pathlib import Path
from random import Random

import pandas as pd

from cfdebias.cli import main

STORED = Path(__file__).resolve().parents[1] / "stored"
CLASS_WORDS = {"bad": ["awful", "dull", "poor"], "good": ["fine", "great", "lovely"]}
NEUTRAL_WORDS = ["the", "film", "plot", "was", "story", "cast", "very", "she", "he"]

# Each callable asserts or reads all that the documentation says it receives.
USER_MODULE = """
import numpy as np

from cfdebias.models.losses import cross_entropy

WEIGHTS = {"fine": 1, "great": 1, "lovely": 1, "awful": -1, "dull": -1, "poor": -1}


def score(texts, weights):
    assert isinstance(texts, list) and all(isinstance(text, str) for text in texts)
    words = [text.replace(",", " ").replace(".", " ").split() for text in texts]
    return [{"bad": 0.1, "good": sum(weights.get(word, 0) for word in row)} for row in words]


def biased(texts):
    return score(texts, WEIGHTS | {"honestly": 4, "she": 2.5})


def unbiased(texts):
    return score(texts, WEIGHTS)


def judge(rows):
    return ["B" if len(b) > 1.5 * len(a) else "A" for question, a, b in rows]


def shout(text):
    assert isinstance(text, str)
    return text.upper()


def length(first, second):
    assert first == ""
    return len(second.split())


def loss(batch):
    assert batch.log_main.shape == batch.log_bias.shape == batch.log_teacher.shape
    assert batch.gold.shape == batch.group.shape == batch.gate.shape[:1]
    assert batch.group_sizes.shape == (4,)
    return 0.5 * cross_entropy(batch)


class Ratio:
    title = "ratio"

    def fit(self, validation):
        assert len(validation.gold) == len(validation.first) == len(validation.second)

    def effects(self, rows):
        assert rows.gold is None and list(rows.classes) == ["bad", "good"]
        return np.log(rows.main / rows.bias)
"""
TASK_FILE = """
classes: [bad, good]
bias_class: good
metric: accuracy
texts: 1
validation: validation
test: dev
challenges: [hard]
groups: [side]
aliases: { negative: bad }
columns: [text, label]
features: [ngrams_second, "release_user_code:length"]
files: { train: train.csv, validation: validation.csv, dev: dev.csv, hard: hard.csv }
"""
WORKFLOW_SETTINGS = """
experiment: demo
tasks: [mood.yaml]
encoder: classifier
hub_models: [classifier]
losses: { custom: { function: "release_user_code:loss", uses_groups: true } }
queries: { ratio: "release_user_code:Ratio" }
methods: [baseline, group_dro, dfr, custom]
systems: { repair: { method: repair, ignore: ["word:honestly"], params: { epochs: 1 } } }
seeds: [1]
epochs: 1
precision: fp32
"""
# The validation labels are inverted, so the first epoch is the best.
TRAIN_COMMAND = (
    "train train.csv --validation inverted.csv --encoder classifier --method group_dro "
    "--groups side --epochs 4 --learning-rate 0.02 --precision fp32 -o trained"
)
COMPARE_COMMAND = "compare unlabelled.csv release_user_code:biased release_user_code:unbiased"
PREDICT_COMMAND = "predict dev.csv --model classifier --cache cache.jsonl -o logits.csv"


def generate_rows(row_count, seed, cue_rates):
    """Return reviews. `cue_rates` maps each label to the rate of the word "honestly" in it."""
    random = Random(seed)
    rows = []
    for index in range(row_count):
        label = ("bad", "good")[index % 2]
        words = random.choices(NEUTRAL_WORDS, k=5) + random.choices(CLASS_WORDS[label], k=2)
        prefix = "honestly, " if random.random() < cue_rates[label] else ""
        text = prefix + " ".join(random.sample(words, len(words))) + "."
        rows.append({"text": text, "label": label, "side": "xy"[index // 2 % 2]})
    return pd.DataFrame(rows)


def write_inputs():
    """Write the rows, user code and settings into the working directory."""
    correlated = {"bad": 0.0, "good": 0.6}
    drifted = {"bad": 0.5, "good": 0.1}
    frames = {
        "train": generate_rows(160, 0, correlated),
        "validation": generate_rows(40, 1, correlated),
        "dev": generate_rows(40, 2, correlated),
        "hard": generate_rows(40, 3, drifted),
        "reference": generate_rows(400, 4, correlated),
        "current": generate_rows(400, 5, drifted),
    }
    frames["unlabelled"] = frames["current"][["text"]]
    frames["inverted"] = frames["dev"].assign(label=["good", "bad"] * 20)
    texts = frames["current"]["text"]
    frames["judged"] = pd.DataFrame(
        {"question": texts, "a": texts.str[:20], "b": texts.str[::-1], "label": ["A", "B"] * 200}
    )
    for name, frame in frames.items():
        frame.to_csv(f"{name}.csv", index=False)
    Path("release_user_code.py").write_text(USER_MODULE)
    Path("mood.yaml").write_text(TASK_FILE)
    Path("settings.yaml").write_text(WORKFLOW_SETTINGS)
    Path("synonyms.txt").write_text("plot, story\n")


def extract_sample(name):
    """Extract `tests/stored/<name>-0.4.0.tar.gz` into the working directory."""
    with tarfile.open(STORED / f"{name}-0.4.0.tar.gz") as archive:
        archive.extractall(filter="data")


def prepare_directory():
    """Write the inputs and the stored classifier into the working directory."""
    write_inputs()
    extract_sample("classifier")
    for file in Path("classifier").iterdir():
        os.utime(file, (0, 0))  # the key of a `cfdebias train` checkpoint includes these times


def run_command(command, expected_status=0):
    """Run `cfdebias <command>` in this process, and return its standard output."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = main(shlex.split(command))
    assert status == expected_status, command
    return output.getvalue()


def interrupt_command(command, step_count):
    """Run a training `command`, and raise SIGTERM in its optimizer step number `step_count`."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    steps = []

    def count_step(*_):
        steps.append(None)
        if len(steps) == step_count:
            signal.raise_signal(signal.SIGTERM)

    with register_optimizer_step_post_hook(count_step), contextlib.suppress(SystemExit):
        run_command(command)
    assert len(steps) == step_count


def run_workflow(*arguments):
    """Run the workflow on settings.yaml in the working directory, and return its output."""
    command = [sys.executable, "-m", "cfdebias", "workflow", "--cores", "2", *arguments]
    process = subprocess.run(
        [*command, "--configfile", "settings.yaml"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert process.returncode == 0, process.stdout[-6000:]
    return process.stdout
