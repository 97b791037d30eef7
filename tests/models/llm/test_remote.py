"""A model on a mock chat server, through the commands and the public functions."""

import math
import os
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections import Counter
from threading import Barrier, Event

import numpy as np
import pandas as pd
import pytest

from cfdebias import InputError, audit
from cfdebias.cli import main
from cfdebias.models.llm.remote import RemoteModel
from tests.helpers.chat_server import (
    MockResponse,
    build_chat_response,
    build_error_response,
    run_chat_server,
)
from tests.helpers.data import write_jsonl

API_KEY = "sk-secret-0123456789"
ROWS = [
    {"text": f"{word} {number}", "label": label}
    for number in range(12)
    for word, label in [("good", "yes"), ("bad", "no")]
]
PROMPT = "Happy? {text}"
IMMEDIATE_RETRY_HEADER = ("Retry-After-Ms", "1")


@pytest.fixture(autouse=True)
def _set_api_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)


def respond_with_text(request):
    return build_chat_response("Yes." if "good" in request["prompt"] else "No.")


def respond_with_logprobs(request):
    if "good" in request["prompt"]:
        return build_chat_response("Yes", {"Yes": 0.8, "No": 0.1})
    return build_chat_response("No", {"No": 0.6, "Yes": 0.3})


def respond_like_gpt_5(request):
    if "max_tokens" in request:
        return build_error_response(
            400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead."
        )
    if "temperature" in request:
        return build_error_response(400, "'temperature' does not support 0 with this model.")
    if "logprobs" in request:
        return build_error_response(403, "You are not allowed to request logprobs from this model")
    return respond_with_text(request)


def respond_like_ollama_with_reasoning(request):
    if "max_tokens" in request:
        return build_chat_response("", {"Okay": 0.9}, finish_reason="length")
    correct, incorrect = ("Yes", "No") if "good" in request["prompt"] else ("No", "Yes")
    return build_chat_response(
        correct, {incorrect: 0.9}, {"</think>": 0.9}, {correct: 0.7, incorrect: 0.2}
    )


def respond_with_top_logprobs_limit(request):
    if request["top_logprobs"] > 5:
        return build_error_response(400, "top_logprobs must be <= 5")
    return respond_with_logprobs(request)


def build_predict_args(directory, url, *extra_args, rows=ROWS):
    """Write `rows` to `directory`, and return the arguments that score them into `out.csv`."""
    rows_path = write_jsonl(directory / "rows.jsonl", rows)
    args = ["predict", rows_path, "--model", "llama3:8b", "--api", url, "--prompt", PROMPT]
    args += ["--answers", "no,yes", "-o", directory / "out.csv", *extra_args]
    return list(map(str, args))


def read_log_odds(directory):
    scores = pd.read_csv(directory / "out.csv")
    return (scores["yes"] - scores["no"]).to_numpy()


def audit_accuracy(server, **overrides):
    options = {"model": "m", "api": server.url, "prompt": PROMPT, "answers": "no,yes"}
    return audit(ROWS, **options | overrides).attrs["accuracy"]


def test_predict_scores_by_logprobs_and_never_stores_api_key(tmp_path, caplog):
    with run_chat_server(respond_with_logprobs) as server:
        args = build_predict_args(tmp_path, server.url, "--cache", tmp_path / "cache")
        assert main(args) == 0
        assert main(args) == 0
    expected = [math.log(8), math.log(0.5)] * 12
    np.testing.assert_allclose(read_log_odds(tmp_path), expected, atol=1e-4)
    prompts = sorted(request["prompt"] for request in server.requests)
    assert prompts == sorted(f"Happy? {row['text']}" for row in ROWS)
    assert {(request["key"], request["model"]) for request in server.requests} == {
        (f"Bearer {API_KEY}", "llama3:8b")
    }
    assert caplog.text.count("scored by its answers' log-probabilities") == 2
    assert not any(API_KEY in path.read_text() for path in tmp_path.rglob("*") if path.is_file())


def test_predict_reports_failed_responses_and_scores_them_as_nan(tmp_path, capsys, caplog):
    def respond(request):
        if request["prompt"].endswith(" 3"):
            return build_chat_response("I would rather not say.")
        if request["prompt"].endswith("good 5"):
            return build_error_response(400, "the request exceeds the available context size")
        return respond_with_text(request)

    with run_chat_server(respond) as server:
        args = build_predict_args(tmp_path, server.url, "--cache", tmp_path / "cache")
        assert main(args) == 0
        stderr = capsys.readouterr().err
        assert np.flatnonzero(np.isnan(read_log_odds(tmp_path))).tolist() == [6, 7, 10]
        server.respond = respond_with_text
        assert main(args) == 0
    assert (
        "3 of 24 responses from llama3:8b match none of --answers: 'I would rather not say.' (2)"
        in stderr
    )
    assert "context size" in stderr
    assert "scored by its response text" in caplog.text
    assert [request["prompt"] for request in server.requests[24:]] == ["Happy? good 5"]


