import pytest

from tests import tiny


@pytest.fixture(scope="session")
def questions(tiny_model):
    """24 questions, of which the tiny model answers those with an even index correctly."""
    return tiny.make_half_correct_questions(tiny_model)
