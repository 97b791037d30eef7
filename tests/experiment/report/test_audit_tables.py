"""The table of the shortcuts that each system removes or keeps."""

from dataclasses import replace

import pandas as pd

from cfdebias.experiment.report.audit_tables import build_shortcuts_table
from tests.helpers.experiment_results import build_published_results


def test_shortcuts_table_reports_removal_only_if_undetected_and_halved():
    # Each seed's false-positive rate gap in points, and whether its audit detected the shortcut.
    findings_by_method = {
        "baseline": [(30, True), (20, True)],
        "reweighting": [(22, True), (8, False)],
        "poe": [(2, False), (4, False)],
        "conf_reg": [(14, False), (12, False)],
    }
    shared_fields = {"task": "qqp", "model": "tiny", "name": "overlap", "favours": "paraphrase"}
    rows = [
        shared_fields
        | {"method": method, "rate": rate_gap + 5, "rate_elsewhere": 5, "found": str(is_detected)}
        for method, findings in findings_by_method.items()
        for rate_gap, is_detected in findings
    ]
    audit = pd.DataFrame(rows).assign(listed="True")
    results = build_published_results(encoder="tiny")
    table = build_shortcuts_table(replace(results, shortcuts=audit))
    assert table.headers[2:6] == ["Baseline", "Reweighting", "PoE", "Conf-Reg"]
    assert table.rows[-1][2:6] == ["25.0 leans", "15.0 remains", "3.0 removed", "13.0 unclear"]
    assert table.rows[1][0] == "None found"

    large_audit = pd.concat(audit.assign(name=f"w{i}", rate=audit["rate"] + i) for i in range(30))
    heading, first_row = build_shortcuts_table(replace(results, shortcuts=large_audit)).rows[
        -26:-24
    ]
    assert (heading.partition(": ")[2], first_row[0]) == ("the 25 largest of 30", "w29")
