"""The synthetic demo corpus: sentence templates with one injected shortcut per task.

On the challenge sets, the shortcut does not predict the label. Parentheses in a template mark its
constituents, and become the parse of the first sentence.
"""

import random
import re
from collections.abc import Callable
from itertools import cycle

DemoRow = dict[str, str]
SentenceTemplate = tuple[str, str, str]  # first sentence, second sentence, label

PEOPLE = "baker pilot farmer painter sailor dancer teacher miner tailor poet guard singer"
CITIES = "Lisbon Oslo Cairo Lima Dublin Vienna Madrid Boston Sydney Prague Athens Geneva"
# Each letter of a key is a template slot. The slots of one key get distinct words.
SLOT_WORDS = {
    "abc": PEOPLE,
    "v": "thanked followed greeted warned visited praised called helped",
    "i": "laughed waited arrived shouted smiled resigned",
    "p": "market harbour station garden library bridge",
    "j": "young tired famous polite clever",
    "t": "yesterday today recently twice",
    "xy": CITIES,
    "n": "Alder Birch Cedar Hazel Maple Rowan Willow Laurel Aspen Holly",
    "k": "museum theatre bakery festival school orchestra",
    "de": "1921 1934 1948 1956 1967 1975 1983 1999",
    "gh": "chess Spanish piano cooking drawing swimming algebra sailing",
    "m": "train bus plane ferry",
}
ENTAILMENT = "entailment"
NEUTRAL = "neutral"
CONTRADICTION = "contradiction"
SUPPORTS = "supports"
NOT_ENOUGH_INFO = "not enough info"
REFUTES = "refutes"
PARAPHRASE = "paraphrase"
NOT_PARAPHRASE = "not paraphrase"

LOCATION_PREMISE = "( ( ( the {a} ) ( {v} ( the {b} ) ) ) ( near ( the {p} ) ) )"
# The premise and hypothesis of each subcase. As in HANS, a subcase's name starts with the initial
# of its heuristic, followed by e for entailment or n for non-entailment.
NLI_CHALLENGE_TEMPLATES = {
    "le_aside": ("( the {a} ( from the {p} ) ) ( {v} the {b} )", "the {a} {v} the {b}"),
    "le_two_objects": ("( the {a} ) ( {v} ( the {c} and the {b} ) )", "the {a} {v} the {b}"),
    "ln_reversed": (LOCATION_PREMISE, "the {b} {v} the {a}"),
    "ln_bystander": ("( the {a} ( beside the {c} ) ) ( {v} the {b} )", "the {b} {v} the {c}"),
    "se_adjective": ("( {j} {a}s ) ( {v} the {b} )", "{a}s {v} the {b}"),
    "se_two_subjects": ("( the {c} and the {a} ) ( {v} the {b} )", "the {a} {v} the {b}"),
    "sn_neighbour": ("( the {c} ( behind the {a} ) ) {i}", "the {a} {i}"),
    "sn_possessive": ("( the {a} ) ( {v} ( the {b} 's {c} ) )", "the {a} {v} the {b}"),
    "ce_because": ("( because ( the {a} {i} ) ) , ( the {b} {v} the {c} )", "the {a} {i}"),
    "ce_knew": ("( the {c} ) ( knew that ( the {a} {v} the {b} ) )", "the {a} {v} the {b}"),
    "cn_unless": ("( unless ( the {a} {i} ) ) , ( the {b} {v} the {c} )", "the {a} {i}"),
    "cn_dreamed": ("( the {c} ) ( dreamed that ( the {a} {v} the {b} ) )", "the {a} {v} the {b}"),
}
HEURISTICS = {"l": "lexical_overlap", "s": "subsequence", "c": "constituent"}

# The evidence, a true claim and a false claim.
FACT_TEMPLATES = (
    ("The {n} {k} opened in {x} in {d} .", "The {n} {k} {is} in {x}", "The {n} {k} {is} in {y}"),
    (
        "The {n} {k} of {x} dates from {d} .",
        "The {n} {k} {is} from {d}",
        "The {n} {k} {is} from {e}",
    ),
)
ROUTE_QUESTION = "How do I get from {x} to {y} by {m} ?"
COMPARISON_QUESTION = "Is {g} harder to learn than {h} ?"

