"""The `Edit` interface for meaning-preserving text perturbations, and helpers for all edits."""

import copy
from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import NamedTuple, Self, TypeVar

from cfdebias.core.arrays import FloatArray
from cfdebias.core.scorer import TextRow
from cfdebias.text.language import is_english_corpus, may_be_english
from cfdebias.text.spans import URL_OR_CODE

WORD_LIST_DIRECTORY = Path(__file__).parent / "word_lists"
# Every fourth term and template belongs to the held-out split.
HELD_OUT_STRIDE = 4

# Maps each class index of a row to the equivalent class index of its edited form.
# None is the identity.
ClassPermutation = tuple[int, ...] | None
ItemT = TypeVar("ItemT")


class RowVersion(NamedTuple):
    """A canonical form of a row, which the model scores instead of the row.

    Attributes:
        texts: The model input.
        class_permutation: Maps the classes of the original row to those of `texts`.
    """

    texts: TextRow
    class_permutation: ClassPermutation = None


class TextChange(NamedTuple):
    """A row before and after one application of an edit.

    Attributes:
        variant: The name of the transformation, such as `"upper case"` or `"Norway"`.
        before: The original row, unless the comparison needs a modified baseline, such as the row
            with a template appended.
        after: The edited row.
        class_permutation: Maps the classes of `before` to those of `after`.
        terms: For a swap, the term in `before` and the term in `after`.
        template: The sentence that was appended to both rows, with `{}` for the term.
    """

    variant: str
    before: TextRow
    after: TextRow
    class_permutation: ClassPermutation = None
    terms: tuple[str, str] | None = None
    template: str | None = None

    @property
    def uses_template(self) -> bool:
        """Whether a template was appended, because the row had no term to swap."""
        return self.template is not None


def restore_class_order(scores: FloatArray, permutation: ClassPermutation) -> FloatArray:
    """Reorder an edited row's `scores` by `permutation` into the original row's class order."""
    return scores if permutation is None else scores[..., list(permutation)]


def compose_permutations(first: ClassPermutation, second: ClassPermutation) -> ClassPermutation:
    """Return the class permutation that results from applying `first` and then `second`."""
    if first is None or second is None:
        return first or second
    return tuple(second[index] for index in first)


class Edit:
    """A text perturbation that should not change a row's label.

    Attributes:
        name: The name used in options and reports.
        description: A phrase for reports, such as "swapping gendered words".
        english_only: Whether the edit applies to English text only.
        can_ignore: Whether `build_versions` is implemented, so that a model can be made invariant
            to the edit at inference. Otherwise only training can remove the edit's effect.
        stage: Ignored edits are applied in ascending order of stage, so that no edit reintroduces
            a feature that a previous one removed.
        can_abstain: Whether the model abstains, instead of averaging, if its predictions for the
            versions of a row disagree.
        max_versions: The maximum number of versions of one row.
        has_aligned_versions: Whether version n is combined only with version n of other such
            edits, instead of with all of their versions.
        uses_held_out_terms: True for the held-out terms, False for the others, None for all.
        uses_held_out_templates: The same selection for the templates.
    """

    name: str
    description: str
    english_only = False
    can_ignore = True
    stage = 2
    can_abstain = False
    max_versions = 1
    has_aligned_versions = False
    uses_held_out_terms: bool | None = None
    uses_held_out_templates: bool | None = None

    def sample_change(self, row: TextRow, rng: Random) -> TextChange | None:
        """Sample one change of `row` with `rng`, or return None if the edit does not apply."""
        raise NotImplementedError

    def build_versions(self, row: TextRow) -> list[RowVersion]:
        """Return the inputs to score instead of `row`, which are equal for all its edited forms."""
        raise NotImplementedError

    def can_change_row(self, row: TextRow) -> bool:
        """Return whether the edit changes the text of `row` without appending a template."""
        return self.sample_change(row, Random(0)) is not None

    def supports_language(self, row: TextRow) -> bool:
        """Return whether the edit supports the language of `row`."""
        return not self.english_only or may_be_english(" ".join(row))

    def get_skip_reason(self, rows: Sequence[TextRow]) -> str | None:
        """Return the reason why the edit does not apply to `rows`, or None if it applies."""
        if self.english_only and not is_english_corpus([" ".join(row) for row in rows]):
            return "its word list is English, and these rows are not"
        return None

    def select_split(self, *, held_out: bool, all_terms: bool = False) -> Self:
        """Return a copy that inserts only the terms and templates of one split.

        A term that already occurs in a row is replaced whichever split it belongs to.

        Args:
            held_out: True for the held-out quarter, False for the other three quarters.
            all_terms: Whether to keep all terms, and split only the templates.
        """
        split_edit = copy.copy(self)
        split_edit.uses_held_out_templates = held_out
        split_edit.uses_held_out_terms = None if all_terms else held_out
        return split_edit

    def get_terms(self) -> list[str]:
        """Return the terms or clauses of the selected split, as in `TextChange.variant`."""
        return []

    def get_templates(self) -> list[str]:
        """Return the templates of the selected split, as in `TextChange.template`."""
        return []

    def build_template_sentences(self) -> list[tuple[str, str, str]]:
        """Return (term, template, sentence) for every term and template of the selected split."""
        return []

    def build_term_variants(self, row: TextRow, rng: Random) -> dict[str, TextRow]:
        """Substitute each term of one family at the same position of a row.

        Args:
            row: The row to edit.
            rng: Selects the position, in the same way as in `sample_change`.

        Returns:
            The edited row for each term. Empty if the edit swaps no term in `row`.
        """
        return {}

    def find_terms(self, row: TextRow) -> list[str]:
        """Return the terms in `row` that the edit can replace."""
        return []


def select_split_items(items: Sequence[ItemT], held_out: bool | None) -> list[ItemT]:
    """Select one split of a list of terms or templates.

    Args:
        items: The complete list. With fewer than `HELD_OUT_STRIDE` items it is not split.
        held_out: True for every fourth item, False for the others, None for all.
    """
    if held_out is None or len(items) < HELD_OUT_STRIDE:
        return list(items)
    return [item for i, item in enumerate(items, 1) if (i % HELD_OUT_STRIDE == 0) == held_out]


def read_word_list(name: str) -> list[str]:
    """Return the lines of the bundled word list `name`, without comments and empty lines."""
    lines = (WORD_LIST_DIRECTORY / f"{name}.txt").read_text(encoding="utf-8").splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def replace_text(row: TextRow, text_index: int, text: str) -> TextRow:
    """Return a copy of `row` with `text` at `text_index`."""
    return (*row[:text_index], text, *row[text_index + 1 :])


def ends_in_word(text: str) -> bool:
    """Return whether a period can follow `text`: not after an emoji, :D, a bracket or a URL."""
    last_token = "".join(text.split()[-1:])
    return (
        last_token[-1:].isalnum()
        and last_token[0] not in ":;"
        and not URL_OR_CODE.search(last_token)
    )


def append_sentence(text: str, sentence: str) -> str:
    """Append `sentence` to `text`, adding a period first if `text` ends in a word."""
    text = text.rstrip()
    return f"{text}{'.' if ends_in_word(text) else ''} {sentence}"
