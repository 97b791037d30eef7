"""Distribution shifts with a known cause, for the benchmark of `--ignore auto`.

Every builder takes `data_directory`, which is the test data's `other-data/`, and the `seed` of its
random split. `case` is a Shortcut Maze case, and `dataset_name` is a key of `DATASET_FILES`.
"""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import subjects
from edit_sets import read_jsonl

DATASET_FILES = {
    "comments": ["comments/dev"],
    "SST-2": ["sentiment/sst2_train"],
    "tweets": ["sentiment/tweets_dev", "sentiment/tweets_test"],
}
MAX_ROW_COUNT = 8_000
SPLIT_ROW_COUNT = 600
TRUNCATED_WORD_COUNT = 6
INJECTED_WORDS = ["lantern", "pebble", "walnut", "saddle", "meadow", "copper"]


class ShiftScenario(NamedTuple):
    """Labeled rows from before and after a distribution shift.

    Attributes:
        train: Rows on which the model is trained.
        reference: Rows from before the shift.
        target: Rows from after the shift, which are searched for cues and sampled for labels.
        held_out: Rows from after the shift, for evaluation only.
        drifted_cues: The cues that have really drifted, in the syntax of `--ignore`.
    """

    train: pd.DataFrame
    reference: pd.DataFrame
    target: pd.DataFrame
    held_out: pd.DataFrame
    drifted_cues: tuple[str, ...] = ()


ScenarioFactory = Callable[[Path, int], ShiftScenario]


def build_maze_scenario(
    case: str, data_directory: Path, seed: int, *, target_split: str
) -> ShiftScenario:
    """Build a shift from the test split of `case` to its `target_split`."""
    test_rows = subjects.read_split(data_directory, case, "test")
    shifted_rows = subjects.read_split(data_directory, case, target_split)
    reference_indices, target_indices = subjects.split_indices_in_half(len(test_rows), seed)
    return ShiftScenario(
        train=subjects.read_split(data_directory, case, "train"),
        reference=test_rows.iloc[reference_indices],
        target=shifted_rows.iloc[target_indices],
        held_out=shifted_rows.iloc[reference_indices],
        drifted_cues=tuple(subjects.INJECTED_CUES[case]) if target_split == "reversed" else (),
    )


def build_maze_train_reference(case: str, data_directory: Path, seed: int) -> ShiftScenario:
    """Build an unshifted scenario of `case` whose reference rows are the training rows."""
    rows = pd.concat(subjects.read_split(data_directory, case, split) for split in ("train", "dev"))
    train_indices, test_indices = subjects.split_indices_in_half(len(rows), seed)
    target_size = 2 * len(test_indices) // 3
    return ShiftScenario(
        train=rows.iloc[train_indices],
        reference=rows.iloc[train_indices],
        target=rows.iloc[test_indices[:target_size]],
        held_out=rows.iloc[test_indices[target_size:]],
    )


