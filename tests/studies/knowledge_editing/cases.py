"""Edits that the tiny model can be taught. The first and the last have the same subject."""

import numpy as np

from tests import reference_t5, tiny

EDITS = [
    ("What is the capital of Japan?", "Japan", "Europe"),
    ("What is the capital of Russia?", "Russia", "Africa"),
    ("Japan is in which continent?", "Japan", "World"),
]
QUESTIONS = [question for question, *_ in EDITS]


def get_weights(model):
    """Returns the weights of `model` as the NumPy reference takes them. Padded neurons are zeros."""
    return {name: np.array(weight) for name, weight in model.weights.items()}


def decode_with_reference(model, questions):
    """Returns the answers of `model` to `questions`, which the NumPy reference decodes."""
    weights = get_weights(model)
    return model.text.decode(
        reference_t5.decode_greedily(weights, tiny.ONES, inputs, model.config, 4)
        for inputs in model.text.encode(questions)
    )
