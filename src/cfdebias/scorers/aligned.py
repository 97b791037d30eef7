"""Wrappers that align a model with the classes of a dataset, and present a scorer as a model."""

from collections.abc import Iterator, Sequence

from cfdebias.core.arrays import FloatArray
from cfdebias.core.cache import CachingScorer, ModelBackend, OutputBatch, RawOutput
from cfdebias.core.progress import ProgressCallback
from cfdebias.core.scorer import Scorer, TextRow
from cfdebias.core.tasks import normalize_name
from cfdebias.io import LabeledRows, ModelInputRows, ParsedScores

SCORER_BATCH_SIZE = 1024


class ScorerBackend(ModelBackend):
    """Presents a derived scorer, such as a debiased model or a judge, as a model backend.

    Args:
        scorer: The derived scorer.
        name: The model's name in messages.
        base_backend: The model that `scorer` runs, which provides the identity and the warnings.
    """

    def __init__(self, scorer: Scorer, name: str, base_backend: ModelBackend) -> None:
        self.scorer = scorer
        self.name = name
        self.base_backend = base_backend
        self.classes = scorer.classes

    def iter_outputs(
        self, texts: Sequence[TextRow], progress: ProgressCallback
    ) -> Iterator[OutputBatch]:
        for start in range(0, len(texts), SCORER_BATCH_SIZE):
            logits = self.scorer.logits(texts[start : start + SCORER_BATCH_SIZE])
            progress(len(logits))
            yield range(start, start + len(logits)), logits.tolist()

    def iter_fresh_outputs(self, texts: Sequence[TextRow]) -> Iterator[OutputBatch]:
        yield range(len(texts)), self.scorer.recompute_logits(texts).tolist()

    def compute_identity(self) -> str:
        return self.base_backend.identity

    def is_truncated(self, texts: Sequence[TextRow]) -> list[bool]:
        return self.scorer.is_truncated(texts)

    def emit_warnings(self, *, is_partial: bool = False) -> None:
        self.base_backend.emit_warnings(is_partial=is_partial)


class AlignedScorer(Scorer):
    """A scorer that returns logits in the dataset's class order, whatever the model outputs.

    Call `resolve_classes` before `logits`.

    Args:
        caching_scorer: The model, with its cache.
        model_input: The rows, whose task and labels determine the classes.
        selected_output: The selected output of a multi-label model, or None.

    Attributes:
        backend: The model that `caching_scorer` runs.
        output_names: The names of the model's outputs. Empty if the model does not declare them.
    """

    def __init__(
        self,
        caching_scorer: CachingScorer,
        model_input: ModelInputRows,
        selected_output: str | None,
    ) -> None:
        self.caching_scorer = caching_scorer
        self.backend = caching_scorer.model
        self.model_input = model_input
        self.output_names = _resolve_output_names(
            caching_scorer.classes, model_input, selected_output
        )

    def resolve_classes(
        self, texts: Sequence[TextRow], progress: ProgressCallback | None = None
    ) -> LabeledRows:
        """Determine the classes, and the scale of the model's scores.

        Args:
            texts: The rows whose outputs to infer them from. It may be empty if the model has
                `output_names`.
            progress: Called with the number of rows scored. None shows a new progress bar.

        Returns:
            The input rows, with their gold labels mapped to the classes.
        """
        outputs = self.caching_scorer.get_outputs(texts, progress)
        self.model_input.resolve_classes(outputs, self.backend.name, self.output_names)
        self.call_count = self.caching_scorer.call_count
        self.classes = self.model_input.labeled_rows.class_mapping.scored_task.classes
        self.has_single_output = _is_raw_score(self.model_input.first_scores)
        return self.model_input.labeled_rows

    def compute_scores(
        self, texts: Sequence[TextRow], progress: ProgressCallback | None = None
    ) -> ParsedScores:
        """Score `texts` in the model's column order, reporting row counts to `progress`."""
        return self._parse_outputs(self.caching_scorer.get_outputs(texts, progress))

    def logits(self, texts: Sequence[TextRow]) -> FloatArray:
        return self._convert_to_logits(self.caching_scorer.get_outputs(texts))

    def recompute_logits(self, texts: Sequence[TextRow]) -> FloatArray:
        return self._convert_to_logits(self.caching_scorer.recompute_outputs(texts))

    def is_truncated(self, texts: Sequence[TextRow]) -> list[bool]:
        return self.caching_scorer.is_truncated(texts)

    def _convert_to_logits(self, outputs: Sequence[RawOutput]) -> FloatArray:
        # With no outputs, an empty slice of the first scores has the right number of columns.
        scores = self._parse_outputs(outputs) if outputs else self.model_input.first_scores
        self.backend.emit_warnings(is_partial=True)
        return self.model_input.align_logits(scores)[: len(outputs)]

    def _parse_outputs(self, outputs: Sequence[RawOutput]) -> ParsedScores:
        self.call_count = self.caching_scorer.call_count
        return self.model_input.parse_outputs(outputs, self.backend.name, self.output_names)


def _is_raw_score(scores: ParsedScores) -> bool:
    """Return whether `scores` has one number per row that is not a binary class probability.

    A number from 0 to 1 counts as a class probability unless every row gets the same class.
    """
    if not scores.is_single_score:
        return False
    return scores.scale == "logits" or len(set(scores.values.argmax(axis=1))) == 1


def _resolve_output_names(
    model_classes: Sequence[str], model_input: ModelInputRows, selected_output: str | None
) -> Sequence[str]:
    """Return `model_classes`, or the dataset's two classes if `selected_output` is one of them."""
    if selected_output is None:
        return model_classes
    task = model_input.load_spec.task
    classes = task.classes if task else list(model_input.parsed_rows.gold.valid_labels.values())
    other_classes = [
        name for name in classes if normalize_name(name) != normalize_name(selected_output)
    ]
    if len(classes) == 2 and len(other_classes) == 1:
        return [other_classes[0], selected_output]
    return model_classes
