"""Loading of debiaser files: those of previous releases, and those with invalid manual changes.

The files in tests/stored/ hold the outputs of previous releases. Never regenerate them.
"""

import json

import numpy as np
import pandas as pd
import pytest

from cfdebias import Debiaser, InputError
from tests.helpers.data import REPOSITORY_ROOT

pytestmark = pytest.mark.filterwarnings("ignore::cfdebias.InputWarning")
STORED_DIRECTORY = REPOSITORY_ROOT / "tests" / "stored"
VERSION_2_FILE = STORED_DIRECTORY / "thai-v2.json"
VERSION_3_DIRECTORY = STORED_DIRECTORY / "debiasers-v3"
VERSION_3_NAMES = ["guarded", "ignore", "ignore-kept", "ignore-guarded", "word-list"]


@pytest.mark.parametrize("name", [*VERSION_3_NAMES, pytest.param("prompt", marks=pytest.mark.slow)])
def test_version_3_file_and_resaved_copy_reproduce_probabilities(name, tmp_path, monkeypatch):
    monkeypatch.chdir(VERSION_3_DIRECTORY)
    monkeypatch.syspath_prepend(VERSION_3_DIRECTORY)
    outputs = pd.read_csv("answers.csv")
    expected = outputs[outputs["debiaser"] == name]
    Debiaser.load(f"{name}.json").save(tmp_path / "copy.json")
    for path in (f"{name}.json", tmp_path / "copy.json"):
        probs = Debiaser.load(path, allow_import=True).predict_proba(expected["text"].tolist())
        np.testing.assert_allclose(probs[:, 1], expected["good"], atol=1e-5)


def test_version_2_file_keeps_its_thai_tokenization(tmp_path):
    expected = pd.read_csv(STORED_DIRECTORY / "thai-v2.csv")
    probs = [[0.4, 0.6]] * len(expected)
    Debiaser.load(VERSION_2_FILE).save(tmp_path / "copy.json")
    for path in (VERSION_2_FILE, tmp_path / "copy.json"):
        effects = Debiaser.load(path).effects(expected["text"].tolist(), probs)
        np.testing.assert_allclose(effects, expected[["no", "yes"]])
    assert expected["yes"].nunique() == 2


def set_inconsistent_favored_class(content):
    shortcut = content["shortcuts"][0]
    shortcut["favours"] = min(shortcut["weights"], key=shortcut["weights"].get)


# Invalid changes to the content of a file, keyed by a fragment of the expected error message.
MUTATION_BY_MESSAGE = {
    "c has no effect": lambda content: content.update(c=0),
    "tolerance": lambda content: content.update(tolerance=0),
    "favor another class": set_inconsistent_favored_class,
    "prior": lambda content: content["validation"].update(prior=["a"] * len(content["columns"])),
}


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("message", MUTATION_BY_MESSAGE)
def test_load_rejects_ineffective_manual_change(nli_debiaser, tmp_path, message, version):
    path = tmp_path / "d.json"
    nli_debiaser.save(path)
    content = json.loads((path if version == 3 else VERSION_2_FILE).read_text())
    MUTATION_BY_MESSAGE[message](content)
    path.write_text(json.dumps(content))
    with pytest.raises(InputError, match=f"damaged.*{message}"):
        Debiaser.load(path)
