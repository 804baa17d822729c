import numpy as np
import pytest

from t5peek.engine.candidate_search import trie
from t5peek.engine.candidate_search.search import find_best_candidates
from t5peek.engine.candidate_search.trie import Candidates
from tests import reference_t5, tiny

PROMPTS = [example.inputs for example in tiny.make_examples(11, longest_input=12)]


@pytest.fixture(autouse=True)
def short_shortlist(monkeypatch):
    monkeypatch.setattr(trie, "COMMON_TOKEN_COUNT", 0)  # otherwise the shortlist is the entire tiny vocabulary


def draw_candidates(seed, is_cloze):
    """Draws from few tokens, so that many candidates share a prefix, are a prefix of another, or are equal."""
    generator = np.random.default_rng(seed)
    token_ids = [generator.integers(3, 9, generator.integers(1, 5)).tolist() for _ in range(14)]
    return Candidates(token_ids, [255], [254, 1]) if is_cloze else Candidates(token_ids, [], [1])


@pytest.mark.parametrize(
    ("seed", "is_cloze", "sizes"), [(0, True, {}), (1, False, {}), (2, True, {"batch_tokens": 32, "decode_rows": 1})]
)
def test_search_matches_scoring_every_candidate(tiny_model, seed, is_cloze, sizes):
    weights, mask, candidates = tiny.make_weights(), tiny.make_head_mask(seed), draw_candidates(seed, is_cloze)
    weights["output"][[*range(3, 9), 254]] *= 4  # so that long candidates can be the likeliest
    model = tiny.with_device_profile(tiny.with_weights(tiny_model, weights), **sizes)
    scores = [reference_t5.score_candidates(weights, mask.factors, p, candidates, tiny.CONFIG) for p in PROMPTS]
    expected = np.argmax(scores, axis=1).tolist()
    assert find_best_candidates(model, PROMPTS, candidates, mask=mask).tolist() == expected
    assert len(set(expected)) > 1


def test_restricted_search_matches_scoring_each_prompts_own_candidates(tiny_model):
    weights, candidates = tiny.make_weights(), draw_candidates(1, is_cloze=False)
    candidates = candidates._replace(token_ids=sorted(set(map(tuple, candidates.token_ids))))
    weights["output"][3:9] *= 4
    is_allowed = np.random.default_rng(0).random((len(PROMPTS), len(candidates.token_ids))) < 0.3
    is_allowed[:, -1] = True
    scores = np.array([reference_t5.score_candidates(weights, tiny.ONES, p, candidates, tiny.CONFIG) for p in PROMPTS])
    expected = np.where(is_allowed, scores, -np.inf).argmax(axis=1)
    actual = find_best_candidates(tiny.with_weights(tiny_model, weights), PROMPTS, candidates, is_allowed=is_allowed)
    assert actual.tolist() == expected.tolist() != scores.argmax(axis=1).tolist()
