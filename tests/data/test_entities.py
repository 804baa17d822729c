import pytest

from t5peek import UserError
from t5peek.data import entities, load_questions


def test_subject_without_pipeline_is_longest_capitalized_name(monkeypatch):
    monkeypatch.setattr(entities, "DEFAULT_PIPELINE", "xx_absent_sm")
    questions = ["Where in Paris was Marie Curie's lab?", "Who founded St. Petersburg?", "What is it?"]
    assert entities.find_subjects(questions) == ["Marie Curie", "St. Petersburg", None]


@pytest.mark.slow
def test_pipeline_finds_types_subjects_and_salient_spans(pipeline):
    questions = entities.assign_types(load_questions([("Where?", "france"), ("When?", "1972")]), pipeline)
    assert [example.type for example in questions] == ["GPE", "DATE"]
    assert entities.find_subjects(["Where was Marie Curie born in 1867?"], pipeline) == ["Marie Curie"]
    passages = ["It was cold. She left France with three cats."]
    assert entities.find_salient_sentences(passages, pipeline) == [("She left France with three cats.", [(9, 15)])]
    assert entities.digest_pipeline(pipeline)


@pytest.mark.slow
def test_subjects_are_names_in_any_letter_case(pipeline):
    questions = ["Where was Marie Curie born in 1867?", "what is the capital of france?", "Why is it so?"]
    assert entities.find_subjects(questions, pipeline) == ["Marie Curie", "france", None]


@pytest.mark.slow
def test_missing_pipeline_error_has_the_install_command(tmp_path):
    for pipeline, package in (("xx_missing_sm", "xx_missing_sm"), (tmp_path, "en_core_web_sm")):
        with pytest.raises(UserError, match=f"python -m spacy download {package}"):
            entities.find_subjects(["Who?"], pipeline)