def test_predict_stops_early_if_no_response_matches_verbalizer(tmp_path, capsys):
    rows = [{"text": str(number)} for number in range(500)]
    response = build_chat_response("Sure", {"Sure": 0.95, "yes": 0.02, "no": 0.01})
    with run_chat_server(lambda _: response) as server:
        assert main(build_predict_args(tmp_path, server.url, rows=rows)) == 1
    assert "match none of --answers: 'Sure'" in capsys.readouterr().err
    assert len(server.requests) < 30


def test_predict_never_mixes_scoring_modes_in_cache(tmp_path, capsys):
    def predict_twice(first_respond, second_respond, cache_path):
        with run_chat_server(first_respond) as server:
            args = (tmp_path, server.url, "--cache", cache_path)
            assert main(build_predict_args(*args, rows=ROWS[:1])) == 0
            server.respond = second_respond
            assert main(build_predict_args(*args, rows=ROWS[:3])) == 0
        return read_log_odds(tmp_path)

    one_hot_log_odds, *new_log_odds = predict_twice(
        respond_with_text, respond_with_logprobs, tmp_path / "text_cache"
    )
    assert new_log_odds == [-one_hot_log_odds, one_hot_log_odds]
    log_odds = predict_twice(respond_with_logprobs, respond_with_text, tmp_path / "logprob_cache")
    assert np.isnan(log_odds[1:]).all()
    assert "'Yes.' with no probabilities" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("respond", "extra_request_count"),
    [
        (respond_like_gpt_5, 3),
        (respond_like_ollama_with_reasoning, 1),
        (respond_with_top_logprobs_limit, 1),
    ],
)
def test_client_adapts_request_params_only_once(respond, extra_request_count):
    with run_chat_server(respond) as server:
        assert audit_accuracy(server, concurrency=1) == 100
    assert len(server.requests) == len(ROWS) + extra_request_count


