"""Tests of the HTML reports in a real browser, at a phone's width and in print."""

import html
import json
import re

import pytest

from cfdebias.cli import main
from cfdebias.render import tables
from tests.helpers.audit_corpora import generate_cue_corpus
from tests.helpers.browser import CHROMIUM_PATH, PHONE_WIDTH, run_chromium
from tests.helpers.judge_rows import CHOICE_OPTIONS, generate_judge_rows

pytestmark = [
    pytest.mark.skipif(not CHROMIUM_PATH, reason="chromium is not on PATH"),
    pytest.mark.filterwarnings("ignore::cfdebias.InputWarning"),
    pytest.mark.xdist_group("browser"),
    pytest.mark.slow,
]
# Width of an A4 page within margins of 1 cm, in pixels.
PRINT_WIDTH = 718
# The reports forbid scripts, so this script measures them from outside their iframes.
MEASUREMENT_SCRIPT = """<script>onload = () => {
  const results = [...document.querySelectorAll("iframe")].map(({contentDocument: page}) => {
    const getStyle = (element) => page.defaultView.getComputedStyle(element);
    const marks = [...page.querySelectorAll("mark, del, ins")];
    page.querySelectorAll("details").forEach((details) => details.open = true);
    page.querySelectorAll("div").forEach((container) => container.scrollLeft = 9999);
    return {
      width: page.documentElement.scrollWidth,
      mark_count: marks.length,
      decorated_mark_count: marks.filter(
        (mark) => getStyle(mark).textDecorationLine != "none").length,
      row_header_offsets: [...page.querySelectorAll("td:first-child")].map(
        (cell) => cell.getBoundingClientRect().left),
    };
  });
  document.body.textContent = JSON.stringify(results);
}</script>"""


def score_by_keywords(texts):
    return [{"bad": 1, "good": 2 * bool(re.search("[+]|friday|He ", text))} for text in texts]


def score_by_answer_length(texts):
    return [{"A": len(left) / 10, "B": len(right) / 10} for _, left, right in texts]


@pytest.fixture(scope="module")
def page_paths(tmp_path_factory):
    """The path of one HTML report of each type, by name."""
    directory = tmp_path_factory.mktemp("pages")
    rows, logits = generate_cue_corpus(" friday " + "long" * 40, 400)
    rows["text"] = rows["label"].map({"bad": "# ", "good": "+ "}) + rows["text"]
    rows.loc[rows.index % 9 == 0, "text"] += ". He left the room."
    rows_path = directory / "rows.csv"
    rows.assign(**logits).to_csv(rows_path, index=False)
    judge_rows_path = directory / "pairs.csv"
    generate_judge_rows().to_csv(judge_rows_path, index=False)
    judge_options = f"--model {__name__}:score_by_answer_length --max-flips 100 "
    judge_options += " ".join(f"--{option} {value}" for option, value in CHOICE_OPTIONS.items())
    commands = {
        "judge": f"probe {judge_rows_path} {judge_options}",
        "audit": f"audit {rows_path} --logits {rows_path}",
        "data": f"audit {rows_path} --against {rows_path}",
        "ablation": f"audit {rows_path} --model {__name__}:score_by_keywords",
        "probe": f"probe {rows_path} --model {__name__}:score_by_keywords --max-calls 2000",
    }
    for name, command in commands.items():
        assert main([*command.split(), "-o", f"{directory}/{name}.html"]) == 0
    columns = [(f"some-organisation/a-long-name-of-a-model-{i}", "accuracy") for i in range(26)]
    body = [["ln_subject/object_swap", *[tables.NumericCell(99.5, 0.25)] * 26]]
    table = tables.ReportTable("Table 7: Wide", "Caption.", [("", "Subcase"), *columns], body)
    (directory / "table.html").write_text(tables.render_html_table(table))
    return {path.stem: path for path in directory.glob("*.html")}


def test_pages_fit_phone_and_print_widths_and_marks_need_no_color(page_paths, tmp_path):
    documents = {}
    for name, path in page_paths.items():
        page = path.read_text()
        assert 'name="viewport"' in page
        documents[name, PHONE_WIDTH] = page
        documents[name, PRINT_WIDTH] = page.replace("@media print", "@media all")
    iframes = "".join(
        f'<iframe width="{width}" height="800" srcdoc="{html.escape(page)}"></iframe>'
        for (_, width), page in documents.items()
    )
    (tmp_path / "all.html").write_text(f'<meta charset="utf-8">{iframes}{MEASUREMENT_SCRIPT}')
    dom = run_chromium(tmp_path, "--dump-dom", (tmp_path / "all.html").as_uri())
    measurements = json.loads(re.search(r"<body>(.*)</body>", dom, re.S)[1])
    for (name, width), measurement in zip(documents, measurements, strict=True):
        assert measurement["width"] <= width, name
        if name == "table":
            assert min(measurement["row_header_offsets"]) >= 0, "row headers scrolled out of view"
        else:
            assert measurement["decorated_mark_count"] == measurement["mark_count"] > 0, name


def test_page_prints_to_at_most_one_pdf_page_per_finding(page_paths, tmp_path):
    path = page_paths["ablation"]
    run_chromium(tmp_path, f"--print-to-pdf={tmp_path}/page.pdf", path.as_uri())
    pdf_page_count = len(re.findall(rb"/Type /Page\b", (tmp_path / "page.pdf").read_bytes()))
    assert 1 <= pdf_page_count <= 1 + path.read_text().count("<article")
