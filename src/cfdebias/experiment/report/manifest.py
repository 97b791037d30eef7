"""The file names, titles and legends of an experiment's outputs.

The workflow imports this module to declare its outputs, so the module imports nothing.
"""

SCORE_FILES = ("scores.csv", "significance.csv", "curves.csv", "provenance.json")
# These two files are missing from the results of version 0.1.0.
AUDIT_FILE = "shortcuts.csv"
FOLDS_FILE = "folds.csv"
ARTIFACTS_FILE = "artifacts.json"  # missing from the results of versions up to 0.3.0
EXAMPLES_FILE = "work/examples.json"
LOGITS_INDEX = "work/logits.json"

PAGE_TITLES = {
    "claims": "Every case behind the verdicts, and the published numbers beside ours",
    "tables": "The paper's tables",
    "beyond": "Other queries, the control, and the shortcuts that remain",
    "analysis": "The data's artifacts, effects, subcases and the causal graphs",
}
TABLE_TITLES = {
    "claims": "The paper's claims",
    "summary": "What each method gains, and what it costs",
    "table1": "Scores on in-distribution and challenge sets",
    "table2": "ATIE and accuracy for each heuristic",
    "table3": "Existing NLI models",
    "table4": "Rows in each split",
    "table5": "Ways of reweighting",
    "table6": "With and without sharpness control",
    "table7": "ATIE and accuracy for each subcase",
    "beyond": "Beyond the paper: each gain beside its cost and its control",
    "groups": "The worst group, and what each method needs",
    "significance": "Paired gains, with intervals and ASO",
    "effects": "TE = PDE + TIE on the bias class",
    "artifacts": "What gives the label away in the training rows",
    "bias_models": "The bias models",
    "shortcuts": "The shortcuts that each system has removed, and those that remain",
}
# A table with no rows is not written, and the summary page states its requirement instead.
TABLE_REQUIREMENTS = {
    "claims": "one of the paper's methods, or an existing model",
    "summary": "scores on each of a task's test sets",
    "table2": "a challenge set with a heuristic column",
    "table3": "a model under hub_models or logits_dir",
    "table5": "reweighting, clark_reweighting or focal, trained on mnli",
    "table7": "a challenge set with a subcase column",
    "beyond": "a challenge set",
    "groups": "scores on the groups that a task names",
    "significance": "a challenge set",
    "effects": "a challenge set",
    "artifacts": f"an audit of its training rows, in {ARTIFACTS_FILE}",
    "shortcuts": f"an audit of its runs, in {AUDIT_FILE}",
}
# The causal graphs of the paper's Figures 1–3. They show no results, and are copied from figures/.
CAUSAL_GRAPH_FIGURES = ("figure1", "figure2", "figure3")
FIGURE_TITLES = {
    "scores": "Scores on each test set",
    "figure1": "From an annotation artifact to a prediction, and counterfactual inference",
    "figure2": "Causal graphs for an artifact's effect",
    "figure3": "TE, PDE and TIE as differences between graphs",
    "gains": "Gains on the challenge sets, with their spread over seeds",
    "atie_by_subcase": "ATIE against accuracy for each subcase",
    "tradeoff": "In-distribution against challenge score as c varies",
}
# The explanation that accompanies each figure. It is not drawn into the image.
FIGURE_LEGENDS = {
    "scores": (
        "Large marks are means, and small dots single seeds. A task's panels span the same number "
        "of points, so gain and cost are on one scale."
    ),
    "figure1": (
        "(a) Annotation leaves an artifact in the text. (b) It reaches the prediction by two "
        "paths. (c) On the hypothesis “The judge slept.”, taking the bias model away changes the "
        "answer. This is an illustration: the probabilities are made up."
    ),
    "figure2": (
        "A is the annotation artifact, X the input text and Y the prediction. (a) The artifact "
        "alone. (b) The text as mediator. (c) Both effects."
    ),
    "figure3": "A star, and grey, mark a variable set to its no-treatment value. TE = PDE + TIE.",
    "gains": (
        "Large marks are means, lines 95% intervals over seeds and examples, and small dots single "
        "seeds. A grey tick is what a constant penalty on the bias class gains at the same "
        "in-distribution cost."
    ),
    "atie_by_subcase": (
        "A mark for each subcase, at the mean over seeds. Its lines reach to the lowest and the "
        "highest seed."
    ),
    "tradeoff": (
        "A thick line follows one query as c grows, in the mean over seeds, and thin lines are "
        "single seeds. Marks show the c that each rule chose on the validation split. The axis "
        "ends past the last peak or mark, and at a cost of 4 points at most."
    ),
}


def get_output_files(name: str) -> list[str]:
    """List the files of a table or a figure.

    Args:
        name: Key of `TABLE_TITLES` or `FIGURE_TITLES`.

    Returns:
        Paths relative to the experiment's directory. The first has the format for a web page.
    """
    if name in TABLE_TITLES:
        return [f"tables/{name}.{extension}" for extension in ("html", "md", "csv", "tex")]
    return [f"figures/{name}.{extension}" for extension in ("png", "pdf")]
