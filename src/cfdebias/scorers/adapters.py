"""One adapter per supported type of model, and a judge built from a reward model.

torch is imported only when an adapter that needs it is instantiated.
"""

import copy
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cfdebias.core.arrays import FloatArray, clipped_log
from cfdebias.core.cache import ModelBackend, OutputBatch, RawOutput
from cfdebias.core.code_identity import code_identity
from cfdebias.core.errors import InputError, summarize_error
from cfdebias.core.files_read import FilesRead
from cfdebias.core.progress import ProgressCallback
from cfdebias.core.scorer import Scorer, TextRow
from cfdebias.io import ModelInputRows

if TYPE_CHECKING:
    from cfdebias.models.inference import TextModel

# The maximum number of rows in one call to a user's function.
CUSTOM_CODE_BATCH_SIZE = 64
SERVER_OPTIONS = ("api", "concurrency")
# Maps a model's code identity after it was called to its identity before. Custom code that counts
# or logs its calls changes its own identity, but is still the same model.
_INITIAL_CODE_IDENTITIES: dict[str, str] = {}


@dataclass(frozen=True)
class ModelOptions:
    """The options for running a model.

    The fields up to `cache` are the arguments of `Debiaser`, which describes them, and the
    command-line options of the same names. The others are internal.

    Attributes:
        is_cli_process: Whether a command runs the model. A command may change process-wide
            settings for speed, which a library call must not do.
        resume_cache_path: The file in which a command caches outputs until it finishes, or None.
        fields: The names of the text fields, which a prompt's placeholders refer to.
    """

    precision: str = "auto"
    trust_remote_code: bool = False
    allow_import: bool = False
    prompt: str | None = None
    answers: tuple[str, ...] | None = None
    scores: tuple[str, ...] | None = None
    api: str | None = None
    concurrency: int | None = None
    cache: str | Path | None = None
    is_cli_process: bool = False
    resume_cache_path: Path | None = None
    fields: tuple[str, ...] = ()

    def reject_options(self, model_description: str, *option_names: str) -> None:
        """Raise `InputError` if one of `option_names`, unused by `model_description`, is set."""
        for name in option_names:
            if getattr(self, name) != getattr(ModelOptions, name):
                raise InputError(f"--{name} has no effect on {model_description}. Omit it.")


class ModelAdapter(ModelBackend):
    """The base class for a type of model.

    The constructor of a subclass takes the model, its name (None for an in-memory model) and the
    `ModelOptions`.

    Attributes:
        selected_output: The selected output of a multi-label model, which is the last class.
        is_resumable: Whether the outputs are costly enough to cache in case a command is stopped.
        is_custom_code: Whether the model is a user's code, which may depend on files or servers
            that its identity does not cover.
    """

    selected_output: str | None = None
    is_resumable = True
    is_custom_code = False

    @staticmethod
    @abstractmethod
    def can_run_model(model: Any, options: ModelOptions) -> bool:
        """Return whether this adapter supports `model` with `options`, without loading weights."""

    def bind_rows(self, model_input: ModelInputRows) -> ModelBackend:
        """Return the backend that scores the rows of `model_input`, by default this adapter."""
        return self


