"""`fit --api`: the stored server receives no API key and no text until the user passes its URL."""

import json

import pandas as pd
import pytest
from sklearn.base import clone

from cfdebias import Debiaser, InputError, probe
from tests.helpers.chat_server import build_chat_response, run_chat_server
from tests.helpers.debiasing import run_command

API_KEY = "sk-secret-0123456789"
TEXTS = ["honestly good", "honestly bad", "good", "unclear"]
EXPECTED_PREDICTIONS = ["yes", "no", "yes", None]


def handle_request(request):
    last_word = request["prompt"].split()[-1]
    return build_chat_response({"good": "Yes", "bad": "No"}.get(last_word, "Hard to say."))


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A mock chat server, with a debiaser for it in d.json in the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    pd.DataFrame({"review": TEXTS, "label": ["yes", "no"] * 2}).to_csv("rows.csv", index=False)
    with run_chat_server(handle_request) as server:
        prompt_options = "--prompt {review} --text review --answers no,yes"
        model_options = f"--model llama3:8b --api {server.url} {prompt_options}"
        assert run_command(f"fit rows.csv {model_options} --ignore word:honestly -o d.json") == 0
        server.requests.clear()
        yield server


def test_fit_stores_url_but_not_api_key(server, tmp_path):
    text = (tmp_path / "d.json").read_text()
    assert json.loads(text)["model_options"]["api"] == server.url
    assert API_KEY not in text


@pytest.mark.parametrize(
    "command",
    [
        "apply d.json rows.csv",
        "apply d.json rows.csv --model llama3:8b",
        "evaluate d.json rows.csv",
        "predict rows.csv --model d.json",
        "audit rows.csv --model d.json",
        "fit rows.csv --model d.json --ignore case -o again.json",
    ],
)
def test_command_calls_stored_server_only_with_api_option(server, capsys, command):
    assert run_command(f"{command} --allow-import") == 1
    assert f"{server.url}'. If you trust that server" in capsys.readouterr().err
    assert not server.requests
    assert run_command(f"{command} --api {server.url}") == 0
    assert {request["key"] for request in server.requests} == {f"Bearer {API_KEY}"}


@pytest.mark.filterwarnings("ignore::cfdebias.InputWarning")
def test_debiaser_calls_stored_server_only_with_api_argument(server):
    debiaser = Debiaser.load("d.json", allow_import=True)
    for call_model in (
        lambda: debiaser.predict(TEXTS),
        lambda: debiaser.set_params(**debiaser.get_params()).predict(TEXTS),
        lambda: clone(debiaser).fit(TEXTS, [1, 0, 1, 0]),
        lambda: probe(TEXTS * 20, debiaser),
    ):
        with pytest.raises(InputError, match="api= in Python"):
            call_model()
    assert not server.requests
    assert debiaser.set_params(api=server.url).predict(TEXTS).tolist() == EXPECTED_PREDICTIONS
    assert Debiaser.load("d.json", api=server.url).evaluate("rows.csv")["decided"] == 75


def test_command_fills_stored_prompt_from_renamed_column(server):
    pd.DataFrame({"body": ["quite good"]}).to_csv("other.csv", index=False)
    for command in ("apply d.json other.csv", "predict other.csv --model d.json"):
        server.requests.clear()
        assert run_command(f"{command} --text body --api {server.url}") == 0
        assert [request["prompt"] for request in server.requests] == ["quite good"]
