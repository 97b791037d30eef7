"""Lazy loading of a user's model, and scoring of rows with it."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cfdebias.core import plugins
from cfdebias.core.arrays import FloatArray
from cfdebias.core.cache import CachingScorer, ModelBackend, PredictionCache
from cfdebias.core.choices import ChoiceMapping
from cfdebias.core.code_identity import WEIGHT_FILES
from cfdebias.core.dataset import ScoredDataset, TextDataset
from cfdebias.core.errors import InputError, validate_known_name
from cfdebias.core.progress import ProgressCallback
from cfdebias.core.scorer import Scorer, TextRow
from cfdebias.core.storage import compute_file_sha256, compute_fingerprint, select_files
from cfdebias.core.tasks import normalize_name
from cfdebias.io import (
    LabeledRows,
    LoadSpec,
    ModelInputRows,
    ReadOptions,
    normalize_column_name,
    read_scored_dataset,
)
from cfdebias.models.llm.templates import validate_prompt_columns
from cfdebias.scorers.adapters import (
    CustomScorerAdapter,
    FunctionAdapter,
    ModelAdapter,
    ModelOptions,
    PromptedModelAdapter,
    RemoteModelAdapter,
    RewardModelJudge,
    SklearnAdapter,
    TransformerAdapter,
    expand_candidate_answers,
)
from cfdebias.scorers.aligned import AlignedScorer, ScorerBackend
from cfdebias.scorers.arguments import (
    CommonOptions,
    build_read_options,
    parse_name_list,
    resolve_task,
)
from cfdebias.scorers.resume import open_cache
from cfdebias.scorers.saved_debiaser import (
    build_debiaser_load_spec,
    is_debiaser,
    unpack_debiaser,
    validate_stored_model,
)

if TYPE_CHECKING:
    from cfdebias.debias.state import DebiaserState

# In priority order: the first adapter whose `can_run_model` is true runs the model.
ADAPTER_CLASSES: list[Any] = [
    RemoteModelAdapter,
    CustomScorerAdapter,
    SklearnAdapter,
    FunctionAdapter,
    PromptedModelAdapter,
    TransformerAdapter,
]
# The maximum number of rows that are scored to infer the classes of a model that declares none.
INITIAL_SAMPLE_SIZE = 64
TextSampler = Callable[[list[TextRow]], list[TextRow]]


def _sample_evenly(texts: list[TextRow]) -> list[TextRow]:
    stride = -(-len(texts) // INITIAL_SAMPLE_SIZE)  # ceiling division
    return texts[::stride]


@dataclass(frozen=True, eq=False)
class LazyModel:
    """A user's model, which is loaded on first use and then stays loaded.

    Attributes:
        model_spec: The model as the user passed it: a name, a path, "module:name" or an object.
        options: The options for running it.
    """

    model_spec: Any
    options: ModelOptions
    _adapters: dict[tuple[str, ...], ModelAdapter] = field(default_factory=dict)
    _caches: dict[ModelAdapter, PredictionCache | None] = field(default_factory=dict)

    @property
    def name(self) -> str | None:
        """The name or path of the model, or None for an in-memory model."""
        return str(self.model_spec) if isinstance(self.model_spec, str | Path) else None

    @cached_property
    def resolved_model(self) -> Any:
        """The imported object if `model_spec` is "module:name", and otherwise `model_spec`."""
        name = self.name
        if not name or self.options.api or not plugins.is_import_path(name) or Path(name).exists():
            return self.model_spec
        return plugins.load_function(name)

    @cached_property
    def adapter_class(self) -> Any:
        """The model's entry in `ADAPTER_CLASSES`, or None for a debiaser. No weights are loaded."""
        validate_stored_model(self)
        if is_debiaser(self.model_spec):
            return None
        return next(
            adapter_class
            for adapter_class in ADAPTER_CLASSES
            if adapter_class.can_run_model(self.resolved_model, self.options)
        )

    @cached_property
    def debiaser_and_base_model(self) -> "tuple[DebiaserState, LazyModel] | None":
        """The fitted state and the wrapped model if this is a debiaser, and otherwise None."""
        if not is_debiaser(self.model_spec):
            return None
        validate_stored_model(self)
        state, model_spec, options = unpack_debiaser(self.model_spec, self.options)
        return state, LazyModel(model_spec, options)

    @cached_property
    def fingerprint(self) -> str | None:
        """A machine-independent hash of the file, weights or module that `name` refers to.

        It is None for an in-memory model, a Hub model and a model on a server.
        """
        name = self.name
        if not name or self.options.api:
            return None
        if Path(name).is_file():
            return compute_fingerprint(compute_file_sha256(name))
        if Path(name).is_dir():
            weight_hashes = [
                compute_file_sha256(path)
                for path in select_files(Path(name).rglob("*"))
                if path.name.endswith(WEIGHT_FILES) and path.name != "training_args.bin"
            ]
            return compute_fingerprint(sorted(weight_hashes))
        if self.resolved_model is self.model_spec:
            return None
        module_path = Path(str(sys.modules[name.partition(":")[0]].__file__))
        return compute_fingerprint([line.hex() for line in module_path.read_bytes().splitlines()])

    def score_rows(self, rows: Any, load_spec: LoadSpec) -> tuple[ScoredDataset, Scorer]:
        """Run the model on all rows, after validating whatever does not depend on its outputs.

        Args:
            rows: The rows, as a path or an in-memory table.
            load_spec: How to read `rows` and the model's outputs.

        Returns:
            The rows with their scores, and a scorer for further texts.

        Raises:
            InputError: If this is a regression model, or the rows or outputs are invalid.
        """
        scorer = self._build_aligned_scorer(rows, load_spec)
        model_input = scorer.model_input
        if scorer.backend.is_regression:
            raise InputError(
                f"{scorer.backend.name} is a regression model, so its outputs are not class "
                "scores. For a reward model, pass --choices. Otherwise pass a function that "
                "converts the outputs to class probabilities (--model MODULE:NAME)."
            )
        if scorer.output_names:
            scores = scorer.compute_scores(scorer.resolve_classes([]).dataset.get_texts())
        else:
            dataset = scorer.resolve_classes(model_input.select_rows_to_score().get_texts()).dataset
            if len(dataset) != len(model_input.first_scores.values):
                # A label such as -1, which was assumed to mean "unlabeled", is one of the classes.
                scorer.resolve_classes(dataset.get_texts())
            scores = model_input.first_scores
        scorer.backend.emit_warnings()
        return model_input.build_scored_dataset(scores), scorer

    def open_scorer(
        self, rows: Any, load_spec: LoadSpec, sample_texts: TextSampler = _sample_evenly
    ) -> tuple[LabeledRows, AlignedScorer, int]:
        """Read the rows and build a scorer for them, without scoring all of them.

        Args:
            rows: The rows, as a path or an in-memory table.
            load_spec: How to read `rows` and the model's outputs.
            sample_texts: Selects the rows to infer the classes from, if the model declares none.

        Returns:
            The rows with their labels, the scorer, and the number of rows that were scored.
        """
        scorer = self._build_aligned_scorer(rows, load_spec)
        initial_texts = []
        if not scorer.output_names:
            initial_texts = sample_texts(scorer.model_input.select_rows_to_score().get_texts())
        return scorer.resolve_classes(initial_texts), scorer, scorer.call_count

    def stream_logits(
        self, chunks: Iterable[TextDataset], read_options: ReadOptions, progress: ProgressCallback
    ) -> Iterator[tuple[TextDataset, FloatArray, Sequence[str]]]:
        """Score a dataset of any size, one chunk at a time.

        Args:
            chunks: Consecutive parts of the dataset.
            read_options: How to read the model's outputs.
            progress: Called with the number of rows scored.

        Yields:
            Each chunk, its logits of shape (rows, classes), and the class of each column.
        """
        scorer = None
        for chunk in chunks:
            is_first_chunk = scorer is None
            scorer = scorer or self._build_aligned_scorer(chunk, LoadSpec(None, read_options))
            texts = chunk.get_texts()
            if scorer.output_names:
                labels = scorer.model_input.load_spec.read_options.labels
                classes = _resolve_column_names(scorer.backend, labels)
                scores = scorer.compute_scores(texts, progress)
                yield chunk, scores.values[:, -len(classes) :], classes
            else:
                if is_first_chunk:
                    scorer.resolve_classes(texts, progress)
                # `resolve_classes` has scored the first chunk, and reported its progress.
                scores = scorer.compute_scores(texts, None if is_first_chunk else progress)
                yield chunk, scorer.model_input.align_logits(scores), scorer.classes
            scorer.caching_scorer.cached_outputs.clear()
        if scorer:
            scorer.backend.emit_warnings()

    def count_max_calls(self, row_count: int, choice_count: int) -> int:
        """Bound the calls to the underlying model that scoring rows makes, without loading weights.

        A debiaser scores each edited version of a row, and a reward model each candidate answer.

        Args:
            row_count: The number of rows to score.
            choice_count: The number of candidate answers in a row, or 0 without `choices`.

        Returns:
            The maximum number of calls by the scorer that `_build_aligned_scorer` builds.
        """
        if self.debiaser_and_base_model:
            from cfdebias.edits.ignore import count_max_versions

            state, base_model = self.debiaser_and_base_model
            base_row_count = INITIAL_SAMPLE_SIZE + row_count * count_max_versions(state.edits)
            return base_model.count_max_calls(base_row_count, choice_count)
        if choice_count and not self.options.prompt and not callable(self.resolved_model):
            return row_count * choice_count
        return row_count

    def resolve_load_spec(self, load_spec: LoadSpec) -> LoadSpec:
        """Add the stored task, columns and choices to `load_spec` if this model is a debiaser."""
        if not self.debiaser_and_base_model:
            return load_spec
        debiaser_spec = build_debiaser_load_spec(self.debiaser_and_base_model[0], load_spec)
        # `labels` and `scores` describe the outputs of the base model, not those of the debiaser.
        read_options = replace(debiaser_spec.read_options, labels=None, scores=None)
        task = load_spec.task or debiaser_spec.task
        return replace(load_spec, task=task, read_options=read_options)

    def _get_adapter(self, field_names: tuple[str, ...]) -> ModelAdapter:
        """Return the cached adapter. A prompt refers to `field_names`, so it needs one per set."""
        prompt_fields: tuple[str, ...] = ()
        if self.adapter_class in (RemoteModelAdapter, PromptedModelAdapter):
            prompt_fields = self.options.fields or field_names
        if prompt_fields not in self._adapters:
            self._adapters[prompt_fields] = self.adapter_class(
                self.resolved_model, self.name, replace(self.options, fields=prompt_fields)
            )
        return self._adapters[prompt_fields]

    def _build_aligned_scorer(self, rows: Any, load_spec: LoadSpec) -> AlignedScorer:
        """Read `rows`, and build their scorer from a debiaser, a reward model or a classifier."""
        model_input = ModelInputRows(rows, self.resolve_load_spec(load_spec))
        dataset = model_input.parsed_rows.dataset
        if self.debiaser_and_base_model:
            from cfdebias.debias.scorer import DebiasedScorer
            from cfdebias.edits.ignore import supports_hard_labels

            state, base_model = self.debiaser_and_base_model
            unlabeled_spec = LoadSpec(
                read_options=load_spec.read_options,
                allow_hard_predictions=not state.correction and supports_hard_labels(state.edits),
            )
            base_spec = build_debiaser_load_spec(state, unlabeled_spec)
            base_scorer = base_model.open_scorer(dataset, base_spec)[1]
            debiased_backend = ScorerBackend(
                DebiasedScorer(state, base_scorer), self.name or "the debiaser", base_scorer.backend
            )
            return AlignedScorer(CachingScorer(debiased_backend), model_input, None)
        validate_prompt_columns(self.options.prompt or "", dataset.fields, dataset.source_columns)
        adapter = self._get_adapter(dataset.fields)
        class_by_field = load_spec.read_options.choices
        if class_by_field and len(adapter.classes) == 1:
            classes = list(class_by_field.values())
            choices = ChoiceMapping.from_names(class_by_field, dataset.fields, classes)
            reward_scorer = self._build_caching_scorer(
                adapter,
                model_input,
                lambda: expand_candidate_answers(dataset.get_texts(), choices.field_indices),
            )
            judge = RewardModelJudge(reward_scorer, choices.field_indices, classes)
            caching_scorer = CachingScorer(ScorerBackend(judge, adapter.name, adapter))
        else:
            caching_scorer = self._build_caching_scorer(adapter, model_input, dataset.get_texts)
        scorer = AlignedScorer(caching_scorer, model_input, adapter.selected_output)
        scorer.can_repair = self.adapter_class is TransformerAdapter
        return scorer

    def _build_caching_scorer(
        self,
        adapter: ModelAdapter,
        model_input: ModelInputRows,
        get_texts: Callable[[], list[TextRow]],
    ) -> CachingScorer:
        if adapter not in self._caches:
            self._caches[adapter] = open_cache(adapter, self.options, model_input, get_texts)
        return CachingScorer(adapter.bind_rows(model_input), self._caches[adapter])


