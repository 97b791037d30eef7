"""Rendering of a report table as Markdown, HTML, CSV and LaTeX."""

import re
import shutil
import subprocess

import pytest

from cfdebias.render import tables
from cfdebias.render.tables import NumericCell, ReportTable

MARKUP_TEXT = r"=a|b <script> \input{x} 100% $5 #1 _x_ [y](z) *é* 模型"
MARKUP_TABLE = ReportTable(
    title=MARKUP_TEXT,
    caption=MARKUP_TEXT,
    columns=[("", "Name"), (MARKUP_TEXT, "n")],
    rows=[[MARKUP_TEXT, NumericCell(-1.234, 0.5, "*")]],
)
# Scrolls the table fully to the right, and puts the offset and the heading's position in the title.
SCROLL_SCRIPT = """<script>
const container = document.querySelector("div"), heading = document.createRange();
container.style.width = "360px";
container.scrollLeft = 9999;
heading.selectNodeContents(document.querySelector("th[colspan]"));
document.title = `${container.scrollLeft} ${heading.getBoundingClientRect().left}`;
</script>"""


def test_renderers_escape_markup_in_markdown_html_and_csv():
    from markdown_it import MarkdownIt

    html = MarkdownIt().enable("table").render(tables.render_markdown(MARKUP_TABLE))
    cells = re.findall(r"<td[^>]*>(.*)</td>", html)
    assert cells == [MARKUP_TEXT.replace("<", "&lt;").replace(">", "&gt;"), "-1.23* ± 0.50"]
    assert "<script>" not in tables.render_html_table(MARKUP_TABLE)
    assert tables.build_csv_rows(MARKUP_TABLE)[1][1:4] == ["-1.23", "0.50", "*"]


def test_renderers_include_interval_and_setup_in_every_format():
    gain = NumericCell(0.5, format_spec="+.2f", interval=(-0.004, 1.004))
    table = ReportTable(
        "T", "Gains.", [("", "gain")], [[gain]], setup_description="9 rows, 3 seeds."
    )
    assert tables.build_csv_rows(table) == [
        ["gain", "gain low", "gain high", "caption"],
        ["0.50", "0.00", "1.00", "T. Gains. 9 rows, 3 seeds."],
    ]
    for render_table in (tables.render_markdown, tables.render_latex, tables.render_html_table):
        assert "Gains. 9 rows, 3 seeds." in render_table(table)
        assert "+0.00, +1.00" in render_table(table)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_save_table_escapes_markup_in_latex(tmp_path):
    tables.save_table(MARKUP_TABLE, tmp_path / "t")
    subprocess.run(["pdflatex", "-halt-on-error", "t"], cwd=tmp_path, check=True, input=b"")
    assert "(1 page" in (tmp_path / "t.log").read_text()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_render_html_table_keeps_section_heading_visible_when_scrolled(tmp_path):
    columns = [("", "Method"), *[("", "Accuracy")] * 8]
    table = ReportTable(
        "T", "", columns, ["MNLI → HANS", ["Baseline", *[NumericCell(61.25, 1.5)] * 8]]
    )
    (tmp_path / "t.html").write_text(tables.render_html_table(table) + SCROLL_SCRIPT)
    flags = ["--headless", "--no-sandbox", f"--user-data-dir={tmp_path}", "--dump-dom"]
    flags += ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"]
    html = subprocess.check_output(["chromium", *flags, tmp_path / "t.html"], text=True)
    scroll_offset, heading_left = map(float, re.search("<title>(.*)</title>", html)[1].split())
    assert scroll_offset > 300
    assert 0 <= heading_left < 40
