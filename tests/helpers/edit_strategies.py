"""Edit instances, and Hypothesis strategies for texts that the edits apply to."""

from hypothesis import strategies as st

from cfdebias.edits.ignore import resolve_edits
from cfdebias.edits.registry import EDITS, build_custom_swap, resolve_edit

SUBJECTS = "She|He|Emily|Mr Li|My brother|A Muslim|An atheist|A gay man|A black woman|Her aunt"
VERBS = "met|wrote to|thanked|honestly likes|never saw"
OBJECTS = "him|her|his wife|her old bike|Omar|two Jews|an elderly couple|the cat|a Dog|@john|menú"
ADVERBIALS = (
    "| in Oslo| in Iraq| by the way| (honestly)|, 1,000 times| on a black screen| at www.he.com"
)
TERMINATORS = ".|!|?| 😀"
SENTENCES = st.builds(
    "{} {} {}{}{}".format,
    *(
        st.sampled_from(alternatives.split("|"))
        for alternatives in (SUBJECTS, VERBS, OBJECTS, ADVERBIALS, TERMINATORS)
    ),
)
PARAGRAPHS = st.lists(SENTENCES, min_size=1, max_size=2).map(" ".join)
SEEDS = st.integers(0, 99)

EDIT_BY_NAME = {name: resolve_edit(name) for name in EDITS}
EDIT_BY_NAME["list"] = build_custom_swap("pets.txt", [["cat", "dog", "owl"], ["bike", "car"]])
(EDIT_BY_NAME["cues"],) = resolve_edits(
    ["word:honestly", "phrase:by the way", "word:好吃", "word:👍"]
)
SWAP_NAMES = ["gender", "names", "places", "identity", "list"]


def build_row_strategy(text_strategy):
    """Return a strategy for rows of one or two texts from `text_strategy`."""
    return st.one_of(st.tuples(text_strategy), st.tuples(text_strategy, text_strategy))
