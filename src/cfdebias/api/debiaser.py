"""The public `Debiaser` class, a scikit-learn estimator that wraps the `debias` package."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn import exceptions
from sklearn.base import BaseEstimator, ClassifierMixin

from cfdebias.api.fit import fit_debiaser, load_rows_for_debiaser
from cfdebias.core.choices import parse_choices
from cfdebias.core.dataset import ScoredDataset
from cfdebias.core.errors import InputError, validate_known_name, warn_user
from cfdebias.core.metrics import compute_task_metric
from cfdebias.core.storage import PathLike
from cfdebias.core.tasks import BUILT_IN_TASKS, Task
from cfdebias.debias.evaluation import evaluate_debiaser, mark_abstentions_incorrect
from cfdebias.debias.explain import iter_explanations
from cfdebias.debias.ignore import index_edits_by_name
from cfdebias.debias.options import DebiaserOptions, NameListOption
from cfdebias.debias.serialization import load_debiaser_state, save_debiaser_state
from cfdebias.debias.state import DebiaserState
from cfdebias.io import LoadSpec, read_scored_dataset
from cfdebias.scorers.arguments import (
    build_read_options,
    resolve_probs_and_labels,
    resolve_task,
    to_name_tuple,
)
from cfdebias.scorers.loading import LazyModel, build_lazy_model
from cfdebias.scorers.saved_debiaser import get_stored_model, get_stored_options
from cfdebias.stats.paired_gain import compute_predicted_classes

# The maximum number of rows on which the model runs to infer the label encoding.
LABEL_ENCODING_SAMPLE_SIZE = 200
READ_OPTION_NAMES = ("text", "scores", "labels", "gold_labels", "encoding")
COLUMN_OPTION_NAMES = ("first", "second", "label", "id")
MODEL_OPTION_NAMES = (
    "precision",
    "trust_remote_code",
    "prompt",
    "answers",
    "scores",
    "api",
    "concurrency",
    "cache",
    "allow_import",
)


class NotFittedError(InputError, exceptions.NotFittedError):  # type: ignore[misc]
    """A method that needs a fitted `Debiaser` was called before `fit`."""


@dataclass(eq=False, repr=False)
class Debiaser(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Remove shortcuts from a text classifier's predictions, without retraining it.

    A debiaser edits cues out of each row before the model runs (`ignore`), corrects the model's
    scores (`query`), or does both. The default correction, "guarded", is a conditional logit
    adjustment: it changes only the rows that have a shortcut feature.

    Rows can be a file, a list of texts, tuples or dictionaries, an array, a DataFrame or a
    `datasets.Dataset`. The model's probabilities or logits can have the same forms, be a
    pipeline's output, or be columns of the rows, as in `fit(X, y)`.

    Each method that takes rows also takes `text`, `scores`, `labels`, `gold_labels` and
    `encoding`, which override the arguments below for that call. It also takes the column names
    `first` and `second` (the texts of a pair), `label` (the gold labels) and `id` (the key that
    joins the scores to the rows).

    Args:
        task: "mnli", "fever", "qqp" or the path of a task file. By default the classes are taken
            from the scores, and NLI classes select "mnli".
        shortcuts: The features that the "guarded" query corrects for: a list of names, or "auto"
            for the findings of an audit. The default is a built-in task's shortcuts, and
            otherwise "auto". With `ignore`, the default is no shortcuts.
        tolerance: The maximum drop in accuracy on each shortcut's bias-aligned validation rows,
            in percentage points. The default is 5.
        group: Columns whose values `shortcuts="auto"` also tests as features.
        keep_probabilities: False calibrates all probabilities on the validation rows. By default
            a row that no edit or shortcut affects keeps its original probabilities. A bias model
            affects every row.
        ignore: The cues to edit out of each row before `model` runs, such as "gender" or
            "word:honestly", or "auto". If `shortcuts` is also set, the correction applies to the
            edited rows.
        against: For `ignore="auto"`: reference rows on which the model performed well. Cues that
            have drifted since then are ignored, if labels show that this improves accuracy.
        review: For `ignore="auto"` on unlabeled rows: a CSV file. The first call to `fit` writes
            the rows to label there, and the next call reads their labels.
        choices: For a judge or a reward model: a mapping from each field that holds a candidate
            answer to the class that selects it, such as {"answer_a": "A", "answer_b": "B"}.
            `ignore="order"` then runs the model on every rotation of the answers, and abstains
            if the predictions disagree.
        max_loss: The drop in the score on labeled validation rows to accept, in percentage
            points. By default, edits that labels show to be worse are rejected. `save` also
            rejects a query that loses more than `budget`, and a "guarded" query that loses more
            than 10 points while `tolerance` is unset.
        query: The inference method: "guarded" (the default), "log_te", or the paper's "tie" or
            "te". `features`, `sharpness` and `budget` need a query other than "guarded".
        features: The bias model: "as_released", "as_written", "extended" or "second_sentence".
            The default is "extended" for "log_te", and otherwise "as_released".
        sharpness: The correction strength `c` as a number, or the method that estimates it:
            "budget", "as_released", "as_written" or "off". The default is "budget" for "log_te",
            and otherwise "as_released".
        budget: The maximum drop in the in-distribution score that the query may cause, in
            percentage points. The default is 0.5.
        train: Labeled rows on which to count the shortcut features or fit the bias model, instead
            of using the statistics included in the package.
        model: The classifier, which runs whenever a method gets no scores: a Hub id, a directory,
            `(model, tokenizer)`, a pipeline, a `CrossEncoder`, a fitted scikit-learn pipeline, or
            a function from a list of rows to their scores. "module:name" imports one of these.
            The model is never trained or copied.
        precision: The precision for running `model`: "auto" (which is fp32), "fp32" or "bf16".
        trust_remote_code: Whether `model` may run the Python code in its repository.
        allow_import: Whether a custom model that is named in a debiaser file may be imported.
        prompt: For a generative `model`: a template with a {name} placeholder for each field.
        answers: For a generative `model`: the response that stands for each class.
        api: The URL of an OpenAI-compatible chat server that runs `model`.
        concurrency: The maximum number of concurrent requests to `api`. The default is 8.
        cache: A file that stores the outputs of `model` for later calls.
        text: The text columns, in the order in which the model receives them.
        scores: The columns that hold the scores, if they cannot be detected. For a multi-label
            `model`, the one output to use.
        labels: The class of each score column, if the columns have no names. By default an array
            without names is assumed to be in the task's class order.
        gold_labels: The classes that the gold labels 0, 1, … stand for.
        encoding: The encoding of the input files. The default is UTF-8.

    Attributes:
        c_: The fitted correction strength. For the "guarded" query, it is the strength of the
            strongest shortcut. None if the debiaser only ignores cues.
        classes_: The classes, in the column order of `effects` and `predict_proba`. They are
            sorted if `fit` received labels as `y`, and otherwise in the task's order.

    Examples:
        >>> names = "Ann Bob Cy Di Ed Flo Gus Hal Ida Jo".split()
        >>> dev = [(f"{a} met {b}.", f"{b} met {a}.") for a in names for b in names if a != b]
        >>> debiaser = Debiaser("mnli", shortcuts="overlap_all").fit(
        ...     dev, [{"entailment": 0.98, "neutral": 0.01, "contradiction": 0.01}] * 90
        ... )
        >>> pairs = [("Cooks saw judges.", "Judges saw cooks."), ("It rains.", "it rains")]
        >>> debiaser.predict(pairs, [[0.7, 0.2, 0.1], [0.7, 0.2, 0.1]]).tolist()
        ['neutral', 'entailment']
    """

    task: str | Path | Task | None = None
    _: KW_ONLY
    shortcuts: NameListOption = None
    tolerance: float | None = None
    group: NameListOption = None
    keep_probabilities: bool | None = None
    ignore: NameListOption = None
    against: Any = None
    review: PathLike | None = None
    choices: str | Mapping[str, str] | None = None
    max_loss: float | None = None
    query: str | None = None
    features: str | None = None
    sharpness: str | float | None = None
    budget: float | None = None
    train: Any = None
    model: Any = None
    precision: str = "auto"
    trust_remote_code: bool = False
    allow_import: bool = False
    prompt: str | None = None
    answers: NameListOption = None
    api: str | None = None
    concurrency: int | None = None
    cache: PathLike | None = None
    text: NameListOption = None
    scores: NameListOption = None
    labels: NameListOption = None
    gold_labels: NameListOption = None
    encoding: str | None = None

    def fit(self, pairs: Any, probs: Any = None, y: Any = None, **reading: NameListOption) -> Self:
        """Fit the debiaser on in-distribution validation rows.

        Args:
            pairs: The validation rows, each with one or more texts.
            probs: The model's probabilities or logits for the rows. Omit it to run `model`, or if
                the scores are columns of `pairs`. One label per row is taken as `y`, so that
                `fit(X, y)` works.
            y: The gold labels, or the name of their column. By default the column is detected.
            **reading: Column names and read options for this call, as the class describes.

        Returns:
            This debiaser.

        Raises:
            InputError: If an input cannot be read, or the arguments conflict.
            WorseError: If labels show that the debiaser lowers the validation score by more than
                `max_loss` or, if `max_loss` is None, that the edits in `ignore` lower it.
            UndecidedError: If `ignore="auto"` needs labels in `review`.
        """
        probs, y = resolve_probs_and_labels(probs, y)
        previous_state: DebiaserState | None = getattr(self, "_state", None)
        if previous_state and previous_state.correction:
            can_reuse_bias_model = (
                self.task is previous_state.task
                and self.features == previous_state.correction.features
            )
            if not can_reuse_bias_model:
                previous_state = replace(previous_state, correction=None)
        load_spec = self._build_load_spec(reading, task=resolve_task(self.task), y=y)
        if self.choices:
            read_options = replace(load_spec.read_options, choices=parse_choices(self.choices))
            load_spec = replace(load_spec, read_options=read_options)
        model = self._get_model()
        is_sklearn_call = probs is None and y is not None and not isinstance(pairs, Iterator)
        self._label_encoding = (
            _infer_sorted_label_encoding(pairs, model, load_spec) if is_sklearn_call else None
        )
        self._state = fit_debiaser(
            DebiaserOptions.from_attributes(self),
            pairs,
            probs,
            model,
            self._apply_label_encoding(load_spec),
            train=self.train,
            against=self.against,
            review_path=self.review,
            previous_state=previous_state,
        )
        if self._state.regression_message:
            warn_user(self._state.regression_message)
        self._class_values = (
            None if y is None or isinstance(y, str) else self._extract_class_values(y, probs)
        )
        return self

    def predict(self, pairs: Any, probs: Any = None, **reading: NameListOption) -> NDArray[Any]:
        """Predict the debiased class of each row.

        Args:
            pairs: The rows, each with one or more texts.
            probs: The model's probabilities or logits for the rows. Omit it to run `model`, or if
                the scores are columns of `pairs`.
            **reading: Column names and read options for this call, as the class describes.

        Returns:
            An array of shape (rows,) with each class's name, or after `fit(X, y)` its value in
            `y`. An entry is None if the debiaser abstains or the model gave no prediction.
        """
        scored_rows = self._load_scored_rows(pairs, probs, reading)
        class_values, _ = self._get_class_values_and_order(scored_rows.model_task.classes)
        class_indices = compute_predicted_classes(self._state.compute_effects(scored_rows))
        if class_indices.min() < 0:
            class_values = np.array([*class_values.tolist(), None])
        return class_values[class_indices]

    def predict_proba(
        self, pairs: Any, probs: Any = None, **reading: NameListOption
    ) -> NDArray[np.float64]:
        """Compute the debiased class probabilities of each row.

        They are calibrated only if `fit` had gold labels. Otherwise a warning is emitted.

        Args:
            pairs: The rows, each with one or more texts.
            probs: The model's probabilities or logits for the rows, as for `predict`.
            **reading: Column names and read options for this call, as the class describes.

        Returns:
            An array of shape (rows, classes), in the order of `classes_`. The largest entry of a
            row is the class that `predict` returns. A row without a prediction is NaN.
        """
        scored_rows = self._load_scored_rows(pairs, probs, reading)
        state = self._state
        if not state.validation_summary.get("temperature"):
            warn_user("These probabilities are not calibrated. Fit again on rows with gold labels.")
        _, column_order = self._get_class_values_and_order(scored_rows.model_task.classes)
        return state.compute_probabilities(state.compute_effects(scored_rows))[:, column_order]

    def effects(self, pairs: Any, probs: Any = None, **reading: NameListOption) -> pd.DataFrame:
        """Compute the debiased score, or causal effect, of each row for each class.

        Args:
            pairs: The rows, each with one or more texts.
            probs: The model's probabilities or logits for the rows, as for `predict`.
            **reading: Column names and read options for this call, as the class describes.

        Returns:
            A table with one column per class, and the index of `pairs` if that is a DataFrame.
            The largest entry of a row is the debiased prediction.
        """
        scored_rows = self._load_scored_rows(pairs, probs, reading)
        classes = scored_rows.model_task.classes
        effects = self._state.compute_effects(scored_rows)
        _, column_order = self._get_class_values_and_order(classes)
        return pd.DataFrame(effects, scored_rows.dataset.index, list(classes)).iloc[:, column_order]

    def explain(self, pairs: Any, probs: Any = None, **reading: NameListOption) -> pd.DataFrame:
        """List the original and the debiased prediction of each row, as `cfdebias apply` does.

        Args:
            pairs: The rows, each with one or more texts.
            probs: The model's probabilities or logits for the rows, as for `predict`.
            **reading: Column names and read options for this call, as the class describes.

        Returns:
            A table with each row's texts, its original (`plain`) and `debiased` predictions with
            their probabilities, and the `shortcuts` and `edits` that apply to it. The table has
            the index of `pairs` if that is a DataFrame.
        """
        scored_rows = self._load_scored_rows(pairs, probs, reading)
        table = pd.concat(iter_explanations(self._state, scored_rows), ignore_index=True)
        index = scored_rows.dataset.index
        return table if index is None else table.set_axis(index)

    def score(
        self,
        pairs: Any,
        probs: Any = None,
        y: Any = None,
        sample_weight: Any = None,
        **reading: NameListOption,
    ) -> float:
        """Compute the task's metric for the debiased predictions.

        Args:
            pairs: The rows, each with one or more texts. Rows without a gold label are skipped.
            probs: The model's probabilities or logits for the rows, as for `fit`.
            y: The gold labels, or the name of their column. By default the column is detected.
            sample_weight: One weight per row of `pairs`, or None for equal weights.
            **reading: Column names and read options for this call, as the class describes.

        Returns:
            The metric, from 0 to 1. A row without a prediction counts as incorrect.
        """
        probs, y = resolve_probs_and_labels(probs, y)
        scored_rows = self._load_scored_rows(pairs, probs, reading, y=y, label_policy="needed")
        weights = None
        if sample_weight is not None:
            row_count = scored_rows.dataset.source_row_count
            if np.shape(sample_weight) != (row_count,):
                raise InputError(f"sample_weight must have {row_count:,} numbers, one per row.")
            weights = np.asarray(sample_weight, float)[scored_rows.dataset.get_column("row")]
        effects = self._state.compute_effects(scored_rows)
        predictions = mark_abstentions_incorrect(effects, scored_rows).argmax(axis=1)
        return (
            compute_task_metric(predictions, scored_rows.gold, scored_rows.model_task, weights)
            / 100
        )

    def evaluate(
        self,
        pairs: Any,
        probs: Any = None,
        y: Any = None,
        *,
        by: NameListOption = None,
        plot: PathLike | None = None,
        **reading: NameListOption,
    ) -> dict[str, Any]:
        """Compare the original and the debiased predictions on labeled rows.

        Args:
            pairs: The rows, each with one or more texts. Rows without a gold label are skipped.
            probs: The model's probabilities or logits for the rows, as for `fit`.
            y: The gold labels, or the name of their column. By default the column is detected.
            by: Columns to group by. The result then also has the metrics of each combination of
                their values, and the worst group.
            plot: A PNG, PDF or SVG file for a plot of the trade-off between the score on these
                rows and the validation score.
            **reading: Column names and read options for this call, as the class describes.

        Returns:
            The object that `cfdebias evaluate --json` prints. `plain` and `debiased` are the
            task's metric in percent, and `better` and `worse` count the fixed and regressed rows.
        """
        probs, y = resolve_probs_and_labels(probs, y)
        group_columns = to_name_tuple(by or None)
        scored_rows = self._load_scored_rows(
            pairs, probs, {**reading, "keep": group_columns}, y=y, label_policy="needed"
        )
        return evaluate_debiaser(self._state, scored_rows, group_columns or (), plot)

    def save(self, path: PathLike) -> None:
        """Save the fitted debiaser.

        Args:
            path: The JSON file to write. It stores the name of `model`, never its weights.

        Raises:
            WorseError: If `max_loss` is None and the correction lowered the validation score by
                more than the query's default limit.
        """
        save_debiaser_state(self._get_fitted_state(), path)

    @classmethod
    def load(cls, path: PathLike, *, allow_import: bool = False, **params: Any) -> Self:
        """Load a fitted debiaser.

        Args:
            path: A file written by `save` or by `cfdebias fit`.
            allow_import: Whether a custom model or custom features that the file names may be
                imported, which runs their code.
            **params: Further constructor arguments, such as `model` or `cache`. If the file names
                a server, no request is sent unless its URL is also passed here as `api`.

        Returns:
            The fitted debiaser.

        Raises:
            InputError: If the file is not a valid debiaser file, or `params` has an unknown name.
        """
        state = load_debiaser_state(path, allow_import=allow_import)
        stored_params = get_stored_options(state)
        if correction := state.correction:
            stored_params |= correction.query.get_fit_arguments(
                correction.features, state.validation_summary
            )
        debiaser = cls(
            state.task.name if state.task.name in BUILT_IN_TASKS else state.task,
            keep_probabilities=state.validation_summary.get("keep_probabilities", False),
            ignore=list(index_edits_by_name(state.edits)) or None,
            choices=state.choices or None,
            model=get_stored_model(state),
            allow_import=allow_import,
            **stored_params,
        )
        debiaser._state = state
        return debiaser.set_params(**params)

    @property
    def c_(self) -> float | None:
        query = self._get_fitted_state().query
        return query.c if query else None

    @property
    def classes_(self) -> NDArray[Any]:
        class_values, order = self._get_class_values_and_order(self._get_fitted_state().classes)
        return class_values[order]

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor arguments. `deep` is ignored, as `model` is already fitted."""
        return super().get_params(deep=False)

    def set_params(self, **params: Any) -> Self:
        """Set the constructor arguments in `params`, and raise `InputError` for an unknown name."""
        for name in params:
            validate_known_name("parameter", name, self.get_params())
        return super().set_params(**params)

    def __sklearn_clone__(self) -> Self:
        """Share `model` with the clone. By default scikit-learn would make an unfitted copy."""
        clone = type(self)(**self.get_params())
        clone._cached_model = getattr(self, "_cached_model", None)
        return clone

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_state")

    def _get_fitted_state(self) -> DebiaserState:
        if not hasattr(self, "_state"):
            raise NotFittedError("This Debiaser is not fitted. Call fit, or use Debiaser.load.")
        return self._state

    def _extract_class_values(self, y: Any, probs: Any) -> NDArray[Any]:
        """Return each class's value in `y`, which scikit-learn's metrics expect from `predict`."""
        classes = self._state.classes
        example_indices = self._state.example_row_indices
        y_values = np.asarray(y)
        if probs is not None or y_values.ndim != 1 or set(classes) != set(example_indices):
            return np.array(classes)
        return np.array(y_values[[example_indices[name] for name in classes]].tolist())

    def _get_class_values_and_order(self, classes: tuple[str, ...]) -> tuple[NDArray[Any], Any]:
        """Return the output value for each of `classes`, and an index that orders the columns."""
        class_values = getattr(self, "_class_values", None)
        if class_values is None or classes != self._state.classes:
            return np.array(classes), slice(None)
        return class_values, np.argsort(class_values)

    def _build_load_spec(
        self, option_overrides: dict[str, NameListOption], **spec_fields: Any
    ) -> LoadSpec:
        """Combine `spec_fields`, the constructor's read options and a call's `option_overrides`."""
        for name in option_overrides:
            validate_known_name(
                "argument", name, ("keep", *COLUMN_OPTION_NAMES, *READ_OPTION_NAMES)
            )
        option_values = {name: getattr(self, name) for name in READ_OPTION_NAMES} | option_overrides
        # A fast path, which keeps the latency of `predict` low when serving single requests.
        if all(value is None for value in option_values.values()):
            return LoadSpec(**spec_fields)
        return LoadSpec(read_options=build_read_options(option_values), **spec_fields)

    def _apply_label_encoding(self, load_spec: LoadSpec) -> LoadSpec:
        """Decode integers in `load_spec.y` with the label encoding that `fit` inferred, if any."""
        label_encoding = getattr(self, "_label_encoding", None)
        if (
            not label_encoding
            or load_spec.read_options.gold_labels
            or np.asarray(load_spec.y).dtype.kind not in "iu"
        ):
            return load_spec
        read_options = replace(load_spec.read_options, gold_labels=label_encoding)
        return replace(load_spec, read_options=read_options)

    def _load_scored_rows(
        self, rows: Any, probs: Any, option_overrides: dict[str, NameListOption], **spec_fields: Any
    ) -> ScoredDataset:
        load_spec = self._build_load_spec(option_overrides, **spec_fields)
        load_spec = self._apply_label_encoding(load_spec)
        return load_rows_for_debiaser(
            self._get_fitted_state(), rows, probs, self._get_model(), load_spec
        )

    def _get_model(self) -> LazyModel | None:
        """Return `model` with its options.

        A model that was passed by name is loaded once and reused. An in-memory model is wrapped
        anew on each call, because the user may have trained it further.
        """
        model = build_lazy_model(
            self.model, **{name: getattr(self, name) for name in MODEL_OPTION_NAMES}
        )
        cached_model: LazyModel | None = getattr(self, "_cached_model", None)
        # Compare by identity, because a name or URL that the user passes is trusted, whereas an
        # equal `UntrustedString` from a file is not.
        if (
            model
            and cached_model
            and model.model_spec is cached_model.model_spec
            and model.options.api is cached_model.options.api
            and model.options == cached_model.options
        ):
            model = cached_model
        self._cached_model = model if model and model.name else None
        return model


def _infer_sorted_label_encoding(
    rows: Any, model: LazyModel | None, load_spec: LoadSpec
) -> list[str] | None:
    """Detect whether the integers in `load_spec.y` index the classes in alphabetical order.

    scikit-learn functions such as `cross_val_predict` replace the user's class names with such
    integers before calling `fit`. Only the model's accuracy under each encoding reveals that.

    Args:
        rows: The validation rows.
        model: The model to run on a sample, or None if the scores are columns of `rows`.
        load_spec: How to read `rows`, with the gold labels as `y`.

    Returns:
        The sorted classes if that encoding is clearly right, and otherwise None.
    """
    y = np.asarray(load_spec.y)
    if (
        y.dtype.kind not in "iu"
        or y.ndim != 1
        or load_spec.read_options.gold_labels
        or y.min(initial=0) < 0
    ):
        return None
    unlabeled_spec = replace(load_spec, y=None)
    try:
        # The fit reads the rows again, and emits the warnings that apply.
        with warnings.catch_warnings(action="ignore"):
            if model:
                labeled_rows, scorer, _ = model.open_scorer(rows, unlabeled_spec)
                stride = -(-len(y) // LABEL_ENCODING_SAMPLE_SIZE)  # ceiling division
                sample_slice = slice(None, None, stride)
                task = labeled_rows.class_mapping.scored_task
                y = y[sample_slice]
                scores = scorer.logits(labeled_rows.dataset.select_rows(sample_slice).get_texts())
            else:
                scored_rows = read_scored_dataset(rows, None, unlabeled_spec)
                task = scored_rows.model_task
                scores = scored_rows.probs
    except InputError:
        return None
    if len(y) != len(scores) or y.max() >= len(task.classes):
        return None
    predictions = np.array(task.classes)[scores.argmax(axis=1)]
    sorted_encoding = sorted(task.classes)
    task_encoding = [
        task.label_by_alias.get(str(index), name) for index, name in enumerate(task.classes)
    ]
    sorted_correct_count = (np.array(sorted_encoding)[y] == predictions).sum()
    task_correct_count = (np.array(task_encoding)[y] == predictions).sum()
    is_clearly_better = sorted_correct_count - task_correct_count > 2 * np.sqrt(len(y))
    is_only_encoding = task_encoding == sorted_encoding and "0" not in task.label_by_alias
    return sorted_encoding if is_only_encoding or is_clearly_better else None