def _resolve_column_names(backend: ModelBackend, labels: Sequence[str] | None) -> list[str]:
    """Return a lowercase name for each output of `backend`, taken from `labels` if it is set."""
    class_count = len(backend.classes)
    names = labels or backend.classes
    if len(set(map(normalize_name, names))) != class_count or len(names) != class_count:
        raise InputError(f"{backend.name} has {class_count} classes. Name each once in --labels.")
    # Names such as LABEL_0 are placeholders, whereas a bare number can be a real class name.
    if not labels and all(
        normalize_column_name(name).isdecimal() and not name.isdecimal() for name in names
    ):
        raise InputError(
            f"{backend.name} does not name its classes ({', '.join(names)}). Pass them in order "
            "with --labels, such as --labels contradiction,entailment,neutral."
        )
    return [name.lower() for name in names]


def build_lazy_model(model_spec: Any, **option_values: Any) -> LazyModel | None:
    """Combine a `model` argument with its options.

    Args:
        model_spec: The model as the user passed it, or None.
        **option_values: Fields of `ModelOptions`. `answers` and `scores` may be comma-separated.

    Returns:
        The model, which is not loaded yet, or None if `model_spec` is None.

    Raises:
        InputError: If `model_spec` is None and an option that needs a model is set.
    """
    for name in ("answers", "scores"):
        option_values[name] = parse_name_list(option_values.get(name))
    options = ModelOptions(**option_values)
    if model_spec is None:
        unused_options = ("precision", "prompt", "answers", "api", "concurrency", "cache")
        options.reject_options("saved scores, without a model", *unused_options)
        return None
    return LazyModel(model_spec, options)