class CustomCodeAdapter(ModelAdapter):
    """The base class for a user's Python object that is called on batches of rows."""

    is_custom_code = True
    batch_size = CUSTOM_CODE_BATCH_SIZE

    def __init__(self, model: Any, name: str | None, options: ModelOptions) -> None:
        options.reject_options("a custom model", "precision", "prompt", "answers", *SERVER_OPTIONS)
        self.model = model
        self.name = name or type(model).__name__
        self.options = options
        self.file_tracker = FilesRead()
        self.files_read = self.file_tracker.digests

    @abstractmethod
    def call_model(self, texts: Sequence[TextRow]) -> Any:
        """Run the model on one batch of `texts`, and return its output for `parse_output`."""

    def parse_output(self, output: Any, texts: Sequence[TextRow]) -> list[RawOutput]:
        """Split the batch `output` into one JSON value per row of `texts`, by default logits."""
        return ModelInputRows.validate_logits(output, len(texts), self.classes, self.name).tolist()

    def compute_identity(self) -> str:
        identity = code_identity(self.model)
        return _INITIAL_CODE_IDENTITIES.get(identity, identity)

    def iter_outputs(
        self, texts: Sequence[TextRow], progress: ProgressCallback
    ) -> Iterator[OutputBatch]:
        try:
            for start in range(0, len(texts), self.batch_size):
                batch = texts[start : start + self.batch_size]
                outputs = self.parse_output(self._run_batch(batch), batch)
                progress(len(batch))
                yield range(start, start + len(batch)), outputs
        finally:
            if self.options.cache and not self.options.is_cli_process:
                _INITIAL_CODE_IDENTITIES[code_identity(self.model)] = self.identity

    def _run_batch(self, texts: Sequence[TextRow]) -> Any:
        """Call the model on `texts`, tracking the files that it reads if outputs are cached."""
        uses_cache = self.options.cache or self.options.resume_cache_path
        try:
            with self.file_tracker.watch() if uses_cache else nullcontext():
                return self.call_model(texts)
        except InputError:
            raise
        except Exception as error:  # the user's code may raise any exception
            input_type = "texts" if len(texts[0]) == 1 else f"tuples of {len(texts[0])} texts"
            raise InputError(
                f"The model failed on {len(texts):,} rows: {type(error).__name__}: "
                f"{summarize_error(error)}. It is called with a list of {input_type}."
            ) from error


def _unwrap_single_texts(texts: Sequence[TextRow]) -> list[Any]:
    return [row[0] if len(row) == 1 else row for row in texts]


class FunctionAdapter(CustomCodeAdapter):
    """A user's function from a list of texts, or of tuples of texts, to scores in any format.

    Attributes:
        model_input: The rows whose task and labels are used to interpret the scores.
        initial_outputs: The first valid batch, with which later batches must be consistent.
    """

    model_input: ModelInputRows
    initial_outputs: Sequence[RawOutput] = ()

    def __init__(self, model: Any, name: str | None, options: ModelOptions) -> None:
        super().__init__(model, name or "the model's output", options)

    @staticmethod
    def can_run_model(model: Any, options: ModelOptions) -> bool:
        # Pipelines and transformers models are callable too, but not on a list of rows.
        return callable(model) and not hasattr(model, "tokenizer") and not hasattr(model, "config")

    def bind_rows(self, model_input: ModelInputRows) -> ModelBackend:
        bound_adapter = copy.copy(self)
        bound_adapter.model_input = model_input
        return bound_adapter

    def call_model(self, texts: Sequence[TextRow]) -> Any:
        return self.model(_unwrap_single_texts(texts))

    def parse_output(self, output: Any, texts: Sequence[TextRow]) -> list[RawOutput]:
        """Split `output` by row. In a list, None means that the row has no prediction."""
        if not isinstance(output, list) or len(output) != len(texts):
            return self.model_input.split_output(output, texts, self.name)
        predicted_indices = [index for index, value in enumerate(output) if value is not None]
        if not predicted_indices:
            return [None] * len(texts)
        row_outputs = self.model_input.split_output(
            [output[index] for index in predicted_indices],
            [texts[index] for index in predicted_indices],
            self.name,
        )
        output_by_index = dict(zip(predicted_indices, row_outputs, strict=True))
        return [output_by_index.get(index) for index in range(len(texts))]

    def can_cache_outputs(self, outputs: Sequence[RawOutput]) -> bool:
        try:
            self.model_input.parse_outputs([*outputs, *self.initial_outputs], self.name, ())
        except InputError:
            return False
        self.initial_outputs = self.initial_outputs or outputs
        return True


