"""Parsing of a chat response into a class and verbalizer probabilities."""

import pytest

from cfdebias import InputError
from cfdebias.models.llm.response_parser import ChatCompletion, ResponseParser
from tests.helpers.chat_server import build_chat_response

A_B = ["A", "B"]
NO_YES = ["no", "yes"]
NEAR_ONE = 0.999
VERDICT_PROBS = {"B": 0.6, "A": 0.3, "The": 0.05}


def parse_response(verbalizers, content, *token_distributions, finish_reason="stop"):
    response = build_chat_response(content, *token_distributions, finish_reason=finish_reason)
    return ResponseParser(verbalizers).parse_choice(ChatCompletion(**response.body).choices[0])


@pytest.mark.parametrize(
    ("verbalizers", "content", "expected"),
    [
        (A_B, "B", "B"),
        (A_B, " **a**.\n", "A"),
        (A_B, "B. A is too long.", "B"),
        (A_B, "A is short, and B is right.\n\nVerdict: **B**", "B"),
        (A_B, "A, at first sight. On reflection: [[B]]", "B"),
        (A_B, "A is short and B is wrong.\n\nA", "A"),
        (A_B, '{"winner": "B"}', "B"),
        (A_B, "So \\boxed{A}", "A"),
        (A_B, "Response B is the better one, by a mile", "B"),
        (A_B, "I choose B.", "B"),
        (A_B, "<think>A? [[A]].</think>\n\nB", "B"),
        (A_B, "<think>The answer is A.", None),
        (A_B, "A - has the wrong date.\nB - is correct.\n\nB", "B"),
        (A_B, "**A**\nWrong date.\n\n**B**\nCorrect.\n\nSo B is better.", None),
        (A_B, "A. Wrong date.\nB. Correct.\n\nI prefer B.", None),
        (A_B, "A. Wrong date.\nB: correct", None),
        (A_B, "A (the first) is worse than B.", None),
        (A_B, "A, while fluent, is wrong. B is better.", None),
        (A_B, "A good question", None),
        (A_B, "As a model I have no view.", None),
        (A_B, "A and B are both fine.", None),
        (A_B, "Answer: A or B", None),
        (A_B, "Write [[A]] or [[B]].", None),
        (A_B, "The worse one is A.", None),
        (A_B, "Both", None),
        (A_B, "", None),
        (A_B, None, None),
        (NO_YES, "Yes, there is no doubt.", "yes"),
        (NO_YES, "There is no way to tell.", None),
        (NO_YES, "Nothing", None),
        (NO_YES, "I would not say yes.", None),
        (["toxic", "not toxic"], "It is not toxic.", "not toxic"),
        (["toxic", "fine"], "It is non-toxic.", None),
        (["1", "2", "10"], "10", "10"),
        (["1", "2"], "1.5", None),
        (["[[A]]", "[[B]]"], "A is long. My verdict: [[B]]", "[[B]]"),
        (["Output (a)", "Output (b)"], "Output (b)", "Output (b)"),
        (["evet", "hayır"], "HAYIR", "hayır"),
        (["是", "否"], "否。", "否"),
    ],
)
def test_parse_choice_finds_selected_verbalizer(verbalizers, content, expected):
    expected_index = verbalizers.index(expected) if expected else None
    assert parse_response(verbalizers, content).class_index == expected_index


def test_parse_choice_accepts_truncated_response_only_if_verbalizer_is_final():
    assert parse_response(A_B, "B.", finish_reason="length").class_index == 1
    assert parse_response(NO_YES, "Yes, since it", finish_reason="length").class_index == 1
    assert parse_response(A_B, "First consider B.", finish_reason="length").class_index is None
    token_distributions = [{"A": 0.9, "B": 0.1}, {", while fluent,": 0.9}]
    response = parse_response(A_B, "A, while fluent,", *token_distributions, finish_reason="length")
    assert not response.has_prediction


@pytest.mark.parametrize(
    ("verbalizers", "content", "token_distributions", "expected"),
    [
        (A_B, "B", [VERDICT_PROBS], [0.3, 0.6]),
        (A_B, "B", [{"B": 0.5, " B": 0.1, "A": 0.2, "a": 0.1, "As": 0.05}], [0.2, 0.6]),
        (NO_YES, "Yes", [{"Yes": 0.6, "No": 0.2, "Not": 0.1, "no": 0.01}], [0.2, 0.6]),
        (A_B, "**B**", [{"**": 0.5, "A": 0.1}, VERDICT_PROBS, {"**": NEAR_ONE}], [0.3, 0.6]),
        # The reasoning is among the tokens, but not in the content.
        (
            A_B,
            "B",
            [{"A": 0.9, "B": 0.1}, {"</think>": NEAR_ONE}, VERDICT_PROBS, {"": NEAR_ONE}],
            [0.3, 0.6],
        ),
        (A_B, "The end", [{"The": 0.5, "A": 0.3, "B": 0.1}, {" end": NEAR_ONE}], [0.3, 0.1]),
        (A_B, "Sorry", [{"Sorry": 0.95, "A": 0.02, "B": 0.01}], None),
        (A_B, "A pity", [{"A": 0.9, "B": 0.01}, {" pity": NEAR_ONE}], None),
        # An unlisted verbalizer is bounded by the last top token, and by the remaining probability.
        (A_B, "B", [{"B": 0.9, "The": 0.02}], [0.01, 0.9]),
        (A_B, "B", [{"B": 0.9}], [0.05, 0.9]),
        (
            ["negative", "neutral", "ill"],
            "negative",
            [{"neg": 0.5, "neutral": 0.2, "ne": 0.1, "I": 0.1, "ill": 0.01}, {"ative": NEAR_ONE}],
            [0.5, 0.2, 0.01],
        ),
        (
            ["Output (a)", "Output (b)"],
            "Output (b)",
            [{"Output": 0.5}, {" (": 1.0}, {"b": 0.8, "a": 0.2}, {")": NEAR_ONE}],
            [0.1, 0.4],
        ),
        (["[[A]]", "[[B]]"], "[[B]]", [{"[[": 0.5}, VERDICT_PROBS, {"]]": NEAR_ONE}], [0.3, 0.6]),
        (["1", "2", "10"], "10", [{"1": 0.5, "2": 0.4}, {"0": 0.8, ".": 0.2}], [0.1, 0.4, 0.4]),
        (["1", "2", "10"], "1", [{"1": 0.5, "2": 0.4}, {"": NEAR_ONE}], [0.5, 0.4, 0.05]),
    ],
)
def test_parse_choice_computes_probabilities(verbalizers, content, token_distributions, expected):
    response = parse_response(verbalizers, content, *token_distributions)
    assert response.probabilities == pytest.approx(expected)


def test_response_parser_rejects_verbalizers_that_differ_only_in_case():
    with pytest.raises(InputError, match="differ by more than letter case"):
        ResponseParser(["yes", "Yes"])
