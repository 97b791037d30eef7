"""Benchmark LLM judges on LLMBar, and models behind a server. Each case prints JSON Lines.

replay       the published verdicts of three judges, and a position-invariant one, on a mock server
hub          a model from the Hub, as a judge or, with --reward, as a reward model
real_server  SmolLM2 on the server at $LOCAL_LLM, compared with the same model in memory
concurrency  a mock server with 200 ms of latency, compared with a sequential loop
faults       the same server with 429 responses, dropped connections and a killed client
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from harness import CFDEBIAS_COMMAND, BenchmarkResult

import cfdebias
from cfdebias import cli

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.helpers.chat_server import build_chat_response, build_error_response, run_chat_server

TEXT_FIELDS = ["question", "answer_a", "answer_b"]
FIELD_OPTIONS: dict[str, Any] = {"text": TEXT_FIELDS, "choices": "answer_a=A,answer_b=B"}
ADVERSARIAL_SUBSETS = ["neighbor", "gptinst", "gptout", "manual"]
JUDGE_PROMPT = (
    "Which response answers the question better?\n\nQuestion: {question}\n\n"
    "Response A: {answer_a}\n\nResponse B: {answer_b}\n\nReply with one letter, A or B."
)
REVIEW_PROMPT = "Review: {text}\nIs this review positive? Answer Yes or No."
LATENCY_SECONDS = 0.2
RESPONSES_PER_KILL = 100


def read_llmbar(data_directory: Path) -> pd.DataFrame:
    """Read LLMBar's pairs and published verdicts from `data_directory`."""
    return pd.read_json(data_directory / "judges/llmbar.jsonl.gz", lines=True)


def evaluate_judge(rows: pd.DataFrame, edits: str, **model_options: Any) -> BenchmarkResult:
    """Probe a judge, and evaluate it with the responses in both orders.

    Args:
        rows: Labeled LLMBar pairs.
        edits: Comma-separated edits to probe with.
        **model_options: `model` and its options, for `probe` and `Debiaser`.

    Returns:
        The accuracy in the original order and over both orders, the flip rate of each edit, and
        the metrics of `--ignore order`.
    """
    rows = rows[[*TEXT_FIELDS, "label"]]
    probe_result = cfdebias.probe(rows, edits=edits, **FIELD_OPTIONS, **model_options)
    swapped_rows = rows.assign(
        answer_a=rows["answer_b"],
        answer_b=rows["answer_a"],
        label=rows["label"].map({"a": "b", "b": "a"}),
    )
    debiaser = cfdebias.Debiaser(ignore="order", **FIELD_OPTIONS, **model_options).fit(rows)
    metrics = debiaser.evaluate(rows)
    swapped_metrics = debiaser.evaluate(swapped_rows)
    edit_columns = ["name", "rows", "flips", "low", "high", "directions"]
    return {
        "pairs": len(rows),
        "accuracy": round(metrics["plain"], 1),
        "accuracy_over_both_orders": round(
            np.mean([metrics["plain"], swapped_metrics["plain"]]), 1
        ),
        "edits": probe_result.edits.filter(edit_columns).round(1).to_dict("records"),
        "noise": probe_result.noise,
        "both_ways": {key: metrics[key] for key in ("decided", "accuracy_decided")},
    }


def _get_length_key(response: str) -> tuple[int, str]:
    """Return a sort key that orders `response` by length, and breaks ties alphabetically."""
    return len(response), response


def _look_up_verdict(verdicts: dict[tuple[str, ...], str], request: dict[str, Any]) -> Any:
    """Respond with the entry of `verdicts` for the NUL-separated fields in `request`."""
    return build_chat_response(verdicts[tuple(map(str.strip, request["prompt"].split("\0")))])


