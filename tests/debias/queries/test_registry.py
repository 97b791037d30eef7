"""The control query, custom queries, and the registration of a new built-in query."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

from cfdebias import InputError
from cfdebias.core.tasks import load_task
from cfdebias.cues.flagged_data import FlaggedDataset
from cfdebias.debias.effects import log_total_effect
from cfdebias.debias.queries.base import Query
from cfdebias.debias.queries.registry import QUERIES, ConstantPenaltyQuery, CustomQuery
from cfdebias.experiment.scoring import SplitPredictions, score_run
from cfdebias.io import read_dataset
from tests.helpers.data import NLI_CLASSES, write_logits
from tests.helpers.debiasing import (
    BIAS_PROBS,
    MAIN_PROBS,
    MNLI,
    NLI_LOGITS,
    generate_calibrated_dataset,
    run_command,
)


class LabelLeakingQuery:
    """A custom query that modifies its input, and tries to predict from the gold labels."""

    def fit(self, validation):
        self.c = len(validation.gold)

    def effects(self, dataset):
        dataset.main[:] = 0
        return np.eye(3)[dataset.gold]


class CenteredQuery(Query):
    name = "centered"
    title = "centered scores"

    def fit(self, validation):
        self.mean_log_probs = np.log(validation.main).mean(axis=0).tolist()
        return self

    def effects(self, dataset):
        return np.log(dataset.main) - self.mean_log_probs


def test_custom_query_receives_labels_only_in_fit_and_cannot_modify_dataset():
    dataset = FlaggedDataset(MNLI, MAIN_PROBS.copy(), BIAS_PROBS, np.array([1]))
    query = CustomQuery("leaking", LabelLeakingQuery()).fit(dataset)
    assert query.c == 1
    with pytest.raises(InputError, match=r"leaking must return numbers of shape \(1, 3\)"):
        query.effects(dataset)
    assert (dataset.main == MAIN_PROBS).all()


def test_match_score_drop_recovers_penalty_of_constant_bias_model():
    dataset = generate_calibrated_dataset(3, row_count=20_000)
    bias_probs = np.tile(softmax(np.array([2.0, 0, 0])), (20_000, 1))
    effects = log_total_effect(dataset.main, bias_probs, 1)
    assert ConstantPenaltyQuery().match_score_drop(dataset, effects).c == pytest.approx(2, abs=0.05)


@pytest.mark.filterwarnings("ignore::cfdebias.InputWarning")
def test_registered_query_works_in_commands_and_workflow(nli_directory, monkeypatch):
    monkeypatch.setitem(QUERIES, "centered", CenteredQuery)
    biased_logits = NLI_LOGITS + np.array([2, 0, 0])
    write_logits(nli_directory / "dev.csv", biased_logits)
    fit_command = "fit dev.jsonl --logits dev.csv --task mnli --query centered"
    assert run_command(f"{fit_command} -o d.json") == 0
    assert run_command("evaluate d.json dev.jsonl --logits dev.csv") == 0
    assert run_command("apply d.json dev.jsonl --logits dev.csv -o out.csv") == 0
    expected = np.array(NLI_CLASSES)[(biased_logits - biased_logits.mean(axis=0)).argmax(axis=1)]
    assert pd.read_csv("out.csv")["debiased"].tolist() == expected.tolist()
    assert run_command(f"{fit_command} --budget 1 -o d") == 1

    task = load_task("mnli")
    dataset = read_dataset("dev.jsonl", task)
    uniform_probs = np.full(biased_logits.shape, 1 / 3)
    bias_probs = {"as_written": uniform_probs, "extended": uniform_probs}
    split = SplitPredictions(task, dataset, softmax(biased_logits, axis=1), bias_probs)
    result = score_run(
        task, {task.validation: split}, features="as_written", sharpness="off", budget=1, quiet=True
    )
    scores = pd.DataFrame(result["scores"]).query("query == 'centered' and metric == 'accuracy'")
    expected_accuracy = 100 * np.mean(dataset.pair_frame["label"] == expected)
    assert scores["value"].tolist() == [pytest.approx(expected_accuracy, abs=1e-3)]
