import pytest

from cfdebias import Debiaser
from tests.helpers.data import write_jsonl, write_logits
from tests.helpers.debiasing import NLI_LOGITS, NLI_ROWS


@pytest.fixture(scope="module")
def nli_debiaser():
    """A debiaser with the default query, fitted on `NLI_ROWS` and `NLI_LOGITS`."""
    return Debiaser(tolerance=30).fit(NLI_ROWS, NLI_LOGITS)


@pytest.fixture
def nli_directory(tmp_path, monkeypatch):
    """The working directory, with `NLI_ROWS` in dev.jsonl and `NLI_LOGITS` in dev.csv."""
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "dev.jsonl", NLI_ROWS)
    write_logits(tmp_path / "dev.csv", NLI_LOGITS)
    return tmp_path