class SklearnAdapter(CustomCodeAdapter):
    """A fitted scikit-learn classifier that takes text, such as a pipeline."""

    is_resumable = False
    batch_size = 20_000

    def __init__(self, model: Any, name: str | None, options: ModelOptions) -> None:
        super().__init__(model, name, options)
        options.reject_options("a scikit-learn model", "scores")
        if not hasattr(model, "classes_"):
            raise InputError(
                f"{self.name} is not fitted: it has no classes_. Call its fit method first, or "
                "pass a function from a list of texts to their scores."
            )
        self.classes = list(map(str, model.classes_))
        self.is_validated = not hasattr(model, "predict")

    @staticmethod
    def can_run_model(model: Any, options: ModelOptions) -> bool:
        return hasattr(model, "predict_proba") or hasattr(model, "decision_function")

    def call_model(self, texts: Sequence[TextRow]) -> FloatArray:
        inputs = _unwrap_single_texts(texts)
        if not self.is_validated:
            self._validate_estimator(inputs[:1])
        if hasattr(self.model, "predict_proba"):
            return clipped_log(self.model.predict_proba(inputs))
        margins = self.model.decision_function(inputs)
        return margins if margins.ndim == 2 else np.column_stack([0 * margins, margins])

    def _validate_estimator(self, sample_inputs: list[Any]) -> None:
        """Reject a multi-label or one-vs-one estimator, whose scores are not one per class."""
        if np.ndim(self.model.predict(sample_inputs)) > 1:
            raise InputError(
                f"{self.name} is a multi-label model. Pass a function that returns the "
                "probability of one of its outputs."
            )
        if len(self.classes) > 2 and self._is_one_vs_one():
            raise InputError(
                f"{self.name} returns one score per pair of classes instead of one per class. Set "
                'its decision_function_shape to "ovr". It does not need to be fitted again.'
            )
        self.is_validated = True

    def _is_one_vs_one(self) -> bool:
        if hasattr(self.model, "predict_proba") or not hasattr(self.model, "get_params"):
            return False
        params = getattr(self.model, "best_estimator_", self.model).get_params()
        return any(
            name.endswith("decision_function_shape") and value == "ovo"
            for name, value in params.items()
        )


class CustomScorerAdapter(CustomCodeAdapter):
    """Any object with a `classes` attribute and a `logits(texts)` method."""

    def __init__(self, model: Any, name: str | None, options: ModelOptions) -> None:
        super().__init__(model, name, options)
        options.reject_options("a model that names its classes", "scores")
        self.classes = list(map(str, model.classes))

    @staticmethod
    def can_run_model(model: Any, options: ModelOptions) -> bool:
        return hasattr(model, "classes") and hasattr(model, "logits")

    def call_model(self, texts: Sequence[TextRow]) -> Any:
        return self.model.logits(list(texts))


class DelegatingAdapter(ModelAdapter):
    """The base class for an adapter that leaves inference to the backend `predictor`."""

    predictor: ModelBackend

    def iter_outputs(
        self, texts: Sequence[TextRow], progress: ProgressCallback
    ) -> Iterator[OutputBatch]:
        return self.predictor.iter_outputs(texts, progress)

    def compute_identity(self) -> str:
        return self.predictor.identity


class TransformerAdapter(DelegatingAdapter):
    """A classifier as a Hub id, a directory, `(model, tokenizer)`, a pipeline or a CrossEncoder."""

    def __init__(self, model: Any, name: str | None, options: ModelOptions) -> None:
        from cfdebias.models.devices import tune_process

        options.reject_options("a local model, without --api", *SERVER_OPTIONS)
        if options.is_cli_process:
            tune_process()
        self.predictor: TextModel = self.load_predictor(model, options)
        self.name = self.predictor.name
        self.classes = self.predictor.classes
        self.is_regression = self.predictor.is_regression
        self.selected_output = options.scores[0] if options.scores else None
        self.should_warn_once = options.is_cli_process
        self.has_warned = False

    @staticmethod
    def can_run_model(model: Any, options: ModelOptions) -> bool:
        return True

    def load_predictor(self, model: Any, options: ModelOptions) -> "TextModel":
        """Load `model` for inference with `options`."""
        from cfdebias.models.inference import ClassifierPredictor

        return ClassifierPredictor(
            model,
            options.trust_remote_code,
            options.precision,
            scores=options.scores,
            allow_regression=True,
        )

    def is_truncated(self, texts: Sequence[TextRow]) -> list[bool]:
        return self.predictor.is_truncated(texts)

    def emit_warnings(self, *, is_partial: bool = False) -> None:
        # Warn about truncation only once per command, and once over a `Scorer`'s many calls.
        if self.has_warned and (is_partial or self.should_warn_once):
            self.predictor.truncated_count = 0
        self.has_warned |= self.predictor.truncated_count > 0
        self.predictor.emit_warnings(is_partial=is_partial)


