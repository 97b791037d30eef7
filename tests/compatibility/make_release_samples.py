"""Write the snapshots and samples in tests/stored/ whose names end in 0.4.0.

Run it with the Python of an environment in which release 0.4.0 is installed, never with later code:

    python -m tests.compatibility.make_release_samples [NAME ...]

`release_snapshots.py` imports a few internal names, which must then be those of that release.
"""

import contextlib
import json
import sys
import tarfile
import tempfile
from pathlib import Path

import pandas as pd

from tests.compatibility import release_inputs as inputs
from tests.compatibility import release_snapshots as snapshots


def write_archive(name, paths):
    """Archive the files `paths` without their owners and times."""

    def clear_metadata(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(inputs.STORED / f"{name}-0.4.0.tar.gz", "w:gz") as archive:
        for path in sorted(map(Path, paths)):
            assert str(Path.cwd()).encode() not in path.read_bytes(), path
            archive.add(path, filter=clear_metadata)


def write_snapshot(name):
    snapshot = getattr(snapshots, f"snapshot_{name}")()
    snapshots.get_snapshot_path(name).write_text(json.dumps(snapshot, indent=1) + "\n")


def make_classifier():
    import torch
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ",", ".", "honestly"]
    words += [*inputs.NEUTRAL_WORDS, *inputs.CLASS_WORDS["bad"], *inputs.CLASS_WORDS["good"]]
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(words),
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
        max_position_embeddings=64,
        initializer_range=0.3,
        id2label=dict(enumerate(inputs.CLASS_WORDS)),
    )
    transformers.BertForSequenceClassification(config).save_pretrained("classifier")
    vocabulary = {word: index for index, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained("classifier")
    write_archive("classifier", Path("classifier").iterdir())


def make_files():
    """Store a debiaser of format version 4, a cache and a review file, with their results."""
    inputs.run_command(inputs.PREDICT_COMMAND)
    inputs.run_command(
        "fit reference.csv --model classifier --ignore gender,synonyms.txt "
        "--shortcuts word:honestly --train train.csv --tolerance 50 --max-loss 100 -o debiaser.json"
    )
    inputs.run_command("apply debiaser.json hard.csv -o expected-predictions.csv")
    inputs.run_command(inputs.COMPARE_COMMAND, expected_status=4)
    labels = pd.read_csv("current.csv").set_index("text")["label"].to_dict()
    review = pd.read_csv("review.csv", dtype=str)
    review.assign(label=review["text"].map(labels)).to_csv("review.csv", index=False)
    comparison = inputs.run_command(f"{inputs.COMPARE_COMMAND} --json")
    Path("expected-comparison.json").write_text(comparison)
    Path("logits.csv").rename("expected-logits.csv")
    write_archive(
        "files", ["cache.jsonl", "debiaser.json", "review.csv", *Path().glob("expected-*")]
    )


def make_checkpoint():
    """Store a run that stopped in its third epoch, and the result of an uninterrupted run."""
    inputs.run_command(inputs.TRAIN_COMMAND.replace("-o trained", "-o expected"))
    inputs.interrupt_command(inputs.TRAIN_COMMAND, step_count=12)
    checkpoints = Path(".trained.training").glob("*/checkpoint.safetensors")
    write_archive(
        "checkpoint", [*checkpoints, "expected/model.safetensors", "expected/training.json"]
    )


def make_workflow():
    write_snapshot("workflow_outputs")
    excluded = {"logs", "work", "checksums", "benchmarks", "tables", "figures"}
    files = (path for path in Path("results").rglob("*") if path.is_file())
    write_archive(
        "workflow", [f for f in files if not excluded & set(f.parts) and f.suffix != ".md"]
    )


SNAPSHOTS = "training_keys command_options python_api command_outputs training_outputs"
SAMPLES = {
    "classifier": make_classifier,
    "files": make_files,
    "checkpoint": make_checkpoint,
    "workflow": make_workflow,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or [*SAMPLES, *SNAPSHOTS.split()]:
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            sys.path.insert(0, directory)
            sys.modules.pop("release_user_code", None)
            if name != "classifier":
                inputs.prepare_directory()
            if name in SAMPLES:
                SAMPLES[name]()
            else:
                write_snapshot(name)
