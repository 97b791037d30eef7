"""Compare the scores and throughput of a prompted model with those of plain transformers.

`peer_default` uses batch size 1. The other baselines sort the rows by length, pad on the left, and
compute only the last logits. All baselines run one forward pass per verbalizer (`--answers`),
unless every verbalizer is a single token.
"""

import argparse
import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import harness
import numpy as np
from harness import BenchmarkResult, RoundRobinTimer

DEFAULT_PROMPT = "Tweet: {text}\nIs the sentiment of this tweet negative, neutral or positive?"
ROWS_PER_INTERVAL = 32


def _time_predictions(
    options: argparse.Namespace, timer: RoundRobinTimer, predict: Callable[[list[str]], Any]
) -> BenchmarkResult:
    """Warm up `predict`, time it on `options.chunks`, and return the last round's scores."""
    predict(options.chunks[0][:2])
    for _ in range(options.rounds):
        scores = []
        for texts in options.chunks:
            timer.start_interval()
            scores.append(predict(texts))
            timer.stop_interval(len(texts))
    return {"scores": np.concatenate(scores)}


def measure_cfdebias(options: argparse.Namespace, timer: RoundRobinTimer) -> BenchmarkResult:
    """Time `PromptedModel` on `options.chunks` with `timer`."""
    from cfdebias.models.devices import tune_process
    from cfdebias.models.llm.local import PromptedModel

    tune_process()
    model = PromptedModel(options.model, options.prompt, options.answers)
    result = _time_predictions(options, timer, lambda texts: model.predict(list(zip(texts))))
    return {**result, "device": model.device.format_description()}


class ReferencePromptedModel:
    """A reference implementation of verbalizer scoring that uses only transformers.

    Args:
        options: Parsed options, with `model`, `prompt` and `answers`.
        batch_size: Rows per forward pass.
    """

    def __init__(self, options: argparse.Namespace, batch_size: int) -> None:
        import torch
        import transformers

        harness.silence_transformers()
        self.template = options.prompt
        self.batch_size = batch_size
        config = transformers.AutoConfig.from_pretrained(options.model)
        self.is_decoder = not config.is_encoder_decoder
        auto_class = (
            transformers.AutoModelForCausalLM
            if self.is_decoder
            else transformers.AutoModelForSeq2SeqLM
        )
        self.model = auto_class.from_pretrained(
            options.model, dtype=torch.float32, use_kernels=False
        )
        self.model.to("cuda" if torch.cuda.is_available() else "cpu")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.tokenizer.padding_side = "left" if self.is_decoder else "right"
        prefix = " " if self.is_decoder and not self.tokenizer.chat_template else ""
        verbalizers = [prefix + verbalizer for verbalizer in options.answers]
        self.verbalizer_ids = self.tokenizer(verbalizers, add_special_tokens=False)["input_ids"]

    def encode_prompt(self, text: str) -> list[int]:
        """Return the token ids of the prompt for `text`, in the chat template if there is one."""
        prompt = self.template.replace("{text}", text)
        if not self.tokenizer.chat_template:
            return self.tokenizer(prompt)["input_ids"]
        messages = [{"role": "user", "content": prompt}]
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    def compute_log_probs(self, prompt_ids: list[list[int]], target_ids: list[int]) -> np.ndarray:
        """Compute the next-token log-probabilities at each position of one verbalizer.

        Args:
            prompt_ids: Token ids of each prompt in the batch.
            target_ids: Token ids of the verbalizer.

        Returns:
            An array of shape (prompts, verbalizer tokens, vocabulary size).
        """
        import torch

        input_ids = [ids + target_ids[:-1] for ids in prompt_ids] if self.is_decoder else prompt_ids
        device = self.model.device
        batch = self.tokenizer.pad({"input_ids": input_ids}, return_tensors="pt").to(device)
        if self.is_decoder:
            position_ids = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
            extra_inputs = {"position_ids": position_ids, "logits_to_keep": len(target_ids)}
        else:
            extra_inputs = {"labels": torch.tensor([target_ids] * len(prompt_ids), device=device)}
        with torch.inference_mode():
            logits = self.model(**batch, **extra_inputs, use_cache=False).logits
            return logits.log_softmax(-1).cpu().numpy()

    def predict(self, texts: list[str]) -> np.ndarray:
        """Return each verbalizer's log-probability for `texts`, with shape (texts, verbalizers)."""
        prompt_ids = list(map(self.encode_prompt, texts))
        row_order = np.argsort([len(ids) for ids in prompt_ids])
        scores = np.empty((len(texts), len(self.verbalizer_ids)))
        batch_starts = range(self.batch_size, len(row_order), self.batch_size)
        for row_indices in np.split(row_order, batch_starts):
            batch_ids = [prompt_ids[i] for i in row_indices]
            # Verbalizers that differ only in their last token need one forward pass.
            log_probs_by_prefix = {}
            for class_index, target_ids in enumerate(self.verbalizer_ids):
                prefix = tuple(target_ids[:-1])
                if prefix not in log_probs_by_prefix:
                    log_probs_by_prefix[prefix] = self.compute_log_probs(batch_ids, target_ids)
                token_log_probs = log_probs_by_prefix[prefix][:, range(len(target_ids)), target_ids]
                scores[row_indices, class_index] = token_log_probs.sum(axis=1)
        return scores


