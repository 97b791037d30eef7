"""Statistical tests of the association between candidate flags and a model's false positives.

A flag is a shortcut for class k if the false-positive rate for k is higher on rows with the flag
than on rows without it. That is a property of the model, whereas the correlation of a word with
the label is a property of the data. The *negatives* of class k are the rows on which predicting k
is an error.

Tests are rows of a DataFrame, one for each flag and class, with these columns:

- `column`, `k`: the flag's column in the candidate matrix, and the class index.
- `rows`, `mistakes`: the number of flagged negatives, and of false positives among them.
- `expected`: the false positives expected from the gold labels of those rows alone.
- `all_rows`, `all_mistakes`: the number of all negatives, and of all false positives.

A *finding* is a significant test. It is *redundant* if a stronger finding explains its errors.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse, special, stats

from cfdebias.core.arrays import FloatArray
from cfdebias.core.metrics import ClassIndices, is_prediction_correct
from cfdebias.core.tasks import Task
from cfdebias.cues import flags
from cfdebias.cues.candidates import MIN_ROWS, CandidateFlags
from cfdebias.cues.flagged_data import FlaggedDataset
from cfdebias.stats.binomial import compute_wilson_interval

FALSE_DISCOVERY_RATE = 0.05
# A test needs this many negatives with the flag, and as many without.
MIN_TESTED_ROWS = 10
MAX_FINDINGS = 100
MAX_REDUNDANT_FINDINGS = 20
# Each flag family's weight in the false discovery rate, so that thousands of phrases do not reduce
# the power for the few default flags of the family "usual" (weighted Benjamini–Hochberg; Genovese,
# Roeder and Wasserman, 2006).
FAMILY_FDR_WEIGHTS = {"usual": 4, "word": 3, "phrase": 2, "first": 1}
# Bins of overlap or length, used when a finding on one of these measures explains other findings.
QUANTILE_BIN_COUNT = 10

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class LabeledPredictions:
    """A model's predicted classes, with the gold labels of the same rows.

    Attributes:
        task: Task that defines the classes, and which prediction is correct for each label.
        predicted_classes: Index into `task.classes` for each row.
        gold_labels: Index into `task.label_names` for each row.
        included_mask: Mask of the rows that the statistics use, or True for all rows.
    """

    task: Task
    predicted_classes: ClassIndices
    gold_labels: ClassIndices
    included_mask: Any = True

    @classmethod
    def from_flagged_dataset(
        cls, dataset: FlaggedDataset, row_mask: Mask | bool = True
    ) -> "LabeledPredictions":
        """Extract the main model's predictions from a labeled dataset.

        Args:
            dataset: Rows with gold labels and the model's probabilities.
            row_mask: Rows to include, or True for all rows.

        Returns:
            Predictions that include only the first of each group of duplicate rows, because
            duplicates are not independent evidence.
        """
        assert dataset.gold is not None
        row_keys = dataset.get_duplicate_ids() * len(dataset.task.label_names) + dataset.gold
        included_mask = ~pd.Series(row_keys).duplicated().to_numpy() & row_mask
        return cls(dataset.task, dataset.main.argmax(axis=1), dataset.gold, included_mask)

    def compute_negative_mask(self, class_index: int) -> Mask:
        """Return the mask of included rows on which predicting `class_index` is an error."""
        return self.included_mask & ~is_prediction_correct(
            np.full(len(self.gold_labels), class_index), self.gold_labels, self.task
        )


def find_associations(
    candidates: CandidateFlags, predictions: LabeledPredictions, *, prefer_phrases: bool = True
) -> tuple[pd.DataFrame, int]:
    """Test every candidate flag against every class.

    Args:
        candidates: Flags to test, with the rows that have each.
        predictions: The model's predictions on those rows.
        prefer_phrases: Whether a phrase ranks before a part of it that has nearly the same errors.

    Returns:
        The findings, and the number of tests that were run. The findings have the columns of
        `group_redundant_findings`, the flag's spec in `flag`, and the class name in `favours`.
    """
    tests = count_false_positives(candidates.matrix, predictions)
    findings = group_redundant_findings(
        select_significant_tests(candidates, tests, prefer_phrases), candidates, predictions
    )
    specs = [candidates.specs[column] for column in findings["column"]]
    class_names = [predictions.task.classes[class_index] for class_index in findings["k"]]
    return findings.assign(flag=specs, favours=class_names), len(tests)


def count_false_positives(
    flag_matrix: Any, predictions: LabeledPredictions, *, only_testable: bool = True
) -> pd.DataFrame:
    """Count the negatives and false positives for each flag and class.

    Args:
        flag_matrix: Sparse CSC mask of shape [rows, flags].
        predictions: The model's predictions on those rows.
        only_testable: Whether to drop tests that have too few rows with or without the flag.

    Returns:
        A table of tests, with the columns that the module docstring lists.
    """
    task = predictions.task
    label_count = len(task.label_names)
    row_indices = np.flatnonzero(
        np.broadcast_to(predictions.included_mask, predictions.gold_labels.shape)
    )
    gold_labels = predictions.gold_labels[row_indices]
    predicted_classes = predictions.predicted_classes[row_indices]
    error_mask = ~is_prediction_correct(predicted_classes, gold_labels, task)
    rows_by_label = _count_by_flag_and_class(flag_matrix, row_indices, gold_labels, label_count)
    errors_by_class = _count_by_flag_and_class(
        flag_matrix, row_indices[error_mask], predicted_classes[error_mask], label_count
    ).tocsc()
    label_totals = np.bincount(gold_labels, minlength=label_count)
    frequent_mask = rows_by_label.sum(axis=1) >= MIN_ROWS
    tables = []
    for k in range(len(task.classes)):
        negative_label_mask = ~is_prediction_correct(
            np.full(label_count, k), np.arange(label_count), task
        )
        errors_by_label = negative_label_mask * np.bincount(
            gold_labels[predicted_classes == k], minlength=label_count
        )
        flagged_counts = rows_by_label @ negative_label_mask.astype(np.int32)
        negative_count = label_totals[negative_label_mask].sum()
        columns = {
            "column": np.arange(flag_matrix.shape[1], dtype=np.int32),
            "k": k,
            "rows": flagged_counts,
            "mistakes": errors_by_class[:, [k]].toarray().ravel(),
            # Some gold labels are confused with k more often, and a flag may correlate with one.
            "expected": rows_by_label @ (errors_by_label / np.maximum(label_totals, 1)),
            "all_rows": negative_count,
            "all_mistakes": errors_by_label.sum(),
        }
        testable_mask = frequent_mask & (
            np.minimum(flagged_counts, negative_count - flagged_counts) >= MIN_TESTED_ROWS
        )
        tables.append(pd.DataFrame(columns)[testable_mask | (not only_testable)])
    return pd.concat(tables, ignore_index=True)


def _count_by_flag_and_class(
    flag_matrix: Any, row_indices: NDArray[np.intp], class_indices: ClassIndices, class_count: int
) -> Any:
    """Count the rows at `row_indices` by flag and class, as a sparse [flags, classes] array.

    The columns of `flag_matrix` are multiplied in chunks, because a product copies the matrix.
    """
    row_count, flag_count = flag_matrix.shape
    coordinates = row_indices.astype(np.int32), class_indices.astype(np.int32)
    one_hot = sparse.csr_array(
        (np.ones(len(row_indices), np.int32), coordinates), (row_count, class_count)
    )
    boundaries = np.searchsorted(flag_matrix.indptr, np.arange(0, flag_matrix.nnz, 2**22))
    boundaries = np.unique([0, *boundaries.clip(max=flag_count), flag_count])
    return sparse.vstack(
        [flag_matrix[:, start:stop].T @ one_hot for start, stop in pairwise(boundaries)]
    )


def add_false_positive_rates(tests: pd.DataFrame) -> pd.DataFrame:
    """Add the false-positive rates with and without each flag.

    Args:
        tests: Table from `count_false_positives`.

    Returns:
        A copy with four more columns, in percent: `rate` (with the flag), `rate_elsewhere`
        (without it), and `low` and `high`, Newcombe's 95% confidence interval of the difference.
    """
    rate, low, high = compute_wilson_interval(tests["mistakes"], tests["rows"])
    base_rate, base_low, base_high = compute_wilson_interval(
        tests["all_mistakes"] - tests["mistakes"], tests["all_rows"] - tests["rows"]
    )
    return tests.assign(
        rate=100 * rate,
        rate_elsewhere=100 * base_rate,
        low=100 * (rate - base_rate - np.hypot(rate - low, base_high - base_rate)),
        high=100 * (rate - base_rate + np.hypot(high - rate, base_rate - base_low)),
    )


def compute_p_values(tests: pd.DataFrame) -> FloatArray:
    """Run Fisher's one-sided exact test for an excess of false positives.

    The null hypothesis uses the overall false-positive rate that the gold labels of the flagged
    rows imply.

    Args:
        tests: Table from `count_false_positives`.

    Returns:
        A p-value for each test. It is 1 if the false positives do not exceed `expected`.
    """
    p_values = np.ones(len(tests))
    excess_mask = (tests["mistakes"] > tests["expected"]).to_numpy()
    row_counts, error_counts, expected_counts, total_rows = (
        tests[column].to_numpy()[excess_mask]
        for column in ("rows", "mistakes", "expected", "all_rows")
    )
    implied_errors = np.clip(
        np.ceil(expected_counts * total_rows / row_counts - 1e-6), error_counts, total_rows
    )
    p_values[excess_mask] = stats.hypergeom.sf(
        error_counts - 1, total_rows, implied_errors, row_counts
    )
    return p_values


def select_significant_tests(
    candidates: CandidateFlags, tests: pd.DataFrame, prefer_phrases: bool
) -> pd.DataFrame:
    """Select the tests that are significant at `FALSE_DISCOVERY_RATE`.

    Args:
        candidates: The tested flags.
        tests: Table from `count_false_positives`.
        prefer_phrases: Whether a phrase ranks before a part of it that has nearly the same errors.

    Returns:
        The findings, most significant first, with the columns of `add_false_positive_rates`, the
        q-value `q`, and the sort key `order`, which is the log of the weighted p-value.
    """
    if tests.empty:
        return add_false_positive_rates(tests).assign(q=0.0, order=0.0)
    families, family_indices = np.unique(candidates.families, return_inverse=True)
    family_indices = family_indices[tests["column"]]
    family_sizes = np.bincount(family_indices, minlength=len(families))
    weights = np.array([FAMILY_FDR_WEIGHTS[family] for family in families]) * (family_sizes > 0)
    weights = weights / weights.sum() / np.maximum(family_sizes, 1) * len(tests)
    test_weights = weights[family_indices]
    p_values = compute_p_values(tests)
    weighted_p_values = np.where(
        p_values < FALSE_DISCOVERY_RATE, np.minimum(p_values / test_weights, 1), 1
    )
    # Where a p-value underflows, the log-likelihood ratio continues the ordering.
    log_p_values = np.where(
        p_values > 1e-300,
        np.log(np.maximum(p_values, 1e-300)),
        -700 - _compute_log_likelihood_ratio(tests),
    )
    findings = add_false_positive_rates(
        tests.assign(q=np.maximum(stats.false_discovery_control(weighted_p_values), p_values))
    ).assign(order=log_p_values - np.log(test_weights))
    findings = findings[(findings["q"] <= FALSE_DISCOVERY_RATE) & (findings["low"] > 0)]
    specs = [candidates.specs[column] for column in findings["column"]]
    findings = findings.assign(order=_reorder_related_findings(findings, specs, prefer_phrases))
    return findings.sort_values(["order", "column"], ascending=[True, False], ignore_index=True)


def _reorder_related_findings(
    findings: pd.DataFrame, specs: list[str], prefer_phrases: bool
) -> FloatArray:
    """Adjust `order` so that the most informative of `findings` on nearly the same rows is first.

    `specs` holds the flag spec of each finding.
    """
    sort_keys = findings["order"].to_numpy(copy=True)
    error_counts = findings["mistakes"].to_numpy()
    index_by_ngram = {
        (spec.partition(":")[2], k): index
        for index, (spec, k) in enumerate(zip(specs, findings["k"], strict=True))
        if spec.startswith(("word:", "phrase:"))
    }
    # A phrase inherits the rank of a part of it, if the part has few errors outside the phrase.
    for (ngram, k), index in sorted(index_by_ngram.items(), key=lambda item: item[0][0].count(" ")):
        for part in (ngram.partition(" ")[2], ngram.rpartition(" ")[0]):
            part_index = index_by_ngram.get((part, k), index)
            if prefer_phrases and error_counts[index] >= 0.8 * error_counts[part_index]:
                sort_keys[index] = min(sort_keys[index], sort_keys[part_index])
    # A cue that is added to texts of one length marks the same rows as a length flag, so the cue
    # inherits the rank of a length flag with identical counts.
    counts = list(zip(findings["k"], findings["rows"], error_counts, strict=True))
    length_sort_keys = {
        counts[i]: sort_keys[i] for i, spec in enumerate(specs) if spec.startswith("length")
    }
    for index in index_by_ngram.values():
        sort_keys[index] = min(sort_keys[index], length_sort_keys.get(counts[index], np.inf))
    # If one value of a group column favors a class, its other values appear to favor another class.
    # The values of a column are therefore ranked by effect size.
    group_columns = pd.Series(
        [group[0] if (group := flags.parse_flag(spec).group) else None for spec in specs]
    )
    for indices in group_columns.groupby(group_columns).indices.values():
        indices_by_effect = indices[np.argsort(-findings["low"].to_numpy()[indices])]
        sort_keys[indices_by_effect] = np.sort(sort_keys[indices])
    return sort_keys


def _compute_log_likelihood_ratio(tests: pd.DataFrame) -> FloatArray:
    """Compare separate error rates with and without each flag in `tests` to one pooled rate."""

    def compute_log_likelihood(x: Any, n: Any) -> Any:
        return special.xlogy(x, x / n) + special.xlogy(n - x, 1 - x / n)

    error_counts, row_counts, total_errors, total_rows = (
        tests[column] for column in ("mistakes", "rows", "all_mistakes", "all_rows")
    )
    return (
        compute_log_likelihood(error_counts, row_counts)
        + compute_log_likelihood(total_errors - error_counts, total_rows - row_counts)
        - compute_log_likelihood(total_errors, total_rows)
    ).to_numpy()


def group_redundant_findings(
    findings: pd.DataFrame, candidates: CandidateFlags, predictions: LabeledPredictions
) -> pd.DataFrame:
    """Assign each redundant finding to the stronger finding that explains its errors.

    Args:
        findings: Table from `select_significant_tests`.
        candidates: The tested flags.
        predictions: The model's predictions.

    Returns:
        A copy with the column `parent`: the index of the explaining finding, the finding's own
        index if it is not redundant, or -1 if its class already has `MAX_FINDINGS` parents.
    """
    parents = pd.Series(-1, findings.index)
    for class_index, class_findings in findings.groupby("k"):
        for parent_index, child_indices in _iter_redundant_groups(
            class_findings, candidates, predictions, class_index
        ):
            parents[child_indices] = parent_index
    return findings.assign(parent=parents)


def rank_findings(findings: pd.DataFrame) -> pd.DataFrame:
    """Rank the non-redundant `findings` by −log p times the lower bound of the effect size."""
    parents = findings[findings["parent"] == findings.index]
    return parents.iloc[np.argsort((parents["order"] * parents["low"]).to_numpy(), kind="stable")]


def select_top_findings(findings: pd.DataFrame) -> tuple[pd.DataFrame, int]:
    """Select the `MAX_FINDINGS` strongest non-redundant findings.

    Args:
        findings: Table from `find_associations`.

    Returns:
        The selected findings, with the names of the findings that each makes redundant in the
        column `echoes`, and the number of non-redundant findings that were omitted.
    """
    top_findings = rank_findings(findings).head(MAX_FINDINGS)
    redundant_specs = findings.groupby("parent")["flag"].agg(
        lambda specs: [*specs[1 : MAX_REDUNDANT_FINDINGS + 1]]
    )
    redundant_names = [
        [flags.parse_flag(spec).name for spec in redundant_specs[index]]
        for index in top_findings.index
    ]
    non_redundant_mask = (findings["parent"] == findings.index) | (findings["parent"] < 0)
    unlisted_count = int(non_redundant_mask.sum()) - len(top_findings)
    return top_findings.assign(echoes=redundant_names), unlisted_count


def _iter_redundant_groups(
    findings: pd.DataFrame,
    candidates: CandidateFlags,
    predictions: LabeledPredictions,
    class_index: int,
) -> Iterator[tuple[int, Any]]:
    """Yield the index of each parent among `findings`, with the indices of findings it explains.

    All `findings` favor `class_index`. The strongest unassigned finding becomes a parent, and each
    row's error probability is rescaled to fit it. A weaker finding is redundant if that leaves it
    under half of its excess errors, or an excess that is no longer significant.
    """
    row_indices = np.flatnonzero(predictions.compute_negative_mask(class_index))
    columns = findings["column"].to_numpy()
    # Shape [findings, negatives].
    flag_matrix = candidates.matrix[:, columns][row_indices].T.astype(np.float32)
    error_mask = predictions.predicted_classes[row_indices] == class_index
    error_probs = _rescale_error_probs(
        np.ones(len(row_indices)), error_mask, predictions.gold_labels[row_indices]
    )
    error_counts = findings["mistakes"].to_numpy()
    expected_counts = flag_matrix @ error_probs
    initial_excess = error_counts - expected_counts
    unassigned_mask = np.ones(len(findings), bool)
    # For each finding, the parent that has explained most of its errors, and how many.
    best_parents = np.zeros(len(findings), int)
    max_explained = np.full(len(findings), -np.inf)
    for _ in range(MAX_FINDINGS):
        if not unassigned_mask.any():
            break
        parent = int(unassigned_mask.argmax())
        strata = flag_matrix[[parent]].toarray().ravel().astype(np.intp)
        for measure, values in candidates.measures.items():
            # Overlap and length are continuous, and so is their effect on the other findings.
            if candidates.specs[columns[parent]].startswith(measure):
                quantile_levels = np.arange(1, QUANTILE_BIN_COUNT) / QUANTILE_BIN_COUNT
                bin_edges = np.quantile(values, quantile_levels)
                strata = 2 * np.searchsorted(bin_edges, values[row_indices]) + strata
        error_probs = _rescale_error_probs(error_probs, error_mask, strata)
        previous_counts = expected_counts
        expected_counts = flag_matrix @ error_probs
        explained_counts = expected_counts - previous_counts
        best_parents = np.where(explained_counts > max_explained, parent, best_parents)
        max_explained = np.maximum(max_explained, explained_counts)
        excess = error_counts - expected_counts
        noise_mask = (excess < 0.8 * initial_excess) & (excess < 2.33 * np.sqrt(expected_counts))
        redundant_mask = unassigned_mask & ((excess < initial_excess / 2) | noise_mask)
        redundant_mask[parent] = True
        best_parents[parent] = parent
        unassigned_mask &= ~redundant_mask
        for index in np.unique(best_parents[redundant_mask]):
            yield findings.index[index], findings.index[redundant_mask & (best_parents == index)]


def _rescale_error_probs(
    error_probs: NDArray[Any], error_mask: Mask, strata: NDArray[Any]
) -> NDArray[Any]:
    """Scale `error_probs` so that, in each of `strata`, they sum to the count in `error_mask`."""
    factors = np.bincount(strata, error_mask) / np.maximum(np.bincount(strata, error_probs), 1e-9)
    return np.minimum(error_probs * factors[strata], 1).astype(np.float32)
