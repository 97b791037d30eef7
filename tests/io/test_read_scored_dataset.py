"""End-to-end tests that write one set of predictions in random layouts, class and row orders."""

import json
import random
import warnings

import numpy as np
import pandas as pd
import pytest

from cfdebias import InputError
from tests.helpers.data import NLI_CLASSES
from tests.helpers.io_files import set_chunk_rows, softmax
from tests.helpers.readers import fit_and_parse_input, parse_with_debiaser

ROW_COUNT = 30
NUMPY_RNG = np.random.default_rng(0)
GOLD_INDICES = NUMPY_RNG.integers(3, size=ROW_COUNT)
LOGITS = NUMPY_RNG.normal(size=(ROW_COUNT, 3)) + 2 * np.eye(3)[GOLD_INDICES]
PROBS = softmax(LOGITS)
TEXTS = {
    "premise": [f'Café {i // 3}, "open"; late' for i in range(ROW_COUNT)],
    "hypothesis": [f"It shuts at {i}." for i in range(ROW_COUNT)],
}
EQUIVALENT_SCORES = [LOGITS, LOGITS + 9, PROBS, 100 * PROBS, np.log(PROBS)]
NAMED_TEMPLATES = ["{name}", "{NAME}", "prob_{name}", "{name}_score", "P({name})"]
NUMBERED_TEMPLATES = ["LABEL_{i}", "p{i}", "logit_{i}", "{i}"]
ROW_NUMBERS = list(range(ROW_COUNT))
ID_LISTS = [[f"r{i}" for i in ROW_NUMBERS], ROW_NUMBERS, list(range(7000, 7000 + ROW_COUNT))]


def export_table(frame, path, rng, *, index=False):
    """Return `frame` as a DataFrame, or write it to `path` in a random format and return that."""
    file_format = rng.choice(["frame", "csv", "csv", "tsv", "european", "jsonl", "json", "parquet"])
    path = path.with_suffix(f".{file_format}")
    if file_format == "frame":
        return frame if index else frame.reset_index(drop=True)
    if file_format == "parquet":
        frame.to_parquet(path, index=index)
    elif file_format == "jsonl" and not index:
        path.write_text("\n".join(map(json.dumps, frame.to_dict("records"))))
    elif file_format in ("json", "jsonl"):
        orient = rng.choice(["index", "columns", "split"] if index else ["records", "split"])
        frame.to_json(path, orient=orient, **{"index": index} if orient == "split" else {})
    else:
        delimiter, decimal = {"csv": ",.", "tsv": "\t.", "european": ";,"}[file_format]
        is_flat = not frame.map(lambda cell: isinstance(cell, list | dict)).any(axis=None)
        content = frame.to_csv(sep=delimiter, decimal=decimal if is_flat else ".", index=index)
        title = rng.choice(["", "", "Export of 3 March\n\n"])
        path.write_bytes((title + content).encode(rng.choice(["utf-8", "utf-8-sig"])))
    return path


def generate_scores(rng):
    """Return a table of scores in a random layout, and the --labels that it needs, if any."""
    class_order = rng.sample(range(3), 3)
    values = rng.choice(EQUIVALENT_SCORES)[:, class_order]
    classes = [NLI_CLASSES[i] for i in class_order]
    layout = rng.choice(["columns", "columns", "columns", "lists", "records", "pipeline"])
    if layout == "columns":
        template = rng.choice(NAMED_TEMPLATES + NUMBERED_TEMPLATES)
        headers = [
            template.format(name=name, NAME=name.upper(), i=i) for i, name in enumerate(classes)
        ]
        frame = pd.DataFrame(values, columns=headers)
        return frame[rng.sample(headers, 3)], classes if template in NUMBERED_TEMPLATES else None
    rows = [dict(zip(classes, row, strict=True)) for row in values.tolist()]
    if layout == "pipeline":
        ranked_rows = (sorted(row.items(), key=lambda item: -item[1]) for row in rows)
        rows = [[{"label": name, "score": score} for name, score in row] for row in ranked_rows]
    cells = values.tolist() if layout == "lists" else rows
    frame = pd.DataFrame({rng.choice(["logits", "output"]): cells})
    return frame, classes if layout == "lists" else None


