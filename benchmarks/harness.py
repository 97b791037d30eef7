"""Shared benchmark code: options, input data, timing in worker processes, and result output.

A *baseline* is another implementation of the same job. Options and JSON keys call it a "peer".
"""

import argparse
import json
import multiprocessing
import os
import platform
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

# A GPU node may have this checkout and its dependencies, but no installed cfdebias.
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

from cfdebias.core.tasks import BUILT_IN_TASKS
from cfdebias.datasets import demo
from cfdebias.models import PRECISIONS

BenchmarkResult = dict[str, Any]
BenchmarkFunction = Callable[["RoundRobinTimer"], BenchmarkResult]

# `ru_maxrss` is in bytes on macOS, and in kibibytes on Linux.
RSS_PER_MB = 2**20 if sys.platform == "darwin" else 2**10
VOCABULARY = [word for word in demo.build_vocabulary() if word.isalpha()]
CFDEBIAS_COMMAND = [sys.executable, "-m", "cfdebias"]
# A child process inherits its parent's peak RSS, so a small intermediate process measures it.
TIMING_SCRIPT = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""


def build_argument_parser(description: str | None) -> argparse.ArgumentParser:
    """Build a parser with `description` and the options `--data-dir` and `--json`."""
    parser = argparse.ArgumentParser(description=description)
    test_data_root = os.environ.get("CFDEBIAS_TEST_DATA")
    parser.add_argument(
        "--data-dir",
        default=f"{test_data_root}/data" if test_data_root else None,
        help="directory of real datasets (default: $CFDEBIAS_TEST_DATA/data, else generated data)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def build_comparison_parser(description: str | None, default_model: str) -> argparse.ArgumentParser:
    """Build a parser with `description` for comparing throughput on `default_model`."""
    parser = build_argument_parser(description)
    parser.add_argument("--model", default=default_model, help="a Hub id, a directory, or 'random'")
    parser.add_argument("--rounds", type=int, default=3, help="rounds to take the median of")
    parser.add_argument("--precision", choices=PRECISIONS, default="auto")
    parser.add_argument("--peers", help="comma-separated baselines to run (default: all)")
    parser.add_argument(
        "--cpu-time",
        action="store_true",
        help="measure CPU time, not wall time, for a busy machine; requires OMP_NUM_THREADS=1",
    )
    return parser


def find_data_file(data_directory: str | None, task: str, split: str) -> Path | None:
    """Return the file of `task` and `split` in `data_directory`, or None if there is none."""
    return next(Path(data_directory, task).glob(f"{split}.*"), None) if data_directory else None


def sample_mnli_pairs(
    data_directory: str | None, split: str, row_count: int
) -> tuple[list[tuple[str, ...]], str]:
    """Sample MNLI text pairs, or generate them if the split has no file.

    Generated pairs are random words with MNLI's long-tailed lengths: about 26 and 11 tokens.

    Args:
        data_directory: Directory that contains `mnli/`, or None to generate the pairs.
        split: Split name, such as `"train"`.
        row_count: Number of pairs. A smaller file gives all of its pairs.

    Returns:
        The pairs, and a description of their source.
    """
    rng = np.random.default_rng(0)
    if path := find_data_file(data_directory, "mnli", split):
        from cfdebias.io import read_dataset

        pairs = read_dataset(path).get_texts()
        return [pairs[i] for i in rng.permutation(len(pairs))[:row_count]], f"MNLI {split}"
    lengths = rng.lognormal(mean=[3.03, 2.35], sigma=[0.65, 0.42], size=(row_count, 2))
    pairs = [
        tuple(" ".join(rng.choice(VOCABULARY, length)) for length in pair_lengths)
        for pair_lengths in lengths.clip(1, 240).round().astype(int)
    ]
    return pairs, "generated, with MNLI's lengths"


def select_central_slices(
    indices: np.ndarray, slice_count: int, slice_size: int
) -> list[np.ndarray]:
    """Split `indices` into `slice_count` equal bins, and take the central `slice_size` of each."""
    return [
        bin_indices[max(0, len(bin_indices) - slice_size) // 2 :][:slice_size]
        for bin_indices in np.array_split(indices, slice_count)
    ]


def measure_command(
    command: list[str], repeat_count: int = 1, working_directory: Path | None = None
) -> BenchmarkResult:
    """Measure a command from start to exit, and exit with its stderr if it fails.

    Args:
        command: Program and arguments.
        repeat_count: Number of runs.
        working_directory: Directory to run in, or None for the current one.

    Returns:
        The medians of wall time (`seconds`), CPU time (`cpu_seconds`) and peak RSS (`peak_mb`).
    """
    timed_command = [sys.executable, "-c", TIMING_SCRIPT, *command]
    measurements = []
    for _ in range(repeat_count):
        process = subprocess.run(
            timed_command, cwd=working_directory, capture_output=True, text=True, check=False
        )
        if process.returncode:
            sys.exit(process.stderr)
        measurements.append([float(number) for number in process.stdout.split()])
    seconds, cpu_seconds, peak_rss = np.median(measurements, axis=0)
    return {"seconds": seconds, "cpu_seconds": cpu_seconds, "peak_mb": round(peak_rss / RSS_PER_MB)}


def save_random_classifier(output_directory: str, **config_overrides: int) -> None:
    """Save a randomly initialized BERT-base with `config_overrides` to `output_directory`."""
    import transformers

    from cfdebias.models import random_init

    config = transformers.BertConfig(
        id2label=dict(enumerate(BUILT_IN_TASKS["mnli"].classes)), **config_overrides
    )
    transformers.BertForSequenceClassification(config).save_pretrained(output_directory)
    random_init.build_word_tokenizer(VOCABULARY).save_pretrained(output_directory)


class RoundRobinTimer:
    """Times a worker process in intervals that the parent process schedules.

    Args:
        connection: The worker's end of the pipe to the parent.
        use_cpu_time: Whether to measure CPU time instead of wall time.
    """

    def __init__(self, connection: Connection, use_cpu_time: bool) -> None:
        self.connection = connection
        self.clock = time.process_time if use_cpu_time else time.perf_counter

    def start_interval(self) -> None:
        """Block until the parent schedules this worker, then start timing."""
        _synchronize_cuda()
        self.connection.send("ready")
        self.connection.recv()
        self.start_time = self.clock()

    def stop_interval(self, row_count: float, flops: float = 0) -> None:
        """Send the parent the elapsed time, with the interval's `row_count` and `flops`."""
        _synchronize_cuda()
        self.connection.send((self.clock() - self.start_time, row_count, flops))


def _synchronize_cuda() -> None:
    if "torch" in sys.modules and (cuda := sys.modules["torch"].cuda).is_initialized():
        cuda.synchronize()


def silence_transformers() -> None:
    """Turn off the warnings and progress bars of transformers."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def measure_matmul_throughput(
    timer: RoundRobinTimer, *, precision: str, training: bool, interval_count: int
) -> BenchmarkResult:
    """Time large matrix multiplications with the dtype and library that cfdebias uses.

    Args:
        timer: Receives the FLOPs of each interval.
        precision: Value of `--precision`.
        training: Whether to resolve `precision` for training instead of inference.
        interval_count: Number of timed intervals, over all rounds.

    Returns:
        A description of the device, under `device`.
    """
    import torch

    from cfdebias.models.devices import select_device, tune_process
    from cfdebias.models.fast.linear import InferenceLinear

    tune_process()
    device = select_device(precision, training=training)
    size = 8192 if device.is_cuda else 2048
    repeat_count = 20 if device.is_cuda else 1
    inputs, weight = torch.randn(2, size, size, device=device.torch_device, dtype=device.dtype)
    matmul = weight.mm if device.is_cuda else InferenceLinear(weight, None, device.dtype)
    matmul(inputs)  # warm-up
    for _ in range(interval_count):
        timer.start_interval()
        for _ in range(repeat_count):
            matmul(inputs)
        timer.stop_interval(row_count=0, flops=repeat_count * 2 * size**3)
    return {"device": device.format_description()}


def estimate_forward_flops(config: Any, lengths: np.ndarray) -> float:
    """Estimate the FLOPs that an encoder's forward pass requires.

    Args:
        config: The model's transformers configuration.
        lengths: Token count of each row.

    Returns:
        The total over all rows, without padding, and with the last layer applied to [CLS] only.
    """
    hidden_size = config.hidden_size
    intermediate_size = getattr(config, "intermediate_size", 4 * hidden_size)
    token_flops = 8 * hidden_size**2 + 4 * hidden_size * intermediate_size
    attention_flops = 4 * hidden_size * (lengths.astype(float) ** 2).sum()
    layer_flops = token_flops * lengths.sum() + attention_flops
    return float((config.num_hidden_layers - 1) * layer_flops + token_flops * len(lengths))


def _run_worker(benchmark: BenchmarkFunction, timer: RoundRobinTimer) -> None:
    """Run `benchmark`, and send its result and peak memory through the pipe of `timer`."""
    os.dup2(2, 1)  # stdout is reserved for the parent's report
    result = benchmark(timer)
    result["peak_mb"] = round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / RSS_PER_MB)
    if "torch" in sys.modules and (cuda := sys.modules["torch"].cuda).is_initialized():
        result["peak_gpu_mb"] = round(cuda.max_memory_allocated() / 2**20)
    timer.connection.send(result)


def select_baselines(
    options: argparse.Namespace, baselines: Mapping[str, BenchmarkFunction]
) -> dict[str, BenchmarkFunction]:
    """Return the `baselines` that `options.peers` names, or all, and exit on an unknown name."""
    names = options.peers.split(",") if options.peers else list(baselines)
    if unknown_names := set(names) - set(baselines):
        choices = ", ".join(baselines)
        sys.exit(f"--peers: {unknown_names.pop()} is not available. Choose from: {choices}.")
    return {name: baselines[name] for name in names}


def run_interleaved_benchmarks(
    options: argparse.Namespace,
    benchmarks: Mapping[str, BenchmarkFunction],
    intervals_per_round: int,
) -> dict[str, BenchmarkResult]:
    """Run benchmarks round-robin, each in a separate process.

    Separate processes keep one benchmark's allocator state and peak memory from affecting
    another. The intervals are short because a shared machine's speed drifts within seconds.

    Args:
        options: Parsed options, with `rounds` and `cpu_time`.
        benchmarks: Picklable functions, by name.
        intervals_per_round: Number of intervals that each function times in one round.

    Returns:
        Each function's result, by name, extended with the median `rate` (rows per second) and
        `gflops` unless they are zero. `rounds` holds the first of these two for each round.
    """
    if options.cpu_time and os.environ.get("OMP_NUM_THREADS") != "1":
        sys.exit("--cpu-time sums the time of all threads. Set OMP_NUM_THREADS=1.")
    context = multiprocessing.get_context("spawn")
    connections = {}
    last_messages = {}
    round_totals = {name: np.zeros((options.rounds, 3)) for name in benchmarks}
    try:
        for name, benchmark in benchmarks.items():
            print(f"Preparing {name} …", file=sys.stderr)
            connections[name], worker_connection = context.Pipe()
            timer = RoundRobinTimer(worker_connection, options.cpu_time)
            context.Process(target=_run_worker, args=(benchmark, timer), daemon=True).start()
            worker_connection.close()
        # The workers warm up concurrently, and none is timed until all are ready.
        for name in benchmarks:
            connections[name].recv()
        for round_index in range(options.rounds):
            print(f"Round {round_index + 1} of {options.rounds} …", file=sys.stderr)
            for name in [*benchmarks] * intervals_per_round:
                connections[name].send("go")
                round_totals[name][round_index] += connections[name].recv()
                # This message is "ready", or the worker's result after its last interval.
                last_messages[name] = connections[name].recv()
    except EOFError:
        sys.exit(f"The worker process of {name} failed. Pass --peers to exclude a baseline.")
    results = {}
    for name, totals in round_totals.items():
        seconds, row_counts, flops = totals.T
        metrics = {"rate": row_counts / seconds, "gflops": flops / seconds / 1e9}
        metrics = {key: values.tolist() for key, values in metrics.items() if values.any()}
        medians = {key: statistics.median(values) for key, values in metrics.items()}
        results[name] = {**medians, **last_messages[name], "rounds": next(iter(metrics.values()))}
    return results


def compare_with_baselines(results: dict[str, BenchmarkResult]) -> BenchmarkResult:
    """Compare the throughput of cfdebias with that of the default and the best baseline.

    The best baseline is the fastest with the same precision as cfdebias, or else the fastest.

    Args:
        results: Output of `run_interleaved_benchmarks`, with `ours`, `matmul` and `peer*` keys.

    Returns:
        The rates and their ratios, with `results` under `details`.
    """
    cfdebias_result = results["ours"]
    matmul_result = results["matmul"]
    baseline_names = [name for name in results if name.startswith("peer")]
    same_precision_names = [
        name
        for name in baseline_names
        if results[name]["precision"] == cfdebias_result["precision"]
    ]
    best_name = max(same_precision_names or baseline_names, key=lambda name: results[name]["rate"])
    best_result = results[best_name]
    default_rate = results.get("peer_default", {}).get("rate")
    round_speedups = np.divide(cfdebias_result["rounds"], best_result["rounds"])
    return {
        "device": matmul_result["device"],
        "unit": "rows a second",
        "ours": cfdebias_result["rate"],
        "peer_default": default_rate,
        "peer_best": best_result["rate"],
        "best_peer": best_name,
        "against_default": cfdebias_result["rate"] / default_rate if default_rate else None,
        "against_best": cfdebias_result["rate"] / best_result["rate"],
        "against_best_by_round": round_speedups.tolist(),
        "matmul_gflops": matmul_result["gflops"],
        "share_of_matmul": cfdebias_result["gflops"] / matmul_result["gflops"],
        "details": results,
    }


def print_result(options: argparse.Namespace, result: BenchmarkResult) -> None:
    """Print `result` rounded to three decimals, as JSON if `options.json` is set."""
    result = {"machine": f"{platform.machine()}, {os.cpu_count()} cores", **result}
    result = json.loads(json.dumps(result), parse_float=lambda text: round(float(text), 3))
    lines = (f"{key:>18}  {value}" for key, value in result.items())
    print(json.dumps(result) if options.json else "\n".join(lines))
