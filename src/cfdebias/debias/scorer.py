"""An adapter that exposes a model and its fitted debiaser as one `Scorer`."""

from collections.abc import Sequence

import numpy as np

from cfdebias.core.arrays import FloatArray, softmax
from cfdebias.core.dataset import ScoredDataset, TextDataset, get_default_field_names
from cfdebias.core.errors import InputError
from cfdebias.core.scorer import Scorer, TextRow
from cfdebias.debias.state import DebiaserState
from cfdebias.edits.ignore import InvariantScorer


class DebiasedScorer(InvariantScorer):
    """A `Scorer` whose logits yield the probabilities of `Debiaser.predict_proba`.

    Args:
        state: The fitted debiaser.
        scorer: The model, with the debiaser's classes in the same order.

    Raises:
        InputError: If the debiaser reads a group column, or its classes differ from the model's.
    """

    def __init__(self, state: DebiaserState, scorer: Scorer) -> None:
        if state.group_columns:
            raise InputError(
                f"The debiaser reads the column {state.group_columns[0]}, but a model receives "
                "only texts. Run the debiaser with cfdebias apply or evaluate."
            )
        state.validate_classes(scorer.classes, "The model")
        super().__init__(scorer, state.edits)
        self.state = state

    def logits(self, texts: Sequence[TextRow]) -> FloatArray:
        return self._correct_logits(texts, super().logits(texts))

    def recompute_logits(self, texts: Sequence[TextRow]) -> FloatArray:
        return self._correct_logits(texts, super().recompute_logits(texts))

    def _correct_logits(self, texts: Sequence[TextRow], logits: FloatArray) -> FloatArray:
        task = self.state.task
        if self.state.correction and texts:
            edited_rows = [self.build_versions(row)[0].texts for row in texts]
            dataset = TextDataset.from_texts(
                edited_rows, get_default_field_names(len(texts[0])), "the input"
            )
            scored_dataset = ScoredDataset(
                task=task,
                model_task=task if len(self.classes) == len(task.classes) else task.to_binary(),
                dataset=dataset,
                probs=softmax(logits),
                gold=np.full(len(texts), -1),
                column_classes={},
                source=dataset.source,
            )
            _, logits = self.state.apply_correction(scored_dataset)
        return logits / self.state.temperature
