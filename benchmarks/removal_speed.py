"""Compare a whole `cfdebias repair` with the Hugging Face Trainer, on the same rows and edits.

Each is a single-threaded process, timed in CPU seconds from its start until its model is saved. A
shared machine's speed drifts, so the two alternate in time slices of a few seconds. The Trainer
trains all layers, with its fastest settings: batches grouped by length, fused AdamW, no dropout,
no gradient clipping, and an allocator that retains freed memory, as in cfdebias. Both use bf16 if
the CPU supports it.
"""

import argparse
import json
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import harness
import numpy as np
import pandas as pd
from subjects import NLI_MINILM

from cfdebias.core.storage import write_json

TRAINING_ROW_COUNT = 2000
SEED = 1
BASELINE_LEARNING_RATE = 2e-5
INFERENCE_BATCH_SIZE = 16
TIME_SLICE_SECONDS = {"repair": 1, "trainer": 3}


def read_training_rows(data_directory: Path) -> list[tuple[str, str]]:
    """Read the first pairs of the shuffled MNLI train file in `data_directory`, without labels."""
    train_path = next(data_directory.glob("mnli/train.*"))
    rows = pd.read_json(train_path, lines=True, nrows=TRAINING_ROW_COUNT, dtype=False)
    return list(zip(rows["premise"], rows["hypothesis"], strict=True))


class ReferenceScorer:
    """A `Scorer` that runs the NLI model with transformers, in batches of similar length."""

    def __init__(self) -> None:
        import transformers

        from cfdebias.models.fast.linear import has_native_bf16

        self.use_bf16 = has_native_bf16()
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(
            NLI_MINILM, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
        )
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(NLI_MINILM)
        self.collator = transformers.DataCollatorWithPadding(self.tokenizer)
        self.classes = list(self.model.config.id2label.values())

    def encode_texts(self, texts: Sequence[tuple[str, ...]]) -> list[dict[str, Any]]:
        """Tokenize `texts` into unpadded inputs for the collator."""
        text_columns = map(list, zip(*texts, strict=True))
        encodings = self.tokenizer(*text_columns, truncation=True)
        return [{"input_ids": ids} for ids in encodings["input_ids"]]

    def logits(self, texts: Sequence[tuple[str, ...]]) -> np.ndarray:
        """Return the logits of `texts`, with shape (texts, classes)."""
        import torch

        encodings = self.encode_texts(texts)
        logits = np.empty((len(texts), len(self.classes)))
        row_order = np.argsort([len(encoding["input_ids"]) for encoding in encodings])
        batch_count = math.ceil(len(row_order) / INFERENCE_BATCH_SIZE)
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=self.use_bf16):
            for row_indices in np.array_split(row_order, batch_count):
                batch = self.collator([encodings[i] for i in row_indices])
                logits[row_indices] = self.model.eval()(**batch).logits.float()
        return logits


def train_baseline(data_directory: Path, output_directory: Path) -> None:
    """Fine-tune the NLI model with the Trainer on the examples and soft targets of `repair`.

    Args:
        data_directory: Directory that contains `mnli/`.
        output_directory: Directory for the model, and for `checked.json` with the held-out flip
            rates before and after training.
    """
    import torch.nn.functional as F
    import transformers

    from cfdebias.core.arrays import softmax
    from cfdebias.edits.ignore import resolve_edits
    from cfdebias.models.repair import augmentation
    from cfdebias.models.repair.config import RepairConfig

    scorer = ReferenceScorer()
    edits = resolve_edits(["filler"])
    train_rows, held_out_rows = augmentation.split_held_out_rows(
        read_training_rows(data_directory), held_out_rows=None, seed=SEED
    )
    changes = augmentation.sample_changes(edits[0], held_out_rows, SEED, held_out=True).values()

    def measure_flip_rate() -> tuple[float, float]:
        """Return the held-out flip rate in percent, and the CPU seconds spent computing it."""
        start_time = time.process_time()
        rows = [row for change in changes for row in (change.before, change.after)]
        predictions = scorer.logits(rows).argmax(axis=1)
        flip_rate = float(100 * np.mean(predictions[::2] != predictions[1::2]))
        return flip_rate, time.process_time() - start_time

    initial_flip_rate, initial_check_seconds = measure_flip_rate()
    # Maps each training example to the original row whose prediction is its target.
    source_rows = augmentation.build_training_examples(train_rows, edits, SEED)
    logits_by_row = dict(zip(train_rows, scorer.logits(train_rows), strict=True))
    soft_targets = softmax(np.array([logits_by_row[row] for row in source_rows.values()])).tolist()
    encodings = scorer.encode_texts(list(source_rows))
    examples = [
        {**encoding, "labels": soft_target}
        for encoding, soft_target in zip(encodings, soft_targets, strict=True)
    ]

    class DistillationTrainer(transformers.Trainer):
        def compute_loss(self, model: Any, inputs: Any, *_: Any, **__: Any) -> Any:
            target_probs = inputs.pop("labels")
            return F.cross_entropy(model(**inputs).logits, target_probs)

    arguments = transformers.TrainingArguments(
        output_directory,
        per_device_train_batch_size=RepairConfig.batch_size,
        learning_rate=BASELINE_LEARNING_RATE,
        warmup_steps=0.06,
        num_train_epochs=1,
        train_sampling_strategy="group_by_length",
        optim="adamw_torch_fused",
        max_grad_norm=0,
        use_cpu=True,
        bf16=scorer.use_bf16,
        save_strategy="no",
        disable_tqdm=True,
        seed=SEED,
    )
    DistillationTrainer(scorer.model, arguments, scorer.collator, examples).train()
    final_flip_rate, final_check_seconds = measure_flip_rate()
    scorer.model.save_pretrained(output_directory)
    scorer.tokenizer.save_pretrained(output_directory)
    metrics = {
        "before": initial_flip_rate,
        "after": final_flip_rate,
        "check_seconds": initial_check_seconds + final_check_seconds,
    }
    write_json(output_directory / "checked.json", metrics)