class PromptedModelAdapter(TransformerAdapter):
    """A local generative model, which classifies through a prompt and a verbalizer per class."""

    @staticmethod
    def can_run_model(model: Any, options: ModelOptions) -> bool:
        return options.prompt is not None or options.answers is not None

    def load_predictor(self, model: Any, options: ModelOptions) -> "TextModel":
        from cfdebias.models.llm.local import PromptedModel

        options.reject_options("a prompted model", "scores")
        return PromptedModel(
            model,
            options.prompt or "",
            options.answers or (),
            options.trust_remote_code,
            options.precision,
            options.fields,
        )


class RemoteModelAdapter(DelegatingAdapter):
    """A model that runs on the chat server at `options.api`, and is identified by its name."""

    def __init__(self, model: Any, name: str | None, options: ModelOptions) -> None:
        from cfdebias.models.llm.remote import RemoteModel

        options.reject_options("a model behind --api", "precision", "scores", "trust_remote_code")
        if not name:
            raise InputError("With --api, specify the model by the name that the server uses.")
        self.predictor = RemoteModel(
            name,
            options.api or "",
            options.prompt or "",
            options.answers or (),
            options.fields,
            options.concurrency,
        )
        self.name = name
        self.classes = self.predictor.classes

    @staticmethod
    def can_run_model(model: Any, options: ModelOptions) -> bool:
        return options.api is not None

    def bind_rows(self, model_input: ModelInputRows) -> ModelBackend:
        return self.predictor


def expand_candidate_answers(
    texts: Sequence[TextRow], candidate_indices: Sequence[int]
) -> list[TextRow]:
    """Expand each row into one reward model input per candidate answer.

    Args:
        texts: Rows such as `(question, answer_a, answer_b)`.
        candidate_indices: The indices of the fields that hold candidate answers.

    Returns:
        For each row and each candidate in turn, the other fields followed by that candidate:
        `(question, answer_a)`, `(question, answer_b)`, and so on.
    """
    expanded_rows = []
    for row in texts:
        context = [text for index, text in enumerate(row) if index not in candidate_indices]
        expanded_rows += [(*context, row[index]) for index in candidate_indices]
    return expanded_rows


class RewardModelJudge(Scorer):
    """A judge whose logit for each class is the reward of the answer that the class selects.

    Args:
        reward_scorer: A scorer with one output, which scores one answer at a time.
        candidate_indices: The indices of the fields that hold candidate answers.
        classes: The class that selects each candidate, in the same order.
    """

    def __init__(
        self, reward_scorer: Scorer, candidate_indices: Sequence[int], classes: Sequence[str]
    ) -> None:
        self.reward_scorer = reward_scorer
        self.candidate_indices = candidate_indices
        self.classes = classes

    def logits(self, texts: Sequence[TextRow]) -> FloatArray:
        expanded_rows = expand_candidate_answers(texts, self.candidate_indices)
        return self._group_rewards_by_row(self.reward_scorer.logits(expanded_rows))

    def recompute_logits(self, texts: Sequence[TextRow]) -> FloatArray:
        expanded_rows = expand_candidate_answers(texts, self.candidate_indices)
        return self._group_rewards_by_row(self.reward_scorer.recompute_logits(expanded_rows))

    def is_truncated(self, texts: Sequence[TextRow]) -> list[bool]:
        truncated_mask = self.reward_scorer.is_truncated(
            expand_candidate_answers(texts, self.candidate_indices)
        )
        candidate_count = len(self.candidate_indices)
        return [
            any(truncated_mask[start : start + candidate_count])
            for start in range(0, len(truncated_mask), candidate_count)
        ]

    def _group_rewards_by_row(self, rewards: FloatArray) -> FloatArray:
        """Reshape `rewards` to (rows, candidates), with NaN in the rows whose best answers tie."""
        logits = rewards.reshape(-1, len(self.candidate_indices))
        tie_mask = (logits == logits.max(axis=1, keepdims=True)).sum(axis=1) > 1
        logits[tie_mask] = np.nan  # otherwise argmax would favor the first candidate
        return logits