def build_model_and_load_spec(
    model_spec: Any, common_options: CommonOptions
) -> tuple[LazyModel | None, LoadSpec]:
    """Interpret the `model` and `**common` arguments of a public function.

    Args:
        model_spec: The model as the user passed it, or None.
        common_options: The keyword arguments for reading the rows and running the model.

    Returns:
        The model, or None if `model_spec` is None, and the specification for reading the rows.

    Raises:
        InputError: If a keyword is unknown, or needs a model while `model_spec` is None.
    """
    for name in common_options:
        validate_known_name("argument", name, CommonOptions.__annotations__)

    def select_options(options_class: Any) -> dict[str, Any]:
        field_names = {option_field.name for option_field in fields(options_class)}
        return {name: value for name, value in common_options.items() if name in field_names}

    model = build_lazy_model(model_spec, **select_options(ModelOptions))
    read_options = build_read_options(select_options(ReadOptions))
    return model, LoadSpec(resolve_task(common_options.get("task")), read_options)


def read_or_score_rows(
    rows: Any, scores: Any, model: LazyModel | None, load_spec: LoadSpec
) -> tuple[ScoredDataset, Scorer | None]:
    """Read rows with their saved scores, or run a model to score them.

    Args:
        rows: The rows, as a path or an in-memory table.
        scores: Saved scores, a function to run instead of `model`, or None.
        model: The model to run if `scores` is None. If both are None, the scores are read from
            the columns of `rows`.
        load_spec: How to read the rows and the scores.

    Returns:
        The rows with their scores, and the scorer, which is None if no model ran.
    """
    if callable(scores):
        return LazyModel(scores, ModelOptions()).score_rows(rows, load_spec)
    if scores is None and model:
        return model.score_rows(rows, load_spec)
    return read_scored_dataset(rows, scores, load_spec), None