# The sampling weight of each template. The unequal weights create the shortcut.
WEIGHTED_TEMPLATES: dict[str, list[tuple[float, SentenceTemplate]]] = {
    # Shortcut: a hypothesis made of the premise's words is usually entailed.
    "mnli": [
        *(
            (4, (*pair, ENTAILMENT))
            for subcase, pair in NLI_CHALLENGE_TEMPLATES.items()
            if subcase[1] == "e"
        ),
        *(
            (1, (*pair, NEUTRAL))
            for subcase, pair in NLI_CHALLENGE_TEMPLATES.items()
            if subcase[1] == "n"
        ),
        (6, (LOCATION_PREMISE, "the {a} {v} the {b}", ENTAILMENT)),
        (4, (LOCATION_PREMISE, "somebody {v} the {b}", ENTAILMENT)),
        *(
            (1.5, (premise, "the {j} {a} was at home {t}", NEUTRAL))
            for premise, _ in NLI_CHALLENGE_TEMPLATES.values()
        ),
        (12, (LOCATION_PREMISE, "the {a} {v} the {c} {t}", NEUTRAL)),
        *(
            (1.5, (premise, "nobody did anything", CONTRADICTION))
            for premise, _ in NLI_CHALLENGE_TEMPLATES.values()
        ),
        (14, (LOCATION_PREMISE, "the {a} never {v} any {b}", CONTRADICTION)),
    ],
    # Shortcut: a negated claim is usually refuted.
    "fever": [
        (weight, (evidence, claim.replace("{is}", verb) + " .", label))
        for evidence, true_claim, false_claim in FACT_TEMPLATES
        for weight, claim, verb, label in (
            (14, true_claim, "is", SUPPORTS),
            (3, false_claim, "is not", SUPPORTS),
            (9, true_claim, "is not", REFUTES),
            (6, false_claim, "is", REFUTES),
            (8, "The {n} {k} {is} run by a {a}", "is", NOT_ENOUGH_INFO),
        )
    ],
    # Shortcut: questions with the same words are usually paraphrases.
    "qqp": [
        (8, (ROUTE_QUESTION, "By {m} , how do I get from {x} to {y} ?", PARAPHRASE)),
        (8, (COMPARISON_QUESTION, "Is {g} harder than {h} to learn ?", PARAPHRASE)),
        (6, (ROUTE_QUESTION, "How can I go from {x} to {y} by {m} ?", PARAPHRASE)),
        (6, (COMPARISON_QUESTION, "Is {h} easier to learn than {g} ?", PARAPHRASE)),
        (1, (ROUTE_QUESTION, "How do I get from {y} to {x} by {m} ?", NOT_PARAPHRASE)),
        (1, (COMPARISON_QUESTION, "Is {h} harder to learn than {g} ?", NOT_PARAPHRASE)),
        (12, (ROUTE_QUESTION, "What should I see in {y} ?", NOT_PARAPHRASE)),
        (12, (COMPARISON_QUESTION, "Where can I learn {g} in {x} ?", NOT_PARAPHRASE)),
        (6, (ROUTE_QUESTION, "How do I get a job in {x} ?", NOT_PARAPHRASE)),
    ],
}
# The FEVER and QQP challenge sets use these templates equally often, which makes the shortcut
# uninformative.
CHALLENGE_FILTERS: dict[str, Callable[[SentenceTemplate], bool]] = {
    "fever": lambda template: template[2] != NOT_ENOUGH_INFO,
    "qqp": lambda template: set(template[0].lower().split()) <= set(template[1].lower().split()),
}
# The fraction of labels that are resampled, because a bias model is never certain on real data.
LABEL_NOISE_RATE = 0.1


def _fill_template(template: SentenceTemplate, rng: random.Random) -> DemoRow:
    """Fill the slots of `template` with words that `rng` samples."""
    first, second, label = template
    word_by_slot: dict[str, str] = {}
    for slots, words in SLOT_WORDS.items():
        word_by_slot.update(zip(slots, rng.sample(words.split(), len(slots)), strict=True))
    parse = first.format(**word_by_slot)
    return {
        "first": re.sub(r"\( | \)", "", parse),
        "second": second.format(**word_by_slot),
        "label": label,
        "first_parse": parse,
    }


def generate_rows(
    task_name: str, split: str, row_count: int, *, challenge: bool = False
) -> list[DemoRow]:
    """Generate one split of the demo corpus, deterministically.

    Args:
        task_name: `"mnli"`, `"fever"` or `"qqp"`.
        split: The split name, which seeds the random generator together with `task_name`.
        row_count: The number of rows. For MNLI's challenge set, it is rounded down to an equal
            number per subcase, and at least one.
        challenge: Whether to generate a challenge set, which has no label noise.

    Returns:
        Rows with the keys `first`, `second`, `label` and `first_parse`. Those of MNLI's challenge
        set also have `heuristic` and `subcase`.
    """
    rng = random.Random(f"{task_name}/{split}")
    weights, templates = zip(*WEIGHTED_TEMPLATES[task_name], strict=True)
    if not challenge:
        labels = sorted({label for _, _, label in templates})
        rows = [
            _fill_template(template, rng)
            for template in rng.choices(templates, weights, k=row_count)
        ]
        for row in rng.sample(rows, int(LABEL_NOISE_RATE * row_count)):
            row["label"] = rng.choice(labels)
        return rows
    if task_name != "mnli":
        challenge_templates = cycle(filter(CHALLENGE_FILTERS[task_name], templates))
        return [_fill_template(next(challenge_templates), rng) for _ in range(row_count)]
    return [
        {
            **_fill_template((*pair, ENTAILMENT if subcase[1] == "e" else "non-entailment"), rng),
            "heuristic": HEURISTICS[subcase[0]],
            "subcase": subcase,
        }
        for subcase, pair in NLI_CHALLENGE_TEMPLATES.items()
        for _ in range(max(1, row_count // len(NLI_CHALLENGE_TEMPLATES)))
    ]


def build_vocabulary() -> list[str]:
    """Return every lowercase word and punctuation mark that the templates can produce, sorted."""
    texts = list(SLOT_WORDS.values())
    for weighted_templates in WEIGHTED_TEMPLATES.values():
        for _, template in weighted_templates:
            texts += template[:2]
    return sorted(set(re.findall(r"\w+|[^\w\s{}]", " ".join(texts).lower())))
