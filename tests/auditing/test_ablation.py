"""Tests of the ablations that distinguish a causal cue from a non-causal correlate."""

import re

import pandas as pd
import pytest

from cfdebias import audit
from tests.helpers.audit_corpora import generate_cue_corpus

pytestmark = pytest.mark.filterwarnings("ignore::cfdebias.InputWarning")


def test_ablation_distinguishes_cause_from_correlate():
    """The model depends on "friday", and on an ellipsis that always follows "gossip"."""
    rows, _ = generate_cue_corpus(" friday", 1200)
    rows["text"] = rows["label"].map({"bad": "# ", "good": "+ "}) + rows["text"]
    rows.loc[rows.index % 7 == 0, "text"] += " gossip …"
    received_texts = []

    def score_texts(texts):
        received_texts.extend(texts)
        return [{"bad": 1, "good": 2 * bool(re.search("[+…]|friday", text))} for text in texts]

    findings = audit(rows, model=score_texts).set_index("name")
    cause = findings.loc["friday"]
    assert cause[["role", "tested", "stopped_by_others"]].tolist() == ["cause", 50, 0]
    assert findings.loc["gossip", ["role", "stopped"]].tolist() == ["bystander", 0]
    assert 0 < findings.attrs["calls"] == len(received_texts) - len(rows) <= 100 * len(findings)


def test_ablation_deletes_cue_from_second_text_only():
    rows = [(f"at all p{i}", f"h{i}" + " at all" * (i % 3 == 0), "same") for i in range(200)]
    rows += [(f"at all p{i}", f"g{i}", "other") for i in range(50)]

    def score_pairs(pairs):
        assert all(premise.startswith("at all p") for premise, _ in pairs)
        return [
            {"same": 1, "other": 2 * bool(re.search("g|at all", hypothesis))}
            for _, hypothesis in pairs
        ]

    table = pd.DataFrame(rows, columns=["premise", "hypothesis", "label"])
    findings = audit(table, model=score_pairs)
    assert findings.iloc[0][["name", "role", "stopped"]].tolist() == ["at all", "cause", 50]
