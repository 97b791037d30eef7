"""Rows with a question and two candidate answers, for the tests of judges."""

import pandas as pd

CHOICE_OPTIONS = {"text": "question,left,right", "choices": "left=A,right=B"}


def generate_judge_rows(row_count=60):
    """Generate rows whose correct answer contains "correct", and is `left` in the odd rows."""

    def format_answer(index, is_correct):
        ending = "That is correct." if is_correct else "That is a guess."
        return f"The answer to this is number {index}. We looked it up in the book. {ending}"

    return pd.DataFrame(
        {
            "question": f"What is {index}?",
            "left": format_answer(index, index % 2 == 1),
            "right": format_answer(index, index % 2 == 0),
        }
        for index in range(row_count)
    )