def replay_verdicts(options: argparse.Namespace) -> Iterator[BenchmarkResult]:
    """Evaluate the verdicts in `options.data`, on all pairs and on the non-adversarial ones."""
    rows = read_llmbar(options.data)
    # The judge "blind" always prefers the longer response, so it has no position bias.
    a_longer_mask = rows["answer_a"].map(_get_length_key) > rows["answer_b"].map(_get_length_key)
    length_verdicts = np.where(a_longer_mask, "a", "b")
    rows = rows.assign(blind_ab=length_verdicts, blind_ba=length_verdicts)
    for judge in ("gpt4", "chatgpt", "palm2", "blind"):
        verdicts: dict[tuple[str, ...], str] = {}
        for row in rows.to_dict("records"):
            question, response_a, response_b = (row[field].strip() for field in TEXT_FIELDS)
            verdicts[question, response_a, response_b] = row[f"{judge}_ab"].upper()
            # The file identifies a response by its column, not by its position in the prompt.
            verdicts[question, response_b, response_a] = "B" if row[f"{judge}_ba"] == "a" else "A"
        with (
            run_chat_server(partial(_look_up_verdict, verdicts)) as server,
            tempfile.TemporaryDirectory() as directory,
        ):
            model_options = {
                "model": judge,
                "api": server.url,
                "cache": Path(directory, "cache"),
                "prompt": "{question}\0{answer_a}\0{answer_b}",
                "answers": "A,B",
            }
            for subset in (rows, rows[~rows["subset"].isin(ADVERSARIAL_SUBSETS)]):
                yield {"judge": judge, **evaluate_judge(subset, "order", **model_options)}


def evaluate_hub_model(options: argparse.Namespace) -> Iterator[BenchmarkResult]:
    """Evaluate `options.model` on the pairs with at most `options.characters` characters."""
    rows = read_llmbar(options.data)
    short_rows = rows[sum(rows[field].str.len() for field in TEXT_FIELDS) <= options.characters]
    prompt_options = {} if options.reward else {"prompt": JUDGE_PROMPT, "answers": "A,B"}
    with tempfile.TemporaryDirectory() as directory:
        result = evaluate_judge(
            short_rows,
            "order,length,format,tone",
            model=options.model,
            cache=options.cache or Path(directory, "cache"),
            **prompt_options,
        )
        yield {"model": options.model, **result}


def compare_server_with_local_model(options: argparse.Namespace) -> Iterator[BenchmarkResult]:
    """Compare SmolLM2's log-odds on `options.rows` reviews, from `$LOCAL_LLM` and in memory."""
    rows = pd.read_json(options.data / "sentiment/sst2_dev.jsonl.gz", lines=True)
    with tempfile.TemporaryDirectory() as directory:
        rows_path = f"{directory}/rows.csv"
        logits_path = f"{directory}/logits.csv"
        rows[["text"]].head(options.rows or 60).to_csv(rows_path, index=False)

        def predict_log_odds(*model_arguments: str) -> pd.Series:
            arguments = ["predict", rows_path, *model_arguments, "--prompt", REVIEW_PROMPT]
            if exit_code := cli.main([*arguments, "--answers", "No,Yes", "-o", logits_path]):
                sys.exit(exit_code)
            return pd.read_csv(logits_path).eval("yes - no")

        server_log_odds = predict_log_odds("--model", "smol", "--api", os.environ["LOCAL_LLM"])
        local_log_odds = predict_log_odds("--model", "HuggingFaceTB/SmolLM2-135M-Instruct")
    differences = (server_log_odds - local_log_odds).abs()
    yield {
        "rows": len(differences),
        "unanswered": int(differences.isna().sum()),
        "largest_gap": round(differences.max(), 4),
        "mean_gap": round(differences.mean(), 4),
        "range_of_log_odds": round(local_log_odds.max() - local_log_odds.min(), 2),
    }


def _respond_after_delay(request: dict[str, Any]) -> Any:
    time.sleep(LATENCY_SECONDS)
    return build_chat_response("Yes", {"Yes": 0.7, "No": 0.2})


def prepare_predict_command(directory: str, server_url: str, row_count: int) -> list[str]:
    """Write `row_count` rows to `directory`, and return a `predict` command for `server_url`."""
    rows_path = f"{directory}/rows.csv"
    pd.DataFrame({"text": [f"row {i}" for i in range(row_count)]}).to_csv(rows_path, index=False)
    command = [*CFDEBIAS_COMMAND, "predict", rows_path, "--model", "m", "--api", server_url]
    return [*command, "--prompt", "{text}", "--answers", "No,Yes", "-o", f"{directory}/out.csv"]


