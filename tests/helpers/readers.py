"""Access to how the library parses rows and scores, through the public `Debiaser` API only."""

import warnings
from functools import cache, cached_property, partial

import numpy as np
import pandas as pd

from cfdebias import Debiaser
from tests.helpers.data import NLI_CLASSES

CLASSES_BY_TASK = {
    "mnli": NLI_CLASSES,
    "qqp": ["not paraphrase", "paraphrase"],
    "fever": ["supports", "not enough info", "refutes"],
}


class ParsedInput:
    """Rows and scores as `apply` parses them: every row, and any gold label that is a class.

    Attributes:
        debiaser: The fitted debiaser that parses the input.
        probs: Probabilities of shape [rows, classes]. Set by `parse_with_debiaser`.
        classes: Class of each column of `probs`. Set by `parse_with_debiaser`.
    """

    def __init__(self, debiaser, rows, output, options):
        self.debiaser = debiaser
        self.explain = partial(debiaser.explain, rows, output, **options)

    @cached_property
    def table(self):
        return self.explain()

    @property
    def gold_labels(self):
        return self.table["label"].tolist() if "label" in self.table else []

    @property
    def texts(self):
        text_columns = ["text"] if "text" in self.table else ["first", "second"]
        return list(self.table[text_columns].itertuples(index=False, name=None))


def build_identity_debiaser(task):
    """Build a debiaser for `task` whose effects are the log-probabilities that it parsed."""
    if task in CLASSES_BY_TASK:
        return Debiaser(task, query="log_te", features="as_released", sharpness=0)
    # Automatic selection finds no shortcut in the few rows that the tests use.
    return Debiaser(task, shortcuts="auto")


@cache
def get_fitted_debiaser(task="mnli", *, use_unnamed_scores=False):
    """Return a cached identity debiaser that is fitted on one row per class.

    Args:
        task: Name of a built-in task, or None for sentiment classes and one text per row.
        use_unnamed_scores: Whether to fit on a plain array instead of named columns.
    """
    classes = CLASSES_BY_TASK.get(task, ["negative", "positive"])
    texts = {"first": "a b", "second": "a"} if task else {"text": "a"}
    rows = [{**texts, "label": name} for name in classes]
    probs = np.eye(len(classes)) / 2 + 0.5 / len(classes)
    with warnings.catch_warnings(action="ignore"):
        return build_identity_debiaser(task).fit(
            rows, probs if use_unnamed_scores else pd.DataFrame(probs, columns=classes)
        )


def parse_with_debiaser(rows, output, debiaser=None, **options):
    """Parse `rows` and their scores `output` with a fitted `debiaser`, by default for MNLI."""
    parsed = ParsedInput(debiaser or get_fitted_debiaser(), rows, output, options)
    effects = parsed.debiaser.effects(rows, output, **options)
    if set(effects.columns) == set(NLI_CLASSES):
        # A fit with `y` sorts the classes alphabetically.
        effects = effects[NLI_CLASSES]
    parsed.probs = np.exp(effects.to_numpy())
    parsed.classes = tuple(effects.columns)
    return parsed


def fit_and_parse_input(rows, output, task="mnli", y=None, **options):
    """Fit an identity debiaser on `rows` and `output`, and parse them with the same `options`."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(shortcut|rows where the paper|too few)")
        debiaser = build_identity_debiaser(task).fit(rows, output, y, **options)
    if y is not None:
        options.pop("gold_labels", None)
    return parse_with_debiaser(rows, output, debiaser, **options)


def parse_input_rows(rows, task="mnli", **options):
    """Parse only `rows`, using a model that returns uniform probabilities."""
    debiaser = get_fitted_debiaser(task)
    uniform_probs = dict.fromkeys(debiaser.classes_.tolist(), 1 / len(debiaser.classes_))
    parsed = ParsedInput(debiaser, rows, lambda texts: [uniform_probs] * len(texts), options)
    # Parse eagerly, so that errors and warnings come from this call.
    parsed.table = parsed.explain()
    return parsed
