"""The inputs of studies: questions, relations, treebanks and corpora. Importing this does not import seqio."""

from t5peek.common.constants import DEMO_TASK
from t5peek.data.questions.examples import Example, Questions
from t5peek.data.relations import Fact, Relation, load_relations
from t5peek.data.sources import QuestionSource, load_questions
from t5peek.data.treebanks.loading import load_treebanks
from t5peek.data.treebanks.sentences import Sentence, Treebank

__all__ = [
    "DEMO_TASK",
    "Example",
    "Fact",
    "QuestionSource",
    "Questions",
    "Relation",
    "Sentence",
    "Treebank",
    "load_questions",
    "load_relations",
    "load_treebanks",
]
