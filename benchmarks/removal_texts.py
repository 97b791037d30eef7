"""The removal scoreboard's rows for single texts: Shortcut Maze and Bias in Bios.

In this module `data_directory` is the test data's `other-data/`, and `case` is a key of
`subjects.BENCHMARK_CASES`.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import subjects
from score_tables import ScoreRecord

import cfdebias
from cfdebias import Debiaser
from cfdebias.models.inference import ClassifierPredictor

SplitFrames = dict[str, pd.DataFrame]
CUES_BY_CASE = {**subjects.INJECTED_CUES, "bios": ["gender"]}
BIOS_REPAIR_ROW_COUNT = 600


def iter_accuracies(
    method: str, test_sets: SplitFrames, predict: Callable[[pd.DataFrame], Any]
) -> Iterator[ScoreRecord]:
    """Yield the accuracies of one method.

    Args:
        method: Method name for the records.
        test_sets: Labeled rows, by split name.
        predict: Returns the predicted class name of each row.

    Yields:
        The accuracy on each split and, if it has a `gender` column, on its worst group of
        gender × label.
    """
    for split, rows in test_sets.items():
        correct_mask = rows["label"] == predict(rows)
        yield ScoreRecord(method, split, len(rows), 100 * correct_mask.mean())
        if "gender" in rows:
            groups = correct_mask.groupby([rows["gender"], rows["label"]])
            group_accuracies = groups.mean()
            worst_group_size = groups.size()[group_accuracies.idxmin()]
            yield ScoreRecord(method, "worst_group", worst_group_size, 100 * group_accuracies.min())


def load_case_splits(
    data_directory: Path, case: str, seed: int
) -> tuple[pd.DataFrame, SplitFrames]:
    """Load the rows to fit on and the test sets.

    Args:
        data_directory: Directory that contains the dataset.
        case: Key of `subjects.BENCHMARK_CASES`.
        seed: Selects the half of Shortcut Maze's test rows that is added to the rows to fit on.
            The other half is evaluated.

    Returns:
        The labeled rows to fit on, and the test sets by split name.
    """
    dev_rows = subjects.read_split(data_directory, case, "dev")
    test_rows = subjects.read_split(data_directory, case, "test")
    if case == "bios":
        return dev_rows, {"test": test_rows}
    reversed_rows = subjects.read_split(data_directory, case, "reversed")
    row_count = min(len(test_rows), len(reversed_rows))
    if len(test_rows) == row_count:
        fit_indices, test_indices = subjects.split_indices_in_half(row_count, seed)
    else:
        # The reversed split of `tone` lacks one row, so the indices after it are off by one.
        fit_indices, test_indices = _split_alternating_blocks(row_count, seed)
    fit_rows = pd.concat([dev_rows, test_rows.iloc[fit_indices]], ignore_index=True)
    test_sets = {"test": test_rows.iloc[test_indices], "reversed": reversed_rows.iloc[test_indices]}
    return fit_rows, test_sets


def _split_alternating_blocks(row_count: int, seed: int) -> list[np.ndarray]:
    """Split `range(row_count)` into alternate blocks of 20, omitting the first index of each.

    The parity of `seed` determines which half gets the first block.
    """
    indices = np.flatnonzero(np.arange(row_count) % 20)
    return [indices[(indices // 20 + seed) % 2 == parity] for parity in (0, 1)]


def score_inference_methods(
    data_directory: Path, case: str, seed: int, build_debiaser: Callable[..., Debiaser]
) -> Iterator[ScoreRecord]:
    """Evaluate the methods that leave the model's weights unchanged.

    Args:
        data_directory: Directory that contains the dataset.
        case: Key of `subjects.BENCHMARK_CASES`.
        seed: Seed of the split.
        build_debiaser: `Debiaser` with its `model` argument bound.

    Yields:
        The accuracies of the original model, the guarded query and, if the case has known cues,
        `--ignore`.
    """
    fit_rows, test_sets = load_case_splits(data_directory, case, seed)
    group_column = "gender" if case == "bios" else None
    debiaser = build_debiaser(shortcuts="auto", group=group_column, max_loss=100).fit(fit_rows)
    yield from iter_accuracies(
        "plain", test_sets, lambda rows: debiaser.explain(rows)["plain"].to_numpy()
    )
    yield from iter_accuracies("guarded", test_sets, debiaser.predict)
    if cues := CUES_BY_CASE.get(case):
        ignore_debiaser = build_debiaser(ignore=cues).fit(fit_rows["text"][:50].tolist())
        yield from iter_accuracies("ignore", test_sets, ignore_debiaser.predict)


def score_repaired_model(
    data_directory: Path, case: str, seed: int, model_directory: Path
) -> Iterator[ScoreRecord]:
    """Repair a model against the known cues of a case, and evaluate it.

    Args:
        data_directory: Directory that contains the dataset.
        case: Key of `CUES_BY_CASE`.
        seed: Seed of the repair and of the split.
        model_directory: The original model. The result is saved in `<model_directory>-repaired`.

    Yields:
        The repaired model's accuracies.
    """
    output_directory = model_directory.with_name(f"{model_directory.name}-repaired")
    texts = subjects.read_split(data_directory, case, "train")["text"]
    if case == "bios":
        texts = texts.sample(BIOS_REPAIR_ROW_COUNT, random_state=seed)
    cfdebias.repair(
        texts.tolist(),
        str(model_directory),
        ignore=CUES_BY_CASE[case],
        output=output_directory,
        seed=seed,
    )
    predictor = ClassifierPredictor(output_directory)

    def predict_labels(rows: pd.DataFrame) -> np.ndarray:
        logits = predictor.predict(list(zip(rows["text"])))
        return np.take(predictor.classes, logits.argmax(axis=1))

    _, test_sets = load_case_splits(data_directory, case, seed)
    yield from iter_accuracies("repair", test_sets, predict_labels)


def score_case(
    data_directory: Path, models_directory: Path, case: str, run: str
) -> Iterator[ScoreRecord]:
    """Train one model of a case, and evaluate each method that applies to it.

    Args:
        data_directory: Directory that contains the dataset.
        models_directory: Directory for MiniLM models and their prediction cache.
        case: Key of `subjects.BENCHMARK_CASES`.
        run: `"tfidf"`, or the seed of a MiniLM model.

    Yields:
        The accuracy of each method on each test set.
    """
    if run == "tfidf":
        model = subjects.train_tfidf_model(subjects.read_split(data_directory, case, "train"))
        build_debiaser = partial(Debiaser, model=model)
        for seed in {"bios": [1], "tone": [1, 2]}.get(case, [1, 2, 3]):
            yield from score_inference_methods(data_directory, case, seed, build_debiaser)
    else:
        seed = int(run)
        model_directory = subjects.train_minilm_if_missing(
            data_directory, models_directory, case, seed
        )
        cache_path = models_directory / "answers.sqlite"
        build_debiaser = partial(Debiaser, model=str(model_directory), cache=cache_path)
        yield from score_inference_methods(data_directory, case, seed, build_debiaser)
        yield from score_repaired_model(data_directory, case, seed, model_directory)
