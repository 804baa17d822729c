import functools
import itertools

import numpy as np
import pytest
from scipy import special

from t5peek.engine.candidate_search.trie import Candidates
from t5peek.engine.training import Trainer
from t5peek.studies.finetuning.consistency_loss import Paraphrases, build_consistency_losses
from tests import reference_t5, tiny

WEIGHT = 0.7


def compute_reference_loss(weights, facts):
    consistency_loss = denoising_loss = token_count = 0
    for fact in facts:
        scores = [
            np.asarray(reference_t5.score_candidates(weights, tiny.ONES, prompt, candidates, tiny.CONFIG))
            for prompt, candidates in zip(*fact, strict=True)
        ]
        for log_p, log_q in itertools.combinations(map(special.log_softmax, scores), 2):
            consistency_loss += ((np.exp(log_p) - np.exp(log_q)) * (log_p - log_q)).sum()
        denoising_loss -= sum(log_probs[0] for log_probs in scores)
        token_count += sum(len(prefix_ids) + len(token_ids[0]) + 1 for token_ids, prefix_ids, _ in fact.candidates)
    return WEIGHT * consistency_loss / len(facts) + denoising_loss / token_count


def test_loss_and_gradient_follow_the_formula(tiny_model):
    prompts = [example.inputs for example in tiny.make_examples(5, longest_input=12)]
    token_ids = [[5], [6, 7], [8]]
    cloze = Candidates(token_ids, [255], [254, 1])
    facts = [
        Paraphrases(prompts[:3], [cloze, cloze, Candidates(token_ids, [], [1])]),
        Paraphrases(prompts[3:], [cloze._replace(token_ids=token_ids[1:])] * 2),
    ]
    objective = functools.partial(build_consistency_losses, weight=WEIGHT)
    trainer = Trainer(tiny_model, learning_rate=0, dropout=0, seed=0, objective=objective)
    loss, gradients = trainer.compute_loss_and_gradients(facts)
    weights = {name: value.astype(np.float64) for name, value in tiny.make_weights().items()}
    assert loss == pytest.approx(compute_reference_loss(weights, facts), rel=1e-4)

    direction = tiny.make_weights(seed=1)
    forward, backward = (
        compute_reference_loss({name: weights[name] + step * direction[name] for name in weights}, facts)
        for step in (1e-6, -1e-6)
    )
    slope = sum(np.vdot(gradients[name], direction[name]) for name in weights)
    assert slope == pytest.approx((forward - backward) / 2e-6, rel=2e-3)
