"""Compare inference throughput, from text to logits, with transformers and ONNX Runtime.

On a CPU, each timed chunk is a contiguous slice of the whole file sorted by length. Few pairs are
therefore enough, and the baselines' sorted batches have as little padding as on the whole file.
"""

import argparse
import importlib.util
import math
import multiprocessing
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import harness
import numpy as np
from harness import BenchmarkFunction, BenchmarkResult, RoundRobinTimer

MNLI_DEV_ROW_COUNT = 9815
ROWS_PER_INTERVAL = 64
TextRows = list[tuple[str, ...]]


class TimedChunk(NamedTuple):
    """The rows of one timed interval, and the FLOPs that their forward pass requires."""

    rows: TextRows
    flops: float


def _time_predictions(
    options: argparse.Namespace, timer: RoundRobinTimer, predict: Callable[[TextRows], Any]
) -> BenchmarkResult:
    """Warm up `predict`, time it on `options.chunks`, and return the last round's predictions."""
    warmup_rows = options.chunks[0].rows
    predict(warmup_rows if options.on_gpu else warmup_rows[:16])
    for _ in range(options.rounds):
        predictions = []
        for rows, flops in options.chunks:
            timer.start_interval()
            logits = predict(rows)
            timer.stop_interval(len(rows), flops)
            predictions.append(np.argmax(logits, axis=1))
    return {"predictions": np.concatenate(predictions)}


def measure_cfdebias(options: argparse.Namespace, timer: RoundRobinTimer) -> BenchmarkResult:
    """Time `ClassifierPredictor` on `options.chunks` with `timer`."""
    from cfdebias.models.devices import tune_process
    from cfdebias.models.inference import ClassifierPredictor

    tune_process()
    predictor = ClassifierPredictor(options.model, precision=options.precision)
    result = _time_predictions(options, timer, predictor.predict)
    return {**result, "data": options.data_source, "precision": predictor.device.precision}


def measure_pipeline(options: argparse.Namespace, timer: RoundRobinTimer) -> BenchmarkResult:
    """Time `transformers.pipeline` with its defaults on `options.chunks` with `timer`."""
    import transformers

    harness.silence_transformers()
    pipeline = transformers.pipeline(
        "text-classification",
        options.model,
        top_k=None,
        dtype="float32",
        model_kwargs={"use_kernels": False},
    )
    class_names = pipeline.model.config.id2label

    def predict_scores(rows: TextRows) -> Any:
        inputs = [dict(zip(("text", "text_pair"), row, strict=False)) for row in rows]
        outputs = pipeline(inputs, truncation=True)
        row_scores = [{entry["label"]: entry["score"] for entry in output} for output in outputs]
        return [[scores[class_names[i]] for i in range(len(class_names))] for scores in row_scores]

    result = _time_predictions(options, timer, predict_scores)
    return {**result, "batch_size": 1, "precision": "fp32"}


def _build_batched_predictor(
    model_name: str, batch_size: int, run_batch: Callable[[Any], Any]
) -> Callable[[TextRows], Any]:
    """Return a function that tokenizes rows and calls `run_batch` on length-sorted batches."""
    import transformers

    harness.silence_transformers()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)

    def predict_logits(rows: TextRows) -> Any:
        text_columns = map(list, zip(*rows, strict=True))
        encodings = tokenizer(*text_columns, truncation=True, max_length=512)
        row_order = np.argsort([len(ids) for ids in encodings["input_ids"]])
        logits = []
        for row_indices in np.split(row_order, range(batch_size, len(row_order), batch_size)):
            batch = {key: [values[i] for i in row_indices] for key, values in encodings.items()}
            logits.append(run_batch(dict(tokenizer.pad(batch, return_tensors="np"))))
        return np.concatenate(logits)[np.argsort(row_order)]

    return predict_logits


