"""Reading an experiment's score files."""

import pytest

from cfdebias import InputError
from cfdebias.experiment.report.results import ExperimentResults


def test_load_rejects_newer_format_version(tmp_path):
    (tmp_path / "scores.csv").write_text("value,format_version\n1,2\n")
    with pytest.raises(InputError, match="newer cfdebias"):
        ExperimentResults.load(tmp_path)