def measure_baseline(
    options: argparse.Namespace, batch_size: int, timer: RoundRobinTimer
) -> BenchmarkResult:
    """Time `ReferencePromptedModel` at `batch_size` on `options.chunks` with `timer`."""
    return _time_predictions(options, timer, ReferencePromptedModel(options, batch_size).predict)


def main() -> None:
    """Time cfdebias and the selected baselines, and print their rates and score differences."""
    parser = harness.build_comparison_parser(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("file", help="file with one text per row")
    parser.add_argument("--rows", type=int, default=96)
    parser.add_argument("--prompt", default=DEFAULT_PROMPT)
    parser.add_argument(
        "--answers", default="negative,neutral,positive", type=lambda value: value.split(",")
    )
    options = parser.parse_args()
    if options.precision == "bf16":
        sys.exit("This benchmark compares scores in fp32. Omit --precision.")
    from cfdebias.io import read_dataset

    # Each chunk has texts of similar length, so the baselines pad as little as on the whole file.
    texts = sorted(read_dataset(options.file).second, key=len)
    chunk_count = math.ceil(min(options.rows, len(texts)) / ROWS_PER_INTERVAL)
    chunk_indices = harness.select_central_slices(
        np.arange(len(texts)), chunk_count, math.ceil(options.rows / chunk_count)
    )
    options.chunks = [[texts[i] for i in row_indices] for row_indices in chunk_indices]
    baselines = {
        "peer_default": partial(measure_baseline, options, 1),
        "peer_8": partial(measure_baseline, options, 8),
        "peer_32": partial(measure_baseline, options, 32),
    }
    benchmarks: dict[str, harness.BenchmarkFunction] = {
        "ours": partial(measure_cfdebias, options),
        **harness.select_baselines(options, baselines),
    }
    results = harness.run_interleaved_benchmarks(options, benchmarks, chunk_count)
    cfdebias_scores = results["ours"].pop("scores")
    for name in set(results) - {"ours"}:
        baseline_result = results[name]
        max_difference = float(np.abs(baseline_result.pop("scores") - cfdebias_scores).max())
        baseline_result["largest_gap_in_millionths"] = 1e6 * max_difference
        baseline_result["ours_against_it"] = results["ours"]["rate"] / baseline_result["rate"]
    metadata = {"model": options.model, "rows": len(cfdebias_scores), "unit": "rows a second"}
    harness.print_result(options, metadata | results)


if __name__ == "__main__":
    main()