def measure_transformers(
    options: argparse.Namespace, batch_size: int, timer: RoundRobinTimer
) -> BenchmarkResult:
    """Time the transformers model of `options` on sorted batches of `batch_size` with `timer`."""
    import torch
    import transformers

    from cfdebias.models.devices import select_device

    harness.silence_transformers()
    device = select_device(options.precision, training=False)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        options.model, dtype=device.dtype, use_kernels=False
    ).to(device.torch_device)

    @torch.inference_mode()
    def run_batch(batch: Any) -> Any:
        inputs = {
            key: torch.from_numpy(values).to(device.torch_device) for key, values in batch.items()
        }
        return model(**inputs).logits.float().cpu().numpy()

    predict = _build_batched_predictor(options.model, batch_size, run_batch)
    result = _time_predictions(options, timer, predict)
    return {**result, "batch_size": batch_size, "precision": device.precision}


def measure_onnx_runtime(
    options: argparse.Namespace, batch_size: int, precision: str, timer: RoundRobinTimer
) -> BenchmarkResult:
    """Time `<precision>.onnx` in `options.onnx_dir` on batches of `batch_size` with `timer`."""
    import onnxruntime

    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = options.thread_count
    # Otherwise its threads keep spinning during the next worker's interval.
    session_options.add_session_config_entry("session.force_spinning_stop", "1")
    model_path = Path(options.onnx_dir, f"{precision}.onnx")
    session = onnxruntime.InferenceSession(model_path, session_options)
    input_names = [model_input.name for model_input in session.get_inputs()]

    def run_batch(batch: Any) -> Any:
        return session.run(None, {name: batch[name] for name in input_names})[0]

    predict = _build_batched_predictor(options.model, batch_size, run_batch)
    result = _time_predictions(options, timer, predict)
    return {**result, "batch_size": batch_size, "precision": precision}


def export_onnx_model(model_name: str, output_directory: Path, quantize: bool) -> None:
    """Export a classifier to `fp32.onnx`, with the fusions of ONNX Runtime's transformer optimizer.

    Args:
        model_name: Hub id or directory of the model.
        output_directory: Existing directory for the files.
        quantize: Whether to also write `int8.onnx`, by dynamic quantization.
    """
    import onnx
    import torch
    import transformers
    from onnxruntime import quantization
    from onnxruntime.transformers import optimizer

    harness.silence_transformers()
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        model_name, dtype=torch.float32, use_kernels=False, attn_implementation="eager"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    example = tokenizer(["a b c", "a"], ["d", "e"], padding=True, return_tensors="pt")
    input_names = [
        name for name in ("input_ids", "attention_mask", "token_type_ids") if name in example
    ]
    if model.config.model_type == "distilbert":
        # DistilBERT has no segment embeddings.
        input_names = input_names[:2]
    fp32_path = str(output_directory / "fp32.onnx")
    torch.onnx.export(
        model,
        tuple(example[name] for name in input_names),
        fp32_path,
        input_names=input_names,
        dynamic_axes={name: {0: "pairs", 1: "tokens"} for name in input_names},
        dynamo=False,
    )
    fused_model = optimizer.optimize_model(
        fp32_path,
        "bert",
        num_heads=model.config.num_attention_heads,
        hidden_size=model.config.hidden_size,
    )
    fusion_counts = fused_model.get_fused_operator_statistics()
    print({name: count for name, count in fusion_counts.items() if count}, file=sys.stderr)
    fused_model.save_model_to_file(fp32_path)
    if quantize:
        quantization.quantize_dynamic(
            fp32_path,
            output_directory / "int8.onnx",
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )


def _build_chunks(options: argparse.Namespace) -> tuple[list[TimedChunk], str]:
    """Return the chunks of one round for `options`, and a description of their source."""
    import transformers

    from cfdebias.models.tokenization import load_tokenizer, tokenize_texts

    row_count = options.rows or (MNLI_DEV_ROW_COUNT if options.on_gpu else 5 * ROWS_PER_INTERVAL)
    if options.file:
        from cfdebias.io import read_dataset

        rows = read_dataset(options.file).get_texts()
        data_source = Path(options.file).name
    else:
        rows, data_source = harness.sample_mnli_pairs(
            options.data_dir, "dev_matched", max(row_count, MNLI_DEV_ROW_COUNT)
        )
    lengths = tokenize_texts(load_tokenizer(options.model), rows, max_length=512).lengths
    if options.on_gpu:
        chunk_indices = [np.arange(len(rows))[:row_count]]
    else:
        chunk_count = math.ceil(row_count / ROWS_PER_INTERVAL)
        chunk_indices = harness.select_central_slices(
            np.argsort(lengths, kind="stable"), chunk_count, row_count // chunk_count
        )
    config = transformers.AutoConfig.from_pretrained(options.model)
    chunks = [
        TimedChunk(
            rows=[rows[i] for i in row_indices],
            flops=harness.estimate_forward_flops(config, lengths[row_indices]),
        )
        for row_indices in chunk_indices
    ]
    return chunks, data_source


