import shutil

import jax
import numpy as np
import pandas as pd
import pytest

import t5peek
from t5peek import UserError, studies
from t5peek.common.step_cache import StepCache
from t5peek.evaluation.examples import tokenize_questions
from t5peek.studies.finetuning.plots import plot_gradient_history, plot_training_curves
from tests import tiny
from tests.commands import flip_bit


class InterruptibleStepCache(StepCache):
    """Raises `KeyboardInterrupt` after computing `interrupted_step`, and before storing it."""

    def __init__(self, steps=(), interrupted_step=None):
        self.steps = dict(steps)
        self._interrupted_step = interrupted_step

    def get_or_compute(self, name, compute, *, phase):
        if name not in self.steps:
            arrays = compute()
            if name == self._interrupted_step:
                raise KeyboardInterrupt
            self.steps[name] = arrays
        return self.steps[name]


def test_training_learns_and_resumes_exactly(tiny_model, tmp_path):
    questions = [(f"What is {word}?", "Paris") for word in ("it", "this", "that", "here", "there", "where", "so", "on")]
    options = {"train_steps": 30, "checkpoint_every": 10, "batch_size": 3, "learning_rate": 0.05, "prefix": "ask:"}
    directory = tmp_path / "interrupted"

    def train(step_cache, checkpoints=directory):
        return studies.finetune(
            tiny_model, questions, checkpoints=checkpoints, step_cache=step_cache, max_answer_tokens=8, **options
        )

    expected = train(None, tmp_path / "uninterrupted")
    assert expected.table["exact_match"].iloc[[0, -1]].tolist() == [0, 100]
    step_cache = InterruptibleStepCache(interrupted_step="train-30")
    with pytest.raises(KeyboardInterrupt):
        train(step_cache)
    resumed = train(InterruptibleStepCache(step_cache.steps))
    shutil.rmtree(directory / "step_20")
    retrained = train(InterruptibleStepCache(step_cache.steps))
    flip_bit(directory / "step_30/state")
    with pytest.raises(UserError, match="damaged"):
        t5peek.load(directory)
    repaired = train(InterruptibleStepCache(step_cache.steps))
    loaded = t5peek.load(directory)
    for result in (resumed, retrained, repaired):
        pd.testing.assert_frame_equal(result.losses, expected.losses, check_exact=True)
        pd.testing.assert_frame_equal(result.table, expected.table, check_exact=True)
    for model in (resumed.model, loaded):
        jax.tree.map(np.testing.assert_array_equal, dict(model.weights), dict(expected.model.weights))

    assert loaded.text.fill_prompt("Why?") == "ask: Why?"
    examples = tiny.make_examples(3)
    task_examples = tokenize_questions(loaded, t5peek.questions(tiny.to_questions(examples)), needs_answers=True)
    assert task_examples[0].inputs == loaded.text.encode(["ask:"])[0][:-1] + examples[0].inputs
    np.testing.assert_array_equal(tiny_model.weights["embedding"], tiny.make_weights()["embedding"])
    with pytest.raises(UserError, match="not empty"):
        train(None)


@pytest.mark.parametrize("objective", ["span_corruption", pytest.param("salient_span_masking", marks=pytest.mark.slow)])
def test_denoising_lowers_its_loss(tiny_model, objective, request):
    pipeline = request.getfixturevalue("pipeline") if objective == "salient_span_masking" else None
    options = {"objective": objective, "spacy": pipeline, "train_steps": 12, "batch_size": 3, "learning_rate": 0.05}
    corpus = ["Paris is in France.", "Rome is in Italy. It is old."]
    questions = [("Why?", "no")]
    result = studies.finetune(tiny_model, questions, corpus=corpus, sequence_length=12, max_answer_tokens=8, **options)
    assert result.losses["loss"].tail(3).mean() < 0.75 * result.losses["loss"].head(3).mean()
    with pytest.raises(UserError, match="Set corpus, and leave train_questions unset"):
        studies.finetune(tiny_model, questions, **options)


def test_gradient_steps_after_the_last_step_are_rejected(tiny_model):
    with pytest.raises(UserError, match=r"gradient_steps must be from 0 to train_steps=2, not \[3\]"):
        studies.finetune(tiny_model, [("Why?", "no")], train_steps=2, gradient_steps=[3])


def add_intervals(table, *columns):
    return table.assign(**{f"{column}_{side}": table[column] for column in columns for side in ("low", "high")})


def test_training_plot_shows_losses_with_moving_average_and_evaluations():
    losses = pd.DataFrame({"step": range(1, 61), "loss": [3.0, 0.0, 0.0] * 20})
    evaluations = pd.DataFrame({"step": [0, 60], "exact_match": [10, 30], "target_log_prob": [-4, -2]})
    panels = plot_training_curves(losses, add_intervals(evaluations, "exact_match", "target_log_prob")).panels
    np.testing.assert_array_equal(panels["loss"].lines[0].get_xydata(), losses)
    np.testing.assert_allclose(panels["loss"].lines[1].get_ydata()[1:-1], 1)
    for column in ("exact_match", "target_log_prob"):
        np.testing.assert_array_equal(panels[column].lines[0].get_xydata(), evaluations[["step", column]])


def test_gradient_history_has_a_line_for_each_measure_and_matrix():
    index = pd.MultiIndex.from_product(
        [[0, 5], ["gradient", "scaled"], ["q", "k"]], names=["step", "measure", "matrix"]
    )
    means = add_intervals(index.to_frame(index=False).assign(mean=range(1, 9)), "mean")
    actual = {
        (measure, line.get_label()): line.get_xydata().tolist()
        for measure, axes in plot_gradient_history(means).panels.items()
        for line in axes.lines
    }
    assert actual == {
        ("gradient", "q"): [[0, 1], [5, 5]],
        ("gradient", "k"): [[0, 2], [5, 6]],
        ("scaled", "q"): [[0, 3], [5, 7]],
        ("scaled", "k"): [[0, 4], [5, 8]],
    }
