"""The context in which a table of scores is interpreted, and the layout of its score columns."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cfdebias.core.tasks import BUILT_IN_TASKS, INFERABLE_TASKS, Task, normalize_name
from cfdebias.io.options import ReadOptions
from cfdebias.io.rows.labels import INTEGER_PATTERN, normalize_label, sort_if_numeric
from cfdebias.io.scores.cells import (
    RowScores,
    is_integer_column,
    is_numeric_column,
    merge_duplicate_columns,
    parse_score_column,
    pivot_to_columns,
)
from cfdebias.io.scores.column_names import parse_class_index, parse_class_name
from cfdebias.io.scores.logits_file import TEXT_HASH_COLUMN
from cfdebias.io.tables.chunk import (
    MAPPING_KEY_COLUMN,
    ROW_INDEX_COLUMN,
    Cells,
    TableChunk,
    to_number,
    to_text,
)

TOP_1_ONLY_MESSAGE = (
    "has only the top label's score, but debiasing needs scores for every class. Call the "
    "pipeline with top_k=None, or if this is the score of one fixed class, select it with --scores."
)
KNOWN_CLASS_ALIASES = dict(item for task in INFERABLE_TASKS for item in task.label_by_alias.items())


@dataclass(frozen=True)
class ScoreContext:
    """Information that is available before the scores are read.

    Attributes:
        task: The task, or None if it is to be inferred.
        read_options: The user's options.
        sample_labels: Raw gold labels from the first chunk of the rows.
        row_columns: Columns of the table of rows, if the scores are a separate table.
        reserved_columns: If the rows and scores are one table, the columns that cannot be scores,
            such as the texts and the label. Otherwise None.
        is_from_file: Whether the scores come from a file.
        numeric_row_columns: The `row_columns` that hold numbers.
    """

    task: Task | None
    read_options: ReadOptions
    sample_labels: Sequence[str] = ()
    row_columns: Collection[str] = ()
    reserved_columns: Collection[str] | None = None
    is_from_file: bool = False
    numeric_row_columns: Collection[str] = ()

    @cached_property
    def class_aliases(self) -> Mapping[str, str]:
        """The classes that may occur in the scores, by normalized alias."""
        if self.task:
            return self.task.label_by_alias
        return KNOWN_CLASS_ALIASES | {
            normalize_name(name): name
            for name in (*self.sample_labels, *(self.read_options.labels or ()))
            if name and not INTEGER_PATTERN.fullmatch(normalize_label(name))
        }

    @cached_property
    def integer_labels(self) -> list[str]:
        """The sampled gold labels that are integers, in ascending order."""
        return sort_if_numeric(
            set(filter(INTEGER_PATTERN.fullmatch, map(normalize_label, self.sample_labels)))
        )

    @cached_property
    def valid_column_counts(self) -> Collection[int] | None:
        """The acceptable numbers of score columns, or None if they are not known."""
        if label_count := len(self.read_options.labels or ()):
            return {1, 2} if label_count == 2 else {label_count}
        if not self.task:
            return None
        class_count = len(self.task.classes)
        return {1, 2, class_count} if self.task.rest_class or class_count == 2 else {class_count}

    def is_header(self, row: Sequence[Any]) -> bool:
        """Return whether `row` lists class names, the integer gold labels, or class indices."""
        names = [normalize_name(to_text(cell)) for cell in row]
        if TEXT_HASH_COLUMN in names:
            return True
        indices = sorted(int(match[1]) for match in map(parse_class_index, names) if match)
        if numbers := [
            name for name in names if to_number(name) is not None or name.startswith(("[", "{"))
        ]:
            if numbers == self.integer_labels and (len(numbers) > 2 or numbers == ["-1", "1"]):
                return True
            index_names = map(str, range(len(indices)) if len(numbers) > 1 else ())
            classes = self.task.classes if self.task else ()
            return sorted(numbers) in (sorted(classes), sorted(index_names))
        alias_tables = (
            self.class_aliases,
            *(task.label_by_alias for task in BUILT_IN_TASKS.values()),
        )
        class_columns = {
            name
            for name in names
            if any(parse_class_name(name, aliases) for aliases in alias_tables)
        }
        index_count = len(indices)
        are_consecutive = indices in (list(range(index_count)), list(range(1, index_count + 1)))
        return len(class_columns) > 1 or (index_count > 1 and are_consecutive)


@dataclass(frozen=True)
class ScoreLayout:
    """The location and structure of a model's output in a table.

    The output is several numeric columns, one column of collections, or one column of predictions.

    Attributes:
        columns: Names of the columns to read.
        is_nested: Whether each row has a separate collection of scores, which may name its classes.
        affix: The prefix or suffix next to the class in each column name, such as "prob" or "".
            None if the names are not known classes.
        has_score_names: Whether the column names or --scores identify the columns as scores.
        is_hard: Whether the output is predicted classes.
        class_name_columns: For each of `columns`, the column that holds its class in each row.
        selected_entries: The entries to read from each collection. Empty means all.
    """

    columns: tuple[str, ...]
    is_nested: bool = False
    affix: str | None = None
    has_score_names: bool = False
    is_hard: bool = False
    class_name_columns: tuple[str, ...] = ()
    selected_entries: tuple[str, ...] = ()

    def parse_rows(self, chunk: TableChunk, limit: int | None = None) -> list[RowScores]:
        """Parse the scores of a nested layout for the first `limit` rows of `chunk`, or for all."""
        if not self.class_name_columns:
            return parse_score_column(chunk, self.columns[0], limit)
        entry_columns = (
            zip(chunk.get_texts(name_column)[:limit], chunk.get_column(score_column), strict=False)
            for name_column, score_column in zip(self.class_name_columns, self.columns, strict=True)
        )
        return list(map(dict, zip(*entry_columns, strict=True)))

    def extract_class_columns(
        self, chunk: TableChunk, context: ScoreContext, limit: int | None = None
    ) -> dict[str, Cells]:
        """Extract one column of scores per class.

        Args:
            chunk: A chunk of the table.
            context: Provides the class aliases.
            limit: Maximum number of rows. None means all.

        Returns:
            The unparsed cells of each class, by header.
        """
        if self.selected_entries:
            rows = [
                {normalize_name(key): row[key] for key in row}
                for row in self.parse_rows(chunk, limit)
            ]
            return {
                name: [row.get(normalize_name(name)) for row in rows]
                for name in self.selected_entries
            }
        if self.is_nested:
            return pivot_to_columns(self.parse_rows(chunk, limit), context.class_aliases)
        names = self.columns
        if self.affix is not None and len(chunk.columns) > len(names):
            # If each record has only its top-k classes, a class may first appear in a later chunk.
            groups = group_columns_by_affix(chunk, list_numeric_columns(chunk, context), context)
            names += tuple(
                name
                for name in groups.get(self.affix, ())
                if isinstance(cells := chunk.columns[name], list) and None in cells
            )
        columns = (merge_duplicate_columns(chunk, name)[:limit] for name in names)
        return dict(zip(_build_column_headers(chunk, names), columns, strict=True))


def _build_column_headers(chunk: TableChunk, names: Sequence[str]) -> list[str]:
    """Return a header for each of `names`: its index, header, or first distinct path segment."""
    if not chunk.headers:
        return list(map(str, range(len(names))))
    if not set(names) <= set(chunk.path_columns):
        return list(map(chunk.get_header, names))
    paths = [chunk.get_header(name).split(".") for name in names]
    distinct_depths = (
        depth for depth, segments in enumerate(zip(*paths, strict=False)) if len(set(segments)) > 1
    )
    depth = next(distinct_depths, -1)
    return [path[depth] for path in paths]


def list_candidate_columns(chunk: TableChunk, context: ScoreContext) -> list[str]:
    """List the columns of `chunk` that are neither an index nor reserved by `context`."""
    return [
        name
        for name in chunk.columns
        if name not in (ROW_INDEX_COLUMN, MAPPING_KEY_COLUMN, *(context.reserved_columns or ()))
    ]


def list_numeric_columns(chunk: TableChunk, context: ScoreContext) -> list[str]:
    """List the candidate columns that should hold numbers.

    Args:
        chunk: A chunk of the table.
        context: Provides the reserved columns and the class aliases.

    Returns:
        The numeric columns. If one is named after a class, the columns named after the other
        classes are included too, so that text in them is reported as an error.
    """
    candidates = list_candidate_columns(chunk, context)
    numeric_columns = {name for name in candidates if is_numeric_column(chunk.columns[name])}
    class_by_column = {
        name: context.class_aliases.get(name)
        for name in candidates
        if name.isalpha() and len(name) > 1
    }
    if scored_classes := set(map(class_by_column.get, numeric_columns)) - {None}:
        numeric_columns |= {
            name
            for name, class_name in class_by_column.items()
            if class_name and class_name not in scored_classes
        }
    return [name for name in candidates if name in numeric_columns]


def group_columns_by_affix(
    chunk: TableChunk, names: list[str], context: ScoreContext
) -> dict[str, list[str]]:
    """Group the columns whose names contain a class by their affix.

    Args:
        chunk: A chunk of the table.
        names: The columns to consider.
        context: Provides the class aliases.

    Returns:
        The column names for each affix, such as "prob" or "". Empty if `chunk` has no header.
    """
    class_maps: dict[str, dict[str, str]] = {}
    for name in names if chunk.headers else ():
        if match := parse_class_name(name, context.class_aliases):
            affix, class_name = match
            class_maps.setdefault(affix, {})[name] = class_name
    groups = {}
    for affix, class_by_column in class_maps.items():
        columns = list(class_by_column)
        # Two columns may name one class, such as the label is_duplicate and the score duplicate.
        if len(set(class_by_column.values())) < len(columns):
            columns = [name for name in columns if not is_integer_column(chunk, name)] or columns
        groups[affix] = columns
    return groups
