"""Tests of which changes to a user-defined function change its `code_identity`."""

import subprocess
import sys

import pytest

from cfdebias.core.code_identity import code_identity

MODEL_SOURCE = """
import functools, logging, re, threading, types
import jinja2, numpy as np, pandas as pd
TEMPLATE, SETTINGS = jinja2.Template("Rate {{ x }}"), types.SimpleNamespace(cut=0.25, api_key="k1")
A, B, TABLE, LOG = [1], [2], pd.DataFrame({"word": ["dull"]}), logging.getLogger("user_model")
CHOSEN = A
PROMPT, UNUSED, LOCK = "Is it good?", 1, threading.Lock()
WORDS, WEIGHTS, MARK = {"good", "fine", "nice"}, np.zeros(9000), re.compile("!+")
class Scale:
    factor = 2
    tone = property(lambda self: "kind")
    def __init__(self, shift):
        self.shift = shift
    def __call__(self, x):
        return self.factor * x + self.shift
scale = Scale(0.5)
@functools.lru_cache
def score_text(text):
    LOG.info(TEMPLATE, SETTINGS, A, B, CHOSEN, TABLE)
    with LOCK:
        return scale(sum(word in WORDS for word in MARK.split(PROMPT + text)) + WEIGHTS[-1] + 10)
def model(texts, limit=100):
    return [score_text(text[:limit]) for text in texts]  # a comment
"""


def compute_source_identity(source):
    """Execute `source`, and return the identity of the `model` that it defines."""
    namespace = {"__name__": "user_model"}
    exec(source, namespace)
    return code_identity(namespace["model"])


@pytest.mark.parametrize(
    ("old_code", "new_code"),
    [
        ("good?", "bad?"),
        ('"nice"', '"rich"'),
        ("np.zeros(9000)", "np.eye(1, 9000, 5000)[0]"),
        ("!+", "!!"),
        ("factor = 2", "factor = 3"),
        ("Scale(0.5)", "Scale(0.6)"),
        ("x + self", "x - self"),
        ("+ 10", "+ 11"),
        ("limit=100", "limit=99"),
        ("Rate {{", "Judge {{"),
        ("cut=0.25", "cut=0.75"),
        ("CHOSEN = A", "CHOSEN = B"),
        ('"dull"', '"dire"'),
        ('"kind"', '"curt"'),
    ],
)
def test_code_identity_changes_with_referenced_code_and_values(old_code, new_code):
    edited_source = MODEL_SOURCE.replace(old_code, new_code)
    assert compute_source_identity(edited_source) != compute_source_identity(MODEL_SOURCE)


def test_code_identity_ignores_comments_and_unused_values():
    edited_source = MODEL_SOURCE.replace("a comment", "another").replace('", 1,', '", 2,')
    assert compute_source_identity(edited_source) == compute_source_identity(MODEL_SOURCE)


def test_code_identity_ignores_api_key():
    edited_source = MODEL_SOURCE.replace("k1", "k2")
    assert compute_source_identity(edited_source) == compute_source_identity(MODEL_SOURCE)


def test_code_identity_of_api_client_depends_only_on_base_url():
    source = "import openai\nc = openai.OpenAI(api_key='{}', base_url='{}')\nmodel = lambda: c"
    original, with_other_key, with_other_url = (
        compute_source_identity(source.format(key, f"http://127.0.0.1:{port}"))
        for key, port in ("a1", "b1", "a2")
    )
    assert original == with_other_key != with_other_url


@pytest.mark.parametrize("relative_path", ["w.npy", ""])
def test_code_identity_changes_with_referenced_weight_files(tmp_path, relative_path):
    (tmp_path / "config.json").write_text("{}")
    source = f"def model(texts):\n    return load({str(tmp_path / relative_path)!r})"
    identities = set()
    for content in ("1", "2"):
        (tmp_path / "w.npy").write_text(content)
        identities.add(compute_source_identity(source))
    assert len(identities) == 2


@pytest.mark.slow
def test_code_identity_of_pipeline_is_stable_across_processes_and_changes_on_refit():
    script = f"""{MODEL_SOURCE}
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from cfdebias.core.code_identity import code_identity
for labels in ([0, 1], [1, 0]):
    pipeline = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(["bad", "ok"], labels)
    print(code_identity(pipeline), code_identity(lambda x: (pipeline.predict(x), model(x))))
"""
    first_output, second_output = (
        subprocess.check_output([sys.executable, "-c", script]) for _ in range(2)
    )
    assert first_output == second_output
    assert len(set(first_output.split())) == 4
