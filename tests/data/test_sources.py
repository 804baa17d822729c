import dataclasses
import subprocess
import sys
from collections import Counter

import numpy as np
import pandas as pd
import pytest

from t5peek.common.errors import UserError
from t5peek.data import DEMO_TASK, Example, Questions, load_questions
from t5peek.data.questions.metrics import normalize_squad, normalize_triviaqa


def test_every_item_type_gives_same_example():
    expected = Example("Who?", ("Ann", "1972"), "Ann")
    items = [("Who?", ["Ann", 1972]), {"Question": "Who?", "answers": np.array(["Ann", "1972"])}, expected]
    assert list(load_questions(items)) == [expected] * 3
    assert list(load_questions(["Who?"])) == [Example("Who?", (), "")]
    assert list(load_questions([{"question": "Who?", "target": "Ann"}])) == [Example("Who?", ("Ann",), "Ann")]
    frame = pd.DataFrame({"question": ["Who?", "Why?"], "answer": ["Ann", "So"], "answer 2": ["1972", None]})
    assert list(load_questions(frame)) == [expected, Example("Why?", ("So",), "So")]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ([], {}, "no questions"),
        (["Who?", 3], {}, "item 2 of the list"),
        ([("Who?", "Ann"), "Why?"], {}, "item 2 of the list: 'Why.' has no answer"),
        ({"question": "Who?"}, {}, "from a dict"),
        (None, {"limit": 0}, "limit must be"),
        (None, {"limit": "5"}, "limit must be"),
        (None, {"split": "train"}, "no split 'train'"),
        (None, {"normalization": "nq"}, "one of squad, triviaqa"),
    ],
)
def test_invalid_input_raises_user_error(source, options, message):
    with pytest.raises(UserError, match=message):
        load_questions(source, **options)


def test_slices_keep_the_name_and_normalization():
    questions = load_questions(normalization="triviaqa")
    subset = questions[5:9]
    assert isinstance(subset, Questions)
    assert (subset.name, subset.normalize, list(subset)) == (DEMO_TASK, normalize_triviaqa, list(questions)[5:9])
    assert load_questions(questions, limit=3) == questions[:3]
    assert subset.compute_task_metrics(["x"] * 4, [0.0] * 4) == {}


def test_digest_depends_only_on_content():
    example = Example("Who?", ("Ann",), "Ann", origin="a.csv, line 2")
    assert load_questions([example]).digest == load_questions([dataclasses.replace(example, origin="elsewhere")]).digest

    demo = load_questions()
    assert demo.digest == load_questions(list(demo)).digest
    assert len({demo.digest, demo[::-1].digest, demo[1:].digest}) == 3
    changes = [{}, {"target": "Bo"}, {"type": "PERSON"}, {"input_ids": (5, 1)}]
    assert len({load_questions([dataclasses.replace(example, **change)]).digest for change in changes}) == 4


def test_built_in_questions():
    demo = load_questions()
    assert demo == load_questions(DEMO_TASK)
    assert len({normalize_squad(example.question) for example in demo}) == len(demo) >= 400
    assert all(example.question.endswith("?") and example.target == example.answers[0] for example in demo)
    types = Counter(example.type for example in demo)
    assert all(types[name] >= 25 for name in ("GPE", "PERSON", "DATE", "CARDINAL", "ORG", "WORK_OF_ART"))
    assert len({example.type for example in demo[:20]}) >= 6


@pytest.mark.slow
def test_subprocess_without_seqio_gives_same_digest():
    script = (
        "import sys; sys.modules.update(tensorflow=None, seqio=None, gin=None);"
        "from t5peek.data import load_questions; print(load_questions().digest)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == load_questions().digest


def test_origins_fall_back_to_question_number():
    questions = load_questions([Example("Who?", origin="a.csv, line 2"), Example("Why?")])
    assert questions.origins == ["a.csv, line 2", "question 2"]


def test_source_indices_survive_repeated_selection():
    assert load_questions()[5:9].select([3, 0]).source_indices == (8, 5)


def test_built_in_digest_matches_stored_runs():
    assert load_questions().digest.startswith("7643aa83a30fcbce")
