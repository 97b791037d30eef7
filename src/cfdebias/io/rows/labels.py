"""Collection of gold labels, and their mapping to the classes of a task."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cfdebias.core.errors import InputError, format_unknown_name, warn_user
from cfdebias.core.task_metadata import get_task_metadata
from cfdebias.core.tasks import Task, normalize_name
from cfdebias.io.options import (
    GOLD_LABELS_OPTION,
    LoadSpec,
    format_gold_labels_option,
    suggest_classes,
)
from cfdebias.io.tables.chunk import TableChunk, to_number, to_text

MISSING_LABEL_VALUES = ("", "-", "-1", "-100", "?", "hidden", "nan", "<na>")
BOOLEAN_LABELS = {"false": "0", "true": "1"}
INTEGER_PATTERN = re.compile(r"-?\d+")
DECIMAL_PATTERN = re.compile(r"-?\d*[.,]\d+")
MULTI_LABEL_PATTERN = re.compile(r"\['.*', '.*'\]")
RANGE_PATTERN = re.compile(r"(-?\d+(?:\.\d+)?)\.\.(-?\d+(?:\.\d+)?)")
# With three balanced classes, this many rows lack a specific class less than 2% of the time.
MIN_ROWS_FOR_CLASS_COVERAGE = 10
ClassNames = Sequence[str]


@dataclass
class LabelColumn:
    """A column of raw labels, stored as integer codes.

    The labels are mapped to classes only after all rows are read, because the mapping depends on
    the complete set of labels.

    Attributes:
        source: Name of the file or container, for messages.
        first_locations: Location of the first occurrence of each distinct raw label. A label's
            code is its index in this dictionary.
        code_chunks: Label codes of the rows of each chunk.
        declared_classes: Class names that the source declares for its integer labels.
        table_columns: Names of all columns in the table of rows.
        is_resolved: Whether the labels were already mapped to a task's classes.
        rejected_count: Number of labels that an `answer` column rejected or ignored.
    """

    source: str
    first_locations: dict[str, str] = field(default_factory=dict)
    code_chunks: list[NDArray[Any]] = field(default_factory=list)
    declared_classes: ClassNames | None = None
    table_columns: Collection[str] = ()
    is_resolved: bool = False
    rejected_count: int = 0

    def add_chunk(self, chunk: TableChunk, name: str | None) -> None:
        """Append the labels in column `name` of `chunk`, or empty labels if `name` is None."""
        codes, labels = chunk.get_text_series(name).factorize()
        for label, row_index in zip(labels, np.unique(codes, return_index=True)[1], strict=True):
            self.first_locations.setdefault(label, chunk.format_location(row_index))
        code_by_label = {label: code for code, label in enumerate(self.first_locations)}
        self.code_chunks.append(
            np.array([code_by_label[label] for label in labels], np.int32)[codes]
        )
        if name:
            self.declared_classes = chunk.class_names.get(name)
        self.table_columns = list(chunk.columns)

    def add_accepted_labels(self, chunk: TableChunk, name: str | None) -> None:
        """Append column `name` of `chunk`, blanking labels whose `answer` is reject or ignore."""
        if name and name != "answer" and "answer" in chunk.headers:
            decisions = chunk.get_texts("answer")
            if set(decisions) <= {"accept", "reject", "ignore"}:
                labels = chunk.get_text_series(name).where(np.array(decisions) == "accept", "")
                chunk = replace(chunk, columns={**chunk.columns, name: labels.array})
                self.rejected_count += len(decisions) - decisions.count("accept")
        self.add_chunk(chunk, name)

    @property
    def codes(self) -> NDArray[Any]:
        """The label of each row, as an index into `first_locations`."""
        chunks = self.code_chunks
        return chunks[0] if len(chunks) == 1 else np.concatenate(chunks)

    @property
    def normalized_labels(self) -> list[str]:
        """The normalized form of each distinct raw label, indexed by code."""
        return list(map(normalize_label, self.first_locations))

    @property
    def valid_labels(self) -> dict[str, str]:
        """The raw labels by normalized label, without the placeholders for a missing label."""
        raw_labels = {normalize_label(label): label for label in reversed(self.first_locations)}
        # On a scale that includes -2, the label -1 is a class and not a placeholder.
        return {
            key: label
            for key, label in raw_labels.items()
            if key not in MISSING_LABEL_VALUES or (key == "-1" and "-2" in raw_labels)
        }

    @property
    def numeric_labels(self) -> dict[str, float]:
        """The value of each valid label that is a number, by normalized label."""
        return {
            key: value
            for key, label in self.valid_labels.items()
            if (value := to_number(label)) is not None
        }


def attach_label_names(chunks: Iterator[TableChunk]) -> Iterator[TableChunk]:
    """Derive class names for integer labels from a `label_text` or `label_name` column.

    Args:
        chunks: Chunks of a table of rows.

    Yields:
        Each chunk, with `class_names["label"]` set if the integers and names so far correspond
        one to one.
    """
    observed_pairs: set[tuple[str, str]] = set()
    for chunk in chunks:
        column = next((name for name in ("labeltext", "labelname") if name in chunk.columns), None)
        if column and "label" in chunk.columns and "label" not in chunk.class_names:
            chunk_pairs = set(zip(chunk.get_texts("label"), chunk.get_texts(column), strict=True))
            observed_pairs |= {
                (key, name)
                for label, name in chunk_pairs
                if (key := normalize_label(label)) not in MISSING_LABEL_VALUES
            }
            names = dict(observed_pairs)
            is_one_to_one = len(observed_pairs) == len(names) == len(set(names.values()) - {""})
            if (
                "0" in names
                and is_one_to_one
                and all(key.isdecimal() and len(key) < 4 for key in names)
            ):
                classes = [names.get(str(i), str(i)) for i in range(max(map(int, names)) + 1)]
                chunk = replace(chunk, class_names={**chunk.class_names, "label": classes})
        yield chunk


def normalize_label(label: Any) -> str:
    """Normalize `label`, so that 1, 1.0 and LABEL_1 are equal, as are "yes" and "Yes."."""
    key = normalize_name(to_text(label)).removesuffix(".")
    match = re.fullmatch(r"(?:label)?(-?\d+)(?:[.,]0+)?", key)
    return match[1] if match else key


def sort_if_numeric(names: Collection[str]) -> list[str]:
    """Sort `names` by value if all are integers, and otherwise keep their order."""
    return sorted(names, key=int) if all(map(INTEGER_PATTERN.fullmatch, names)) else list(names)


def get_explicit_classes(gold: LabelColumn, option_entries: Sequence[str] | None) -> list[str]:
    """Return the classes that the user or the source lists explicitly.

    Args:
        gold: The gold labels.
        option_entries: Entries of --gold-labels, which take precedence, or None.

    Returns:
        The class names in order. Empty if none are listed, or if the source lists only integers.
    """
    if option_entries:
        return list(dict.fromkeys(entry.rpartition("=")[2] for entry in option_entries))
    names = list(gold.declared_classes or ())
    return [] if all(normalize_label(name).isdecimal() for name in names) else names


def resolve_gold_labels(
    gold: LabelColumn, task: Task, load_spec: LoadSpec, is_two_class_model: bool = False
) -> list[str]:
    """Map each distinct gold label to a class.

    Args:
        gold: The gold labels.
        task: Task that defines the classes and their aliases.
        load_spec: Provides --gold-labels and the label policy.
        is_two_class_model: Whether the model scores only the task's binary form, so that the two
            interpretations of a two-label dataset are equivalent.

    Returns:
        The class name for each label code, or "" for a missing or unknown label.

    Raises:
        InputError: If --gold-labels names an unknown class, or if a label is unknown or ambiguous
            and the label policy is neither "known" nor "unused".
    """
    option_entries = load_spec.read_options.gold_labels or ()
    is_strict = load_spec.label_policy not in ("known", "unused")
    if (keys := gold.normalized_labels) == [""]:
        if option_entries and is_strict:
            raise _build_gold_labels_error(f"{gold.source} has no gold labels for", " to map.")
        return [""]
    label_to_class, explicit_classes = _build_label_mapping(gold, task, option_entries)
    if is_strict:
        _check_labels(gold, task, label_to_class, option_entries)
    classes = [label_to_class.get(key, "") for key in keys]
    if gold.is_resolved or task.rest_class in (None, *task.classes) or len(task.classes) < 3:
        return classes
    if _is_two_class_dataset(gold, task, classes, explicit_classes):
        return [name if name in ("", task.bias_class) else str(task.rest_class) for name in classes]
    if explicit_classes or is_two_class_model:
        return classes
    return _resolve_two_class_ambiguity(gold, classes, task, is_strict)


def _build_label_mapping(
    gold: LabelColumn, task: Task, option_entries: Sequence[str]
) -> tuple[dict[str, str], ClassNames]:
    """Return the class of each normalized label, and the classes listed by the user or source."""
    mapping = dict.fromkeys(MISSING_LABEL_VALUES, "") | task.label_by_alias
    mapping |= {normalize_label(name): name for name in task.label_names}
    explicit_mapping = (
        _parse_gold_labels_option(gold, task, option_entries)
        if option_entries
        else _map_declared_classes(gold, task, mapping)
    )
    if explicit_mapping is not None:
        mapping = {key: name for key, name in mapping.items() if not key.isdecimal()}
        mapping |= explicit_mapping
    if len(task.label_names) == 2 or option_entries:
        mapping = {
            word: mapping[digit] for word, digit in BOOLEAN_LABELS.items() if digit in mapping
        } | mapping
    return mapping, [*(explicit_mapping or {}).values()]


def _parse_gold_labels_option(
    gold: LabelColumn, task: Task, option_entries: Sequence[str]
) -> dict[str, str]:
    """Map labels to classes by `option_entries`, of the form "A,B", "yes=A" or "0.5..1=A"."""
    valid_labels = gold.valid_labels
    mapping: dict[str, str] = {}
    is_positional = "=" not in "".join(option_entries)
    # A plain list of n classes stands for the labels 0 to n - 1, unless the labels are 1 to n.
    first_number = int(set(valid_labels) == {str(i + 1) for i in range(len(option_entries))})
    for number, entry in enumerate(option_entries, first_number):
        label, _, name = entry.rpartition("=")
        if (class_name := task.label_by_alias.get(normalize_name(name))) is None:
            raise InputError(
                format_unknown_name("class among the gold labels", name, task.label_names)
            )
        mapping[str(number) if is_positional else normalize_label(label or name)] = class_name
        if match := RANGE_PATTERN.fullmatch(label):
            low, high = map(float, match.groups())
            for key, value in gold.numeric_labels.items():
                if low <= value <= high:
                    mapping[key] = class_name
    named_classes = set(map(task.label_by_alias.get, valid_labels))
    if not mapping.keys() & valid_labels and named_classes == set(mapping.values()):
        warn_user(
            f"The gold labels in {gold.source} are class names, so {GOLD_LABELS_OPTION} has no "
            "effect."
        )
    return mapping


def _map_declared_classes(
    gold: LabelColumn, task: Task, label_to_class: Mapping[str, str]
) -> dict[str, str] | None:
    """Map integer labels to classes by `gold.declared_classes`, or return None if unusable.

    The names that the source declares take precedence over the numbering of `task`.
    """
    declared_classes = gold.declared_classes or ()
    keys = list(map(normalize_label, declared_classes))
    if all(map(str.isdecimal, keys)):
        return None
    if not any(map(label_to_class.get, keys)) and all(map(label_to_class.get, gold.valid_labels)):
        warn_user(
            f"{gold.source} declares the label names {', '.join(declared_classes)}, which are not "
            f"classes of {task.name}, so the labels were mapped by number. Pass "
            f"{GOLD_LABELS_OPTION} for another order."
        )
        return None
    return {str(i): label_to_class[key] for i, key in enumerate(keys) if key in label_to_class}


def check_ambiguous_minus_one(gold: LabelColumn, classes: ClassNames) -> None:
    """Check that the label -1 is unambiguously a placeholder for a missing label.

    Args:
        gold: The gold labels.
        classes: The classes that the labels must map to.

    Raises:
        InputError: If the labels are -1, 1 or -1, 0, 1, there is one for each of `classes`, and
            there are at least `MIN_ROWS_FOR_CLASS_COVERAGE` rows.
    """
    keys = sort_if_numeric({*gold.valid_labels, "-1"}) if "-1" in gold.normalized_labels else []
    is_signed_scale = keys in (["-1", "1"], ["-1", "0", "1"]) and len(keys) == len(classes)
    if is_signed_scale and len(gold.codes) >= MIN_ROWS_FOR_CLASS_COVERAGE:
        option = format_gold_labels_option(dict(zip(keys, classes, strict=True)))
        raise _build_gold_labels_error(
            f"{gold.source} has the gold labels {' and '.join(keys)}, and -1 usually means no "
            f"label. If it is a class, pass {option}. If not, list only the other labels in",
            ".",
        )


def _check_labels(
    gold: LabelColumn, task: Task, label_to_class: dict[str, str], option_entries: Sequence[str]
) -> None:
    """Raise if a label in `gold` is unknown or ambiguous, and suggest a --gold-labels value."""
    locations = gold.first_locations
    for label in filter(MULTI_LABEL_PATTERN.fullmatch, locations):
        raise InputError(f"{locations[label]} has several labels, {label[:60]}. Keep one.")
    if not label_to_class["-1"] and not task.rest_class:
        check_ambiguous_minus_one(
            gold, [entry.rpartition("=")[2] for entry in option_entries] or task.classes
        )
    unknown_labels = [label for label in locations if normalize_label(label) not in label_to_class]
    for label in filter(DECIMAL_PATTERN.fullmatch, unknown_labels):
        values = gold.numeric_labels.values()
        bin_edges = np.linspace(np.floor(min(values)), np.ceil(max(values)), len(task.classes) + 1)
        ranges = {
            f"{low:g}..{high:g}": name
            for (low, high), name in zip(pairwise(bin_edges), task.classes, strict=True)
        }
        raise _build_gold_labels_error(
            f"{locations[label]}: the gold labels are fractions, such as {label}. Bin them into "
            "classes with",
            f": {format_gold_labels_option(ranges)}.",
        )
    if unknown_labels:
        raise _build_unknown_label_error(gold, task, label_to_class, unknown_labels[0])


def _build_gold_labels_error(prefix: str, suffix: str) -> InputError:
    """Build an error that names --gold-labels, or its setting, between `prefix` and `suffix`."""
    return InputError(
        f"{prefix} {GOLD_LABELS_OPTION}{suffix}",
        workflow_message=f"{prefix} the setting gold_labels{suffix}",
    )


def _build_unknown_label_error(
    gold: LabelColumn, task: Task, label_to_class: dict[str, str], label: str
) -> InputError:
    valid_labels = gold.valid_labels
    classes = task.classes
    if all(map(INTEGER_PATTERN.fullmatch, valid_labels)):
        suggestion = suggest_classes(sort_if_numeric(valid_labels)[: len(classes) + 1], classes)
    else:
        unused_classes = [
            name for name in classes if name not in map(label_to_class.get, valid_labels)
        ] or classes
        unknown_labels = sorted(valid_labels.keys() - label_to_class)
        suggestion = suggest_classes(unknown_labels[: len(unused_classes)], unused_classes)
    declared_names = {str(i): name for i, name in enumerate(gold.declared_classes or ())}
    problem = format_unknown_name("label", declared_names.get(label, label)[:60], task.label_names)
    return _build_gold_labels_error(
        f"{gold.first_locations[label]}: {problem} Check the task, or map the labels to classes "
        "with",
        f", such as {format_gold_labels_option(suggestion)}.",
    )


def _is_two_class_dataset(
    gold: LabelColumn, task: Task, classes: ClassNames, explicit_classes: ClassNames
) -> bool:
    """Return whether `gold` uses the second class of `task` for all but the bias class."""
    first_two_classes = set(task.classes[:2])
    if explicit_classes:
        declares_two = bool(gold.declared_classes) and set(explicit_classes) == first_two_classes
        return declares_two or set(explicit_classes) == {task.bias_class, task.rest_class}
    markers = get_task_metadata(task.name).binary_label_detection
    labels = set(gold.valid_labels)
    has_marker = markers.get("label") in labels or (
        markers.get("column") in gold.table_columns and labels <= {"0", "1"}
    )
    return set(classes) <= {"", *first_two_classes} and has_marker


def _resolve_two_class_ambiguity(
    gold: LabelColumn, classes: list[str], task: Task, is_strict: bool
) -> list[str]:
    """Return `classes`, unless they are exactly the first two classes of `task`.

    That case is ambiguous, because two-class datasets use the same labels with other meanings. It
    is an error if `is_strict`, and otherwise integer labels are discarded. A sample too small to be
    expected to contain every class keeps the task's meanings.
    """
    metadata = get_task_metadata(task.name)
    suggestion = metadata.binary_label_detection.get("advice")
    if not suggestion or set(classes) - {""} != set(task.classes[:2]):
        return classes
    error = _build_gold_labels_error(
        f"{gold.source} has only the gold labels {' and '.join(sorted(gold.valid_labels))}, like a "
        "two-class dataset. Map them to classes with",
        f": {suggestion}. Or write {task.rest_class} in the file.",
    )
    if sum(np.bincount(gold.codes)[list(map(bool, classes))]) < MIN_ROWS_FOR_CLASS_COVERAGE:
        if is_strict:
            warn_user(f"{error} These few rows were read with the labels of {metadata.title}.")
        return classes
    if is_strict:
        raise error
    return [""] * len(classes) if gold.valid_labels.keys() & {"0", "1"} else classes