def test_remote_model_runs_as_many_requests_as_concurrency():
    barrier = Barrier(6, timeout=20)
    in_flight_counts = []

    def respond(request):
        in_flight_counts.append(len(server.requests) - 6 * (len(in_flight_counts) // 6))
        barrier.wait()
        return respond_with_text(request)

    with run_chat_server(respond) as server:
        assert audit_accuracy(server, concurrency=6) == 100
    assert max(in_flight_counts) == 6


def test_client_retries_and_honors_retry_after():
    request_times = []
    failures = [
        None,
        build_error_response(503, "busy", IMMEDIATE_RETRY_HEADER),
        build_error_response(429, "later", ("Retry-After", "1.2")),
    ]

    def respond(request):
        request_times.append(time.monotonic())
        return failures.pop() if failures else respond_with_text(request)

    with run_chat_server(respond) as server:
        assert audit_accuracy(server, concurrency=1) == 100
    assert request_times[1] - request_times[0] >= 1.2
    assert len(request_times) == len(ROWS) + 3


def test_predict_caches_responses_in_flight_during_failure(tmp_path, capsys):
    failure_event = Event()

    def respond(request):
        if request["prompt"].endswith("good 0"):
            failure_event.set()
            return build_error_response(402, f"No credit is left for {API_KEY}")
        failure_event.wait(20)
        time.sleep(0.05)
        return respond_with_text(request)

    with run_chat_server(respond) as server:
        assert main(build_predict_args(tmp_path, server.url)) == 1
        assert "402: 'No credit is left for [key]'" in capsys.readouterr().err
        server.respond = respond_with_text
        assert main(build_predict_args(tmp_path, server.url)) == 0
    request_counts = Counter(request["prompt"] for request in server.requests)
    assert [prompt for prompt, count in request_counts.items() if count > 1] == ["Happy? good 0"]


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_predict_resumes_after_signal_and_does_not_import_torch(tmp_path, signal_number):
    completed_prompts = []
    # Passed when four requests are blocked and the test waits too.
    blocked_barrier = Barrier(5, timeout=60)
    release_event = Event()

    def respond(request):
        if int(request["prompt"].split()[-1]) < 5:
            completed_prompts.append(request["prompt"])
            return respond_with_text(request)
        blocked_barrier.wait()
        release_event.wait(60)
        return None

    with run_chat_server(respond) as server:
        args = build_predict_args(
            tmp_path, server.url, "--concurrency", 4, "--cache", tmp_path / "cache"
        )
        command = [sys.executable, "-X", "importtime", "-m", "cfdebias", *args]
        with (tmp_path / "log").open("w") as log_file:
            process = subprocess.Popen(command, stderr=log_file)
        blocked_barrier.wait()
        process.send_signal(signal_number)
        assert process.wait(30) != 0
        release_event.set()
        server.respond = respond_with_text
        server.requests.clear()
        assert main(args) == 0
    assert len(completed_prompts) == 10
    assert len(server.requests) == 14
    assert not {request["prompt"] for request in server.requests} & set(completed_prompts)
    assert " torch\n" not in (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (build_error_response(401, f"Incorrect key {API_KEY[:12]}***"), "401. Set OPENAI_API_KEY"),
        (build_error_response(404, f"No model for {API_KEY}"), "404.*often ending in /v1"),
        (build_error_response(429, "Quota", ("Retry-After", "86400")), "429.*Retry later"),
        (MockResponse("<html>"), "not a chat completion"),
        (MockResponse({"choices": []}), "not a chat completion"),
    ],
)
def test_client_reports_server_error_without_api_key(response, message):
    with (
        run_chat_server(lambda _: response) as server,
        pytest.raises(InputError, match=message) as error,
    ):
        audit_accuracy(server)
    assert "secret" not in "".join(traceback.format_exception(error.value))
    assert len(server.requests) <= 8


@pytest.mark.slow
def test_client_stops_retrying_hung_or_unreachable_server(monkeypatch):
    monkeypatch.setenv("CFDEBIAS_API_SECONDS", "1")
    release_event = Event()

    def block_request(_):
        release_event.wait(30)

    with run_chat_server(block_request) as server:
        with pytest.raises(InputError, match="No response from"):
            audit_accuracy(server, concurrency=1)
        release_event.set()
        assert len(server.requests) == 2
        with socket.socket() as non_listening_socket:
            non_listening_socket.bind(("127.0.0.1", 0))
            _, port = non_listening_socket.getsockname()
            with pytest.raises(InputError, match="the server is running at that URL"):
                audit_accuracy(server, api=f"http://127.0.0.1:{port}/v1")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"api": "URL?key=secret"}, "no password or query"),
        ({"concurrency": 0}, "from 1 to 256"),
        ({"prompt": None}, r"needs \{text\}"),
        ({"prompt": "{text} {label}"}, "a column that is not among"),
        ({"answers": None}, "an answer for each class"),
        ({"precision": "bf16"}, "--precision has no effect"),
        ({"model": len}, "by the name"),
    ],
)
def test_audit_rejects_invalid_options_before_any_request(options, message):
    with run_chat_server(respond_with_text) as server:
        if "api" in options:
            options = {"api": options["api"].replace("URL", server.url)}
        with pytest.raises(InputError, match=message) as error:
            audit_accuracy(server, **options)
    assert "secret" not in str(error.value)
    assert not server.requests


def test_remote_model_fills_placeholders_once_and_keeps_other_braces():
    row = ("{b}?", "\\1", "{question}")
    with run_chat_server(lambda _: build_chat_response("A")) as server:
        prompt = '{Question} {b} {a} as {"winner": "{X}"}'
        model = RemoteModel("m", server.url, prompt, "AB", ["question", "a", "b"])
        list(model.iter_outputs([row], lambda _: None))
        reordered_model = RemoteModel("m", server.url, prompt, "AB", ["question", "b", "a"])
    assert server.requests[0]["prompt"] == '{b}? {question} \\1 as {"winner": "{X}"}'
    assert model.identity != reordered_model.identity


@pytest.mark.slow
@pytest.mark.skipif("LOCAL_LLM" not in os.environ, reason="needs a chat server: set LOCAL_LLM")
def test_predict_on_real_server_matches_local_model(tmp_path):
    texts = ["A lovely film.", "Dull, and far too long.", "I slept.", "The best of the year!"]
    rows_path = write_jsonl(tmp_path / "rows.jsonl", [{"text": text} for text in texts])
    prompt = "Review: {text}\nIs this review positive? Answer Yes or No."
    args = ["predict", str(rows_path), "--prompt", prompt, "--answers", "No,Yes"]
    args += ["-o", str(tmp_path / "out.csv")]
    assert main([*args, "--model", "smol", "--api", os.environ["LOCAL_LLM"]]) == 0
    remote_log_odds = read_log_odds(tmp_path)
    assert main([*args, "--model", "HuggingFaceTB/SmolLM2-135M-Instruct"]) == 0
    np.testing.assert_allclose(remote_log_odds, read_log_odds(tmp_path), atol=0.05)
    assert np.ptp(remote_log_odds) > 0.2
