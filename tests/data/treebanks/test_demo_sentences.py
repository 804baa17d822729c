import hashlib

import pytest

from t5peek import UserError
from t5peek.data import load_treebanks


@pytest.mark.parametrize(("grammar", "digest"), [("topical", "253b9877605e3618"), ("independent", "c9ec8cd7cc977869")])
def test_sentences_match_stored_runs(grammar, digest):
    (treebank,) = load_treebanks(grammar=grammar)
    content = repr([(sentence.words, sentence.labels) for sentence in treebank.sentences])
    assert hashlib.sha256(content.encode()).hexdigest().startswith(digest)


def test_unknown_grammar_raises_user_error():
    with pytest.raises(UserError, match="grammar must be one of topical, independent, not 'free'"):
        load_treebanks(grammar="free")
