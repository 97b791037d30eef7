"""The figures of the report."""

from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

from cfdebias.experiment.report import plots
from cfdebias.render.plots import FigureOutput
from tests.helpers.experiment_results import DATA_NOTE, build_single_task_results


def test_plot_scores_draws_every_seed_and_stores_caption_as_metadata(tmp_path, monkeypatch):
    figures = []
    original_savefig = Figure.savefig

    def record_figure(figure, *args, **kwargs):
        figures.append(figure)
        original_savefig(figure, *args, **kwargs)

    monkeypatch.setattr(Figure, "savefig", record_figure)
    results = build_single_task_results()
    png_path = tmp_path / "f.png"
    pdf_path = tmp_path / "f.pdf"
    plots.plot_scores(results, FigureOutput([png_path, pdf_path], DATA_NOTE))
    row_filter = "method == 'poe' and query == 'plain' and split == 'hans' and metric == 'accuracy'"
    seed_scores = results.scores.query(row_filter)["value"].tolist()
    assert seed_scores in [list(line.get_xdata()) for line in figures[0].axes[0].lines]
    assert max(len(text.get_text().split()) for text in figures[0].findobj(Text)) <= 5
    assert Image.open(png_path).text["Description"] == DATA_NOTE
    assert b"/Type3" not in pdf_path.read_bytes()
    assert b"/FontFile2" in pdf_path.read_bytes()