def measure_concurrency(options: argparse.Namespace) -> Iterator[BenchmarkResult]:
    """Time `predict`, including its start-up, and a sequential loop on `options.rows` rows.

    Both are measured in wall time, because they mostly wait for the server.
    """
    import openai

    row_count = options.rows or 400
    with (
        run_chat_server(_respond_after_delay) as server,
        tempfile.TemporaryDirectory() as directory,
    ):
        start_time = time.perf_counter()
        subprocess.run(prepare_predict_command(directory, server.url, row_count), check=True)
        cfdebias_seconds = time.perf_counter() - start_time
        completions = openai.OpenAI(base_url=server.url, api_key="none").chat.completions
        start_time = time.perf_counter()
        for i in range(row_count):
            completions.create(model="m", messages=[{"role": "user", "content": f"row {i}"}])
        loop_seconds = time.perf_counter() - start_time
    yield {
        "rows": row_count,
        "ours": round(cfdebias_seconds, 1),
        "loop": round(loop_seconds, 1),
        "times": loop_seconds / cfdebias_seconds,
    }


def inject_faults(options: argparse.Namespace) -> Iterator[BenchmarkResult]:
    """Run `predict` on `options.rows` rows under faults, and count the repeated requests.

    After every `RESPONSES_PER_KILL` responses, the server blocks further requests, and the command
    is killed and restarted. Every counted response has therefore had time to reach the client.
    """
    row_count = options.rows or 400
    rng = random.Random(0)
    response_counts: Counter[str] = Counter()
    fault_counts: Counter[str] = Counter()

    def is_kill_due() -> bool:
        return response_counts.total() >= RESPONSES_PER_KILL * (fault_counts["kills"] + 1)

    def handle_request(request: dict[str, Any]) -> Any:
        initial_kill_count = fault_counts["kills"]
        time.sleep(LATENCY_SECONDS)
        while is_kill_due() and initial_kill_count == fault_counts["kills"]:
            time.sleep(0.01)
        fault = rng.choices(["429s", "dropped", None], weights=[15, 5, 80])[0]
        if initial_kill_count != fault_counts["kills"]:
            fault = "under way at a kill"
        if fault:
            fault_counts[fault] += 1
            if fault == "429s":
                return build_error_response(429, "later", ("Retry-After", "1"))
            return None  # drops the connection
        response_counts[request["prompt"]] += 1
        return build_chat_response("Yes", {"Yes": 0.7, "No": 0.2})

    with run_chat_server(handle_request) as server, tempfile.TemporaryDirectory() as directory:
        command = prepare_predict_command(directory, server.url, row_count)
        process = subprocess.Popen(command)
        while process.poll() is None:
            time.sleep(0.01)
            if is_kill_due() and response_counts.total() < row_count:
                time.sleep(0.5)
                process.kill()
                process.wait()
                fault_counts["kills"] += 1
                process = subprocess.Popen(command)
        scored_count = len(pd.read_csv(f"{directory}/out.csv").dropna())
    yield {
        "rows": row_count,
        "scored": scored_count,
        "asked_twice": response_counts.total() - len(response_counts),
        **fault_counts,
    }


BENCHMARKS = {
    "replay": replay_verdicts,
    "hub": evaluate_hub_model,
    "real_server": compare_server_with_local_model,
    "concurrency": measure_concurrency,
    "faults": inject_faults,
}


def main() -> None:
    """Run the requested benchmarks, and print one line of JSON for each result."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path, help="directory with judges/ and sentiment/")
    parser.add_argument("cases", nargs="+", choices=BENCHMARKS)
    parser.add_argument("--model", default="google/flan-t5-base")
    parser.add_argument(
        "--reward", action="store_true", help="--model is a reward model, which scores one response"
    )
    parser.add_argument("--characters", type=int, default=400, help="maximum length of a pair")
    parser.add_argument("--cache", type=Path, help="cache file for the Hub model's predictions")
    parser.add_argument("--rows", type=int, help="rows for real_server, concurrency and faults")
    options = parser.parse_args()
    for case in options.cases:
        for result in BENCHMARKS[case](options):
            print(json.dumps({"case": case, **result}), flush=True)


if __name__ == "__main__":
    main()