def _prepare_baselines(options: argparse.Namespace) -> dict[str, BenchmarkFunction]:
    """Return the baselines that `options` selects, and export the ONNX files that they need."""
    baselines: dict[str, BenchmarkFunction] = {"peer_default": partial(measure_pipeline, options)}
    for batch_size in (32, 128, 512) if options.on_gpu else (2, 4, 8, 32):
        baselines[f"peer_{batch_size}"] = partial(measure_transformers, options, batch_size)
    if options.on_gpu or not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        print("Skipping ONNX Runtime: it requires a CPU, onnx and onnxruntime.", file=sys.stderr)
        return harness.select_baselines(options, baselines)
    baselines["peer_onnx_8"] = partial(measure_onnx_runtime, options, 8, "fp32")
    baselines["peer_onnx_32"] = partial(measure_onnx_runtime, options, 32, "fp32")
    baselines["peer_onnx_int8"] = partial(measure_onnx_runtime, options, 8, "int8")
    baselines = harness.select_baselines(options, baselines)
    onnx_directory = Path(options.onnx_dir)
    quantize = "peer_onnx_int8" in baselines
    last_export_path = onnx_directory / ("int8.onnx" if quantize else "fp32.onnx")
    if any("onnx" in name for name in baselines) and not last_export_path.exists():
        onnx_directory.mkdir(parents=True, exist_ok=True)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(export_onnx_model, (options.model, onnx_directory, quantize))
    return baselines


def main() -> None:
    """Time cfdebias and the selected baselines, and print the comparison."""
    parser = harness.build_comparison_parser(__doc__, "FacebookAI/roberta-large-mnli")
    parser.add_argument("--rows", type=int, help="pairs (default: 320 on a CPU, 9,815 on a GPU)")
    parser.add_argument("--file", help="file of single texts or text pairs to use instead of MNLI")
    parser.add_argument("--onnx-dir", help="directory in which to cache this model's ONNX files")
    options = parser.parse_args()
    import torch

    from cfdebias.models import devices, hub

    options.on_gpu = devices.diagnose_gpu() is None
    options.thread_count = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as temporary_directory:
        model_name = options.model
        options.onnx_dir = options.onnx_dir or f"{temporary_directory}/onnx"
        if model_name == "random" or not hub.is_reachable(model_name):
            model_name = "randomly initialised BERT-base"
            harness.save_random_classifier(temporary_directory)
            options.model = temporary_directory
            # This model's vocabulary contains only the generated words.
            options.data_dir = None
        options.chunks, options.data_source = _build_chunks(options)
        benchmarks: dict[str, BenchmarkFunction] = {
            "matmul": partial(
                harness.measure_matmul_throughput,
                precision=options.precision,
                training=False,
                interval_count=options.rounds * len(options.chunks),
            ),
            "ours": partial(measure_cfdebias, options),
            **_prepare_baselines(options),
        }
        results = harness.run_interleaved_benchmarks(options, benchmarks, len(options.chunks))
    row_count = len(results["ours"]["predictions"])
    fp32_predictions = next(
        (result["predictions"] for result in results.values() if result.get("precision") == "fp32"),
        None,
    )
    for result in results.values():
        if "predictions" in result:
            match_mask = result.pop("predictions") == fp32_predictions
            agreement = None if fp32_predictions is None else 100 * match_mask.mean()
            result["same_answers_as_fp32"] = agreement
    harness.print_result(
        options, {"model": model_name, "rows": row_count, **harness.compare_with_baselines(results)}
    )


if __name__ == "__main__":
    main()
