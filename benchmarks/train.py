"""Compare the training throughput of cfdebias and the Hugging Face Trainer at batch size 32.

Each implementation batches the same pairs with its own algorithm. It is timed on batches that
are spread evenly over its range of padded lengths, and its rate is scaled to pairs of mean length,
so that few steps are enough.
"""

import argparse
import importlib.util
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import harness
import numpy as np
from harness import BenchmarkResult, RoundRobinTimer

BATCH_SIZE = 32
LEARNING_RATE = 5e-5


class Workload:
    """The model configuration, tokenized pairs and step timing that all implementations use.

    Args:
        options: Parsed options, with the attributes that `main` adds.
    """

    def __init__(self, options: argparse.Namespace) -> None:
        import transformers

        from cfdebias.models import hub, random_init, tokenization

        harness.silence_transformers()
        self.options = options
        self.is_pretrained = options.model != "random" and hub.is_reachable(options.model)
        if self.is_pretrained:
            self.config = transformers.AutoConfig.from_pretrained(options.model, num_labels=3)
            self.tokenizer = tokenization.load_tokenizer(options.model)
        elif options.model == "random" or "bert-base" in options.model:
            self.config = transformers.BertConfig(num_labels=3)
            self.tokenizer = random_init.build_word_tokenizer(harness.VOCABULARY)
        else:
            sys.exit(f"Cannot reach {options.model}. Pass a directory or 'random' to --model.")
        self.model_name = options.model if self.is_pretrained else "randomly initialised BERT-base"
        data_directory = options.data_dir if self.is_pretrained else None
        pairs, self.data_source = harness.sample_mnli_pairs(data_directory, "train", options.rows)
        self.tokens = tokenization.tokenize_texts(self.tokenizer, pairs, max_length=512)
        self.mean_length = self.tokens.lengths.mean()
        self.labels = np.random.default_rng(0).integers(0, 3, len(pairs))

    def build_model(self, auto_class: Any) -> Any:
        """Instantiate the model with `auto_class`, such as `transformers.AutoModel`."""
        if self.is_pretrained:
            return auto_class.from_pretrained(
                self.model_name, config=self.config, use_kernels=False
            )
        return auto_class.from_config(self.config)

    def schedule_batches(self, batches: list[np.ndarray]) -> list[np.ndarray]:
        """Select the batches to run, and reset the step counter.

        Args:
            batches: Row indices of each batch of one epoch.

        Returns:
            The warm-up batches, followed by the same timed batches for each round.
        """
        step_count = self.options.steps
        full_batches = [batch for batch in batches if len(batch) == BATCH_SIZE]
        full_batches.sort(key=lambda batch: self.tokens.lengths[batch].max())
        batch_indices = ((np.arange(step_count) + 0.5) / step_count * len(full_batches)).astype(int)
        shuffled_indices = np.random.default_rng(0).permutation(batch_indices)
        round_batches = [full_batches[i] for i in shuffled_indices]
        if self.options.on_gpu:
            # Every shape must occur often enough to be captured as a CUDA graph or compiled.
            warmup_batches = round_batches * 3
        else:
            warmup_batches = round_batches[: max(2, step_count // 10)]
        self.timed_batches = round_batches * self.options.rounds
        # The count is negative during the warm-up.
        self.timed_step_count = -len(warmup_batches)
        return warmup_batches + self.timed_batches

    def record_step(self, timer: RoundRobinTimer) -> None:
        """Count a finished step, and stop and restart `timer` at an interval boundary."""
        self.timed_step_count += 1
        step_count = self.timed_step_count
        steps_per_interval = self.options.steps // self.options.intervals_per_round
        if step_count < 0 or step_count % steps_per_interval:
            return
        if step_count:
            interval_batches = self.timed_batches[step_count - steps_per_interval : step_count]
            lengths = self.tokens.lengths[np.concatenate(interval_batches)]
            # The backward pass costs twice the forward pass.
            flops = 3 * harness.estimate_forward_flops(self.config, lengths)
            timer.stop_interval(lengths.sum() / self.mean_length, flops)
        if step_count < len(self.timed_batches):
            timer.start_interval()


def measure_cfdebias(options: argparse.Namespace, timer: RoundRobinTimer) -> BenchmarkResult:
    """Time the training steps of cfdebias with `timer`, on the workload of `options`."""
    import transformers

    from cfdebias.models import losses
    from cfdebias.models.batching import build_training_batches
    from cfdebias.models.classifier import PaperClassifier
    from cfdebias.models.devices import select_device, tune_process
    from cfdebias.models.training.compact_embeddings import CompactEmbeddings
    from cfdebias.models.training.loop import TrainingConfig, build_step_runner
    from cfdebias.models.training.step import TrainingExamples

    tune_process(training=True)
    workload = Workload(options)
    model = PaperClassifier(workload.build_model(transformers.AutoModel), ["a", "b", "c"]).train()
    tokens = workload.tokens
    if model.use_fast_path:
        tokens = CompactEmbeddings(model, tokens).remap_tokens(tokens)
    device = select_device(options.precision)
    step_runner = build_step_runner(
        model,
        examples=TrainingExamples(tokens, workload.labels),
        loss=losses.cross_entropy,
        config=TrainingConfig(LEARNING_RATE),
        device=device,
    )
    batches = build_training_batches(tokens.lengths, BATCH_SIZE, seed=1, epoch=0)
    step_runner.load_epoch(workload.schedule_batches(batches))
    for batch_index in range(len(step_runner.batches)):
        step_runner.run_step(batch_index, LEARNING_RATE)
        workload.record_step(timer)
    return {
        "model": workload.model_name,
        "data": workload.data_source,
        "steps": options.steps,
        "fast_path": model.use_fast_path,
        "cuda_graphs": len(step_runner.graph_cache),
        "precision": device.precision,
    }


def measure_baseline(
    options: argparse.Namespace, timer: RoundRobinTimer, *, tuned: bool, compiled: bool = False
) -> BenchmarkResult:
    """Time the Hugging Face Trainer, or an equivalent loop if `accelerate` is not installed.

    Args:
        options: Parsed options, with the attributes that `main` adds.
        timer: Receives the rows and FLOPs of each interval.
        tuned: Whether to group batches by length, use `--precision` and skip gradient clipping.
            Otherwise the Trainer's defaults apply.
        compiled: Whether to use `torch.compile`.

    Returns:
        The name of the loop, and its precision.
    """
    import torch
    import transformers
    from transformers.trainer_pt_utils import get_length_grouped_indices

    from cfdebias.models.devices import select_device

    workload = Workload(options)
    torch.manual_seed(0)
    tokens = workload.tokens
    row_order = np.arange(len(tokens))
    if tuned:
        row_order = np.array(get_length_grouped_indices(tokens.lengths.tolist(), BATCH_SIZE))
    batches = np.split(row_order, range(BATCH_SIZE, len(row_order), BATCH_SIZE))
    start_offsets = tokens.starts
    examples = []
    for row_index in np.concatenate(workload.schedule_batches(batches)):
        span = slice(start_offsets[row_index], start_offsets[row_index] + tokens.lengths[row_index])
        example = {
            "input_ids": tokens.ids[span].tolist(),
            "labels": int(workload.labels[row_index]),
        }
        if len(tokens.segments):
            example["token_type_ids"] = tokens.segments[span].tolist()
        examples.append(example)
    model = workload.build_model(transformers.AutoModelForSequenceClassification)
    device = select_device(options.precision if tuned else "fp32")
    has_accelerate = importlib.util.find_spec("accelerate") is not None
    run_training = _run_trainer if has_accelerate else _run_manual_loop
    run_training(
        model,
        examples,
        collator=transformers.DataCollatorWithPadding(workload.tokenizer),
        device=device,
        step_callback=partial(workload.record_step, timer),
        max_grad_norm=0.0 if tuned else 1.0,
        compiled=compiled,
    )
    loop_name = "Trainer" if has_accelerate else "the Trainer's steps, by hand"
    return {"loop": loop_name, "precision": device.precision}


def _run_trainer(
    model: Any,
    examples: list[Any],
    collator: Any,
    device: Any,
    step_callback: Callable[[], None],
    max_grad_norm: float,
    compiled: bool,
) -> None:
    """Train `model` on `examples` in order with the Trainer, calling `step_callback` each step."""
    import torch
    import transformers

    class SequentialTrainer(transformers.Trainer):
        def _get_train_sampler(self, *_: Any) -> Any:
            return torch.utils.data.SequentialSampler(examples)

    class TimingCallback(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            step_callback()

    with tempfile.TemporaryDirectory() as output_directory:
        arguments = transformers.TrainingArguments(
            output_directory,
            per_device_train_batch_size=BATCH_SIZE,
            num_train_epochs=1,
            max_grad_norm=max_grad_norm,
            bf16=device.dtype == torch.bfloat16,
            fp16=device.dtype == torch.float16,
            use_cpu=not device.is_cuda,
            torch_compile=compiled,
            save_strategy="no",
            disable_tqdm=True,
        )
        SequentialTrainer(
            model, arguments, collator, examples, callbacks=[TimingCallback()]
        ).train()


def _run_manual_loop(
    model: Any,
    examples: list[Any],
    collator: Any,
    device: Any,
    step_callback: Callable[[], None],
    max_grad_norm: float,
    compiled: bool,
) -> None:
    """Run the steps of `_run_trainer` without the Trainer, which requires `accelerate`.

    The Trainer's overhead is therefore not measured.
    """
    import torch

    model.to(device.torch_device).train()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    forward = torch.compile(model) if compiled else model
    for start in range(0, len(examples), BATCH_SIZE):
        batch = collator(examples[start : start + BATCH_SIZE]).to(device.torch_device)
        with device.autocast():
            loss = forward(**batch).loss
        loss.backward()
        if max_grad_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        step_callback()


def _is_small_model(model_name: str) -> bool:
    import transformers

    from cfdebias.models import hub

    if model_name == "random" or not hub.is_reachable(model_name):
        return False
    config = transformers.AutoConfig.from_pretrained(model_name)
    return config.hidden_size * config.num_hidden_layers < 2000


def main() -> None:
    """Time cfdebias and the selected baselines, and print the comparison."""
    parser = harness.build_comparison_parser(__doc__, "google-bert/bert-base-uncased")
    parser.add_argument("--rows", type=int, default=20_000, help="pairs to sample batches from")
    parser.add_argument(
        "--steps", type=int, help="timed steps (default: 200, or 8 for a base-size model on a CPU)"
    )
    options = parser.parse_args()
    from cfdebias.models import devices

    options.on_gpu = devices.diagnose_gpu() is None
    if not options.steps:
        options.steps = 200 if options.on_gpu or _is_small_model(options.model) else 8
    # On a GPU, synchronizing after each step would hide the gain from asynchronous execution.
    max_interval_count = 1 if options.on_gpu else 12
    options.intervals_per_round = max(
        divisor for divisor in range(1, max_interval_count + 1) if options.steps % divisor == 0
    )
    baselines = {
        "peer_default": partial(measure_baseline, options, tuned=False),
        "peer_grouped": partial(measure_baseline, options, tuned=True),
    }
    if options.on_gpu:
        baselines["peer_compiled"] = partial(measure_baseline, options, tuned=True, compiled=True)
    benchmarks: dict[str, harness.BenchmarkFunction] = {
        "matmul": partial(
            harness.measure_matmul_throughput,
            precision=options.precision,
            training=True,
            interval_count=options.rounds * options.intervals_per_round,
        ),
        "ours": partial(measure_cfdebias, options),
        **harness.select_baselines(options, baselines),
    }
    results = harness.run_interleaved_benchmarks(options, benchmarks, options.intervals_per_round)
    harness.print_result(options, harness.compare_with_baselines(results))


if __name__ == "__main__":
    main()