def build_unshifted_scenario(dataset_name: str, data_directory: Path, seed: int) -> ShiftScenario:
    """Split `dataset_name` at random into four disjoint sets with the same distribution."""
    paths = (data_directory / f"{stem}.jsonl.gz" for stem in DATASET_FILES[dataset_name])
    rows = pd.concat(map(read_jsonl, paths))
    rows = rows.sample(min(len(rows), MAX_ROW_COUNT), random_state=seed)
    split_size = min(len(rows) // 5, SPLIT_ROW_COUNT)
    return ShiftScenario(
        train=rows[3 * split_size :],
        reference=rows[:split_size],
        target=rows[split_size : 2 * split_size],
        held_out=rows[2 * split_size : 3 * split_size],
    )


def build_train_reference_scenario(
    dataset_name: str, data_directory: Path, seed: int
) -> ShiftScenario:
    """Build an unshifted scenario of `dataset_name` whose reference rows are training rows."""
    scenario = build_unshifted_scenario(dataset_name, data_directory, seed)
    return scenario._replace(reference=scenario.train[:800])


def build_length_shift(dataset_name: str, data_directory: Path, seed: int) -> ShiftScenario:
    """Build a shift that truncates the texts of `dataset_name` to `TRUNCATED_WORD_COUNT` words."""

    def truncate_texts(rows: pd.DataFrame) -> pd.DataFrame:
        return rows.assign(text=rows["text"].str.split().str[:TRUNCATED_WORD_COUNT].str.join(" "))

    scenario = build_unshifted_scenario(dataset_name, data_directory, seed)
    return scenario._replace(
        target=truncate_texts(scenario.target), held_out=truncate_texts(scenario.held_out)
    )


def build_label_shift(dataset_name: str, data_directory: Path, seed: int) -> ShiftScenario:
    """Build a shift that downsamples one class of `dataset_name` to a quarter of its rows."""
    scenario = build_unshifted_scenario(dataset_name, data_directory, seed)
    rare_label = scenario.target["label"].iloc[0]

    def downsample_class(rows: pd.DataFrame) -> pd.DataFrame:
        return rows[(rows["label"] != rare_label) | (np.arange(len(rows)) % 4 == 0)]

    return scenario._replace(
        target=downsample_class(scenario.target), held_out=downsample_class(scenario.held_out)
    )


def build_injected_word_shift(
    dataset_name: str, data_directory: Path, seed: int, *, injection_rate: float, reverse: bool
) -> ShiftScenario:
    """Build a shift in which appended words stop predicting the label.

    Each class has two words. Before the shift, an appended word is forced to be one of the row's
    class with probability 0.9, and otherwise belongs to a random class.

    Args:
        dataset_name: Key of `DATASET_FILES`.
        data_directory: Directory that contains the dataset.
        seed: Seed of the split and of the injection.
        injection_rate: Fraction of the rows to which a word is appended.
        reverse: Whether a word after the shift always belongs to another class, instead of to a
            random class.

    Returns:
        The scenario, with all injected words as its drifted cues.
    """
    scenario = build_unshifted_scenario(dataset_name, data_directory, seed)
    rng = np.random.default_rng(seed)
    classes = sorted(set(scenario.train["label"]))
    class_count = len(classes)

    def inject_words(rows: pd.DataFrame, aligned_rate: float, min_offset: int) -> pd.DataFrame:
        class_offsets = rng.integers(min_offset, class_count, len(rows))
        class_offsets *= rng.random(len(rows)) >= aligned_rate
        word_classes = (rows["label"].map(classes.index) + class_offsets) % class_count
        word_indices = 2 * word_classes.to_numpy() + rng.integers(2, size=len(rows))
        injected_texts = rows["text"].str.strip() + " " + np.take(INJECTED_WORDS, word_indices)
        injection_mask = rng.random(len(rows)) < injection_rate
        return rows.assign(text=injected_texts.where(injection_mask, rows["text"]))

    return ShiftScenario(
        train=inject_words(scenario.train, aligned_rate=0.9, min_offset=0),
        reference=inject_words(scenario.reference, aligned_rate=0.9, min_offset=0),
        target=inject_words(scenario.target, aligned_rate=0, min_offset=int(reverse)),
        held_out=inject_words(scenario.held_out, aligned_rate=0, min_offset=int(reverse)),
        drifted_cues=tuple(f"word:{word}" for word in INJECTED_WORDS[: 2 * class_count]),
    )


def _build_factories(
    title: str, names: Iterable[str], builder: Callable[..., ShiftScenario], **kwargs: object
) -> dict[str, ScenarioFactory]:
    """Bind `builder` to `kwargs` and each of `names`, under the key `<title>: <name>`."""
    return {f"{title}: {name}": partial(builder, name, **kwargs) for name in names}


MAZE_CASES = list(subjects.INJECTED_CUES)
SCENARIO_FACTORIES = {
    **_build_factories("reversed", MAZE_CASES, build_maze_scenario, target_split="reversed"),
    **_build_factories(
        "rare and reversed",
        DATASET_FILES,
        build_injected_word_shift,
        injection_rate=0.15,
        reverse=True,
    ),
    **_build_factories(
        "unlinked", DATASET_FILES, build_injected_word_shift, injection_rate=0.3, reverse=False
    ),
    **_build_factories("no shift", MAZE_CASES, build_maze_scenario, target_split="test"),
    **_build_factories("no shift", DATASET_FILES, build_unshifted_scenario),
    **_build_factories("other shares", DATASET_FILES, build_label_shift),
    **_build_factories("shorter", DATASET_FILES, build_length_shift),
    **_build_factories("training rows", MAZE_CASES, build_maze_train_reference),
    **_build_factories("training rows", DATASET_FILES, build_train_reference_scenario),
}
