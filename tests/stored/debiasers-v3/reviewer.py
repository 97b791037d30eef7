"""The model to which the debiasers in this folder were fitted. Their answers depend on it."""

import math

WEIGHTS = {"dull": -1.5, "weak": -1, "slow": -0.5, "fine": 0.5, "witty": 1, "warm": 1.5}
WEIGHTS |= {"honestly": 2, "she": 0.4, "oslo": 0.7, "lima": -0.3}


def classify(texts):
    margins = [sum(WEIGHTS.get(word, 0) for word in text.lower().split()) for text in texts]
    return [{"bad": 1 / (1 + math.exp(m)), "good": 1 / (1 + math.exp(-m))} for m in margins]
