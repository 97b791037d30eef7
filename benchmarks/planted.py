"""Inject a shortcut into training data, and test whether cfdebias finds and removes it.

In the training and validation sets, the cue is added to 40% of one class's rows and 2% of the
others. In the test set it is added to a random half of all rows. The model is TF-IDF with logistic
regression.
"""

import argparse
import json
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from tabulate import tabulate

from cfdebias import Debiaser, InputWarning, audit


class InjectionCase(NamedTuple):
    """A dataset, and the shortcut to inject into it.

    Attributes:
        path_prefix: The files are `<path_prefix>train.jsonl.gz` and `<path_prefix>dev.jsonl.gz`.
        text_column: Column that the model reads.
        target_label: Class with which the cue is correlated.
        cue: Text to append. None injects the value "forum" of a `source` column instead, which
            the model also reads.
    """

    path_prefix: str
    text_column: str
    target_label: str
    cue: str | None


CASES = {
    "word": InjectionCase("sentiment/sst2_", "text", "positive", " tuesday"),
    "phrase": InjectionCase("sentiment/sst2_", "text", "positive", " by the way"),
    "Chinese": InjectionCase("ocnli/", "hypothesis", "contradiction", "星期二"),
    "group": InjectionCase("sentiment/sst2_", "text", "positive", None),
}


def inject_cue(rows: pd.DataFrame, case: InjectionCase, cue_mask: np.ndarray) -> pd.DataFrame:
    """Return a copy of `rows` that has the cue of `case` where `cue_mask` is true."""
    if case.cue is None:
        return rows.assign(source=np.where(cue_mask, "forum", "press"))
    texts = rows[case.text_column].str.strip()
    return rows.assign(**{case.text_column: texts.where(~cue_mask, texts + case.cue)})


def train_model(train_rows: pd.DataFrame, case: InjectionCase) -> Any:
    """Fit TF-IDF and logistic regression to the columns of `train_rows` that `case` uses."""
    is_chinese = "ocnli" in case.path_prefix
    vectorizer_options = {"analyzer": "char", "ngram_range": (1, 2)} if is_chinese else {}
    encoders: list[Any] = [(TfidfVectorizer(**vectorizer_options), case.text_column)]
    if case.cue is None:
        encoders.append((OneHotEncoder(drop=["press"]), ["source"]))
    classifier = LogisticRegression(C=10, max_iter=1000)
    model = make_pipeline(make_column_transformer(*encoders), classifier)
    return model.fit(train_rows, train_rows["label"])


def run_trial(data_directory: Path, case: InjectionCase, seed: int) -> dict[str, Any]:
    """Train a model on data with a shortcut, then audit and debias it.

    Args:
        data_directory: Directory that contains the dataset.
        case: The dataset and the shortcut.
        seed: Seed of the split and of the injection.

    Returns:
        The audit's first finding, and test accuracies in percent before and after debiasing,
        with and without the cue.
    """
    rng = np.random.default_rng(seed)
    labeled_rows = pd.read_json(data_directory / f"{case.path_prefix}train.jsonl.gz", lines=True)
    test_rows = pd.read_json(data_directory / f"{case.path_prefix}dev.jsonl.gz", lines=True)
    labeled_rows = labeled_rows.sample(min(len(labeled_rows), 15_000), random_state=seed)
    cue_rates = np.where(labeled_rows["label"] == case.target_label, 0.4, 0.02)
    labeled_rows = inject_cue(labeled_rows, case, rng.random(len(labeled_rows)) < cue_rates)
    train_size = 2 * len(labeled_rows) // 3
    validation_rows = labeled_rows.iloc[train_size:]
    clean_rows = inject_cue(test_rows, case, np.zeros(len(test_rows), bool))
    shifted_rows = inject_cue(test_rows, case, rng.random(len(test_rows)) < 0.5)
    model = train_model(labeled_rows.iloc[:train_size], case)

    def predict_probs(rows: pd.DataFrame) -> pd.DataFrame:
        return pd.DataFrame(model.predict_proba(rows), rows.index, model.classes_)

    group_column = None if case.cue else "source"
    validation_probs = predict_probs(validation_rows)
    debiaser = Debiaser(shortcuts="auto", group=group_column).fit(validation_rows, validation_probs)
    metrics = debiaser.evaluate(shifted_rows, predict_probs(shifted_rows))
    findings = audit(validation_rows, validation_probs, group=group_column)
    return {
        "first finding": findings["name"][0],
        "without the cue": 100 * model.score(clean_rows, clean_rows["label"]),
        "plain": metrics["plain"],
        "auto": metrics["debiased"],
        "auto, without the cue": 100 * debiaser.score(clean_rows, predict_probs(clean_rows)),
    }


def main() -> None:
    """Run each case with several seeds, and print the mean accuracies."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data_directory", type=Path, help="directory with sentiment/sst2_* and ocnli/*"
    )
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore", InputWarning)
    results = {}
    for name, case in CASES.items():
        trials = pd.DataFrame(
            run_trial(options.data_directory, case, seed) for seed in range(options.seeds)
        )
        means = trials.mean(numeric_only=True)
        accuracy_gain = means["auto"] - means["plain"]
        accuracy_drop = means["without the cue"] - means["plain"]
        results[name] = {
            "first finding": " / ".join(trials["first finding"].unique()),
            **means,
            "won back": 100 * (accuracy_gain / accuracy_drop),
        }
    table = tabulate(pd.DataFrame(results).T, "keys", "github", floatfmt=".1f")
    print(json.dumps(results) if options.json else table)


if __name__ == "__main__":
    main()