def generate_input(seed, directory):
    """Generate a random input from `seed`, with any files in `directory`.

    Returns:
        The rows, the scores, their options, the row order, and whether the input is unambiguous
        and so must be accepted.
    """
    rng = random.Random(seed)
    scores, labels = generate_scores(rng)
    rows = pd.DataFrame(TEXTS)
    options = {"labels": labels}
    is_unambiguous = True
    if rng.random() < 0.7:
        label_order = rng.sample(NLI_CLASSES, 3)
        label_names = [NLI_CLASSES[i] for i in GOLD_INDICES]
        label_indices = [label_order.index(name) for name in label_names]
        rows["label"] = rng.choice([label_names, label_indices])
        options["gold_labels"] = label_order if rows["label"].dtype == int else None
    join_key = rng.choice(["none", "id", "id", "other id", "texts", "index", "row numbers"])
    if join_key in ("id", "other id"):
        id_column = rng.choice(
            ["id", "pairID", "test_id", "example"] if join_key == "id" else ["pairID"]
        )
        ids = rng.choice(ID_LISTS)
        rows[id_column] = ids
        scores.insert(0, id_column if join_key == "id" else "id", ids)
        is_unambiguous = join_key == "id" or ids != ROW_NUMBERS
    elif join_key == "texts":
        scores = scores.assign(**TEXTS)
    if rng.random() < 0.3:
        scores["seconds"] = NUMPY_RNG.random(ROW_COUNT) if labels is None else 1
    row_order = rng.sample(ROW_NUMBERS, ROW_COUNT) if rng.random() < 0.5 else ROW_NUMBERS
    score_order = row_order
    if join_key not in ("none", "row numbers") and rng.random() < 0.7:
        score_order = rng.sample(ROW_NUMBERS, ROW_COUNT)
    if join_key == "index":
        is_unambiguous = score_order == row_order
    rows = rows.iloc[row_order]
    scores = scores.iloc[score_order]
    if join_key == "row numbers":
        rows = rows.assign(id=row_order)
        scores = scores.assign(index=range(ROW_COUNT))
        is_unambiguous = row_order == ROW_NUMBERS
    rows = export_table(rows, directory / "rows", rng, index=join_key == "index")
    scores = export_table(scores, directory / "scores", rng, index=join_key == "index")
    if labels and not isinstance(scores, pd.DataFrame) and rng.random() < 0.2:
        options["labels"] = None
        is_unambiguous = False
    return rows, scores, options, row_order, is_unambiguous


@pytest.mark.slow
@pytest.mark.parametrize("first_seed", [0, 250])
def test_random_layouts_are_read_identically_or_rejected(tmp_path, monkeypatch, first_seed):
    if first_seed:
        set_chunk_rows(monkeypatch, 16)
    rejected_count = 0
    for seed in range(first_seed, first_seed + 60):
        rows, scores, options, row_order, is_unambiguous = generate_input(seed, tmp_path)
        try:
            with warnings.catch_warnings(action="ignore"):
                if seed % 3 == 0 and options["labels"] and "gold_labels" in options:
                    parsed = fit_and_parse_input(rows, scores, task=None, **options)
                else:
                    parsed = parse_with_debiaser(rows, scores, **options)
                texts = parsed.table["second"].tolist()
        except InputError as error:
            rejected_count += 1
            message = str(error)
            assert not is_unambiguous, f"seed {seed}: {message}"
            continue
        expected_labels = [NLI_CLASSES[i] for i in GOLD_INDICES[row_order]]
        assert texts == [TEXTS["hypothesis"][i] for i in row_order], f"seed {seed}"
        np.testing.assert_allclose(
            parsed.probs, PROBS[row_order], atol=1e-6, err_msg=f"seed {seed}"
        )
        assert parsed.gold_labels in (expected_labels, []), f"seed {seed}"
    assert 0 < rejected_count < 18