def run_time_sliced(commands: dict[str, list[Any]]) -> dict[str, harness.BenchmarkResult]:
    """Run Python processes round-robin, one at a time, and exit if one of them fails.

    Args:
        commands: Interpreter arguments for each key of `TIME_SLICE_SECONDS`.

    Returns:
        The CPU time (`seconds`) and peak RSS (`peak_mb`) of each command.
    """
    environment = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(2**40),
    }
    running_pids = {}
    results = {}
    try:
        for name, arguments in commands.items():
            running_pids[name] = subprocess.Popen([sys.executable, *arguments], env=environment).pid
            os.kill(running_pids[name], signal.SIGSTOP)
        while running_pids:
            for name, pid in list(running_pids.items()):
                os.kill(pid, signal.SIGCONT)
                time.sleep(TIME_SLICE_SECONDS[name])
                os.kill(pid, signal.SIGSTOP)
                _, status, usage = os.wait4(pid, os.WUNTRACED)
                if not os.WIFSTOPPED(status):
                    del running_pids[name]
                    if status:
                        sys.exit(f"The {name} process failed.")
                    results[name] = {
                        "seconds": round(usage.ru_utime + usage.ru_stime),
                        "peak_mb": usage.ru_maxrss // harness.RSS_PER_MB,
                    }
                    print(name, results[name], file=sys.stderr)
    finally:
        for pid in running_pids.values():
            os.kill(pid, signal.SIGKILL)
    return results


def main() -> None:
    """Time the repair and the Trainer, and print their cost and flip rates as JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path, help="directory with mnli/train.*")
    parser.add_argument("models", type=Path, help="directory for nli-seed1/ and nli-trainer/")
    parser.add_argument("-o", "--output", type=Path, help="JSON file to write the result to")
    parser.add_argument("--cpu", help="CPU name to show on the page, such as 'Zen 4'")
    parser.add_argument("--peer-only", action="store_true", help="run only the Trainer, untimed")
    options = parser.parse_args()
    repair_directory = options.models / "nli-seed1"
    baseline_directory = options.models / "nli-trainer"
    if options.peer_only:
        train_baseline(options.data_dir, baseline_directory)
        return
    options.models.mkdir(parents=True, exist_ok=True)
    rows_path = options.models / "nli-rows.csv"
    rows = pd.DataFrame(read_training_rows(options.data_dir), columns=["premise", "hypothesis"])
    rows.to_csv(rows_path, index=False)
    repair_arguments = ["-m", "cfdebias", "repair", rows_path, "--model", NLI_MINILM]
    repair_arguments += ["--ignore", "filler", "--seed", str(SEED), "-o", repair_directory]
    baseline_arguments = [__file__, options.data_dir, options.models, "--peer-only"]
    metrics = run_time_sliced({"repair": repair_arguments, "trainer": baseline_arguments})
    report = json.loads((repair_directory / "repair.json").read_text())
    metrics["repair"] |= {key: report["edits"][0][key] for key in ("before", "after")}
    metrics["trainer"] |= json.loads((baseline_directory / "checked.json").read_text())
    result = {
        "rows": TRAINING_ROW_COUNT,
        "cpu": options.cpu,
        "training": report["training"],
        **metrics,
    }
    print(json.dumps(result))
    if options.output:
        write_json(options.output, result)


if __name__ == "__main__":
    main()
