"""The interface through which cfdebias scores original and perturbed texts with any model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from cfdebias.core.arrays import FloatArray

TextRow = tuple[str, ...]  # the text of each field of one row


class Scorer(ABC):
    """A model that maps rows of text to logits.

    Attributes:
        classes: The dataset's class names, in the order of the logit columns.
        call_count: The number of rows that have been scored. A repeated row counts once.
        has_single_output: Whether the model outputs one number per row, which then equals
            `logits[:, 1] - logits[:, 0]`.
        can_repair: Whether `repair` can fine-tune the model.
    """

    classes: Sequence[str]
    call_count = 0
    has_single_output = False
    can_repair = False

    @abstractmethod
    def logits(self, texts: Sequence[TextRow]) -> FloatArray:
        """Score the rows in `texts`.

        Returns:
            Logits of shape (rows, classes). A row is all NaN if the model predicted no class.
        """

    def recompute_logits(self, texts: Sequence[TextRow]) -> FloatArray:
        """Score `texts` again without a cache, to measure the model's nondeterminism."""
        return self.logits(texts)

    def is_truncated(self, texts: Sequence[TextRow]) -> list[bool]:
        """Return, for each row of `texts`, whether the model is known to truncate it."""
        return [False] * len(texts)
