"""Real models against transformers (tools/make_references.py), and the reference checkpoints against T5X."""

from pathlib import Path

import jax
import numpy as np
import pytest

import t5peek
from t5peek.data import Example
from t5peek.engine.batching import TokenizedExample
from t5peek.nn.sublayers import HEADS

ATTENTION_TYPES = [sublayer.name for sublayer in HEADS.sublayers]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["google-t5/t5-small", "google/flan-t5-small"])
def real_model(request):
    return t5peek.load(request.param), np.load(Path(__file__).parent / "references" / f"{Path(request.param).name}.npz")


def build_mask(case, expected):
    return t5peek.HeadMask(**{name: expected[f"mask_{name}"] for name in ATTENTION_TYPES}) if case == "masked" else None


def remove_padding(rows):
    return [tuple(row[row > 0].tolist()) for row in rows]


@pytest.mark.parametrize("case", ["whole", "masked"], ids=["unpruned", "masked"])  # prefixes of the stored keys
class TestAgainstTransformers:
    def test_logits(self, real_model, case):
        model, expected = real_model
        inputs, targets = expected["inputs"], expected["targets"]
        assert inputs.shape[1] > 128 and targets.shape[1] > 20
        logits = np.asarray(model.logits(inputs, targets, mask=build_mask(case, expected)))[targets > 0]
        np.testing.assert_allclose(logits[:, expected["kept_logits"]], expected[f"{case}_logits"], atol=1e-3, rtol=0)
        np.testing.assert_allclose(jax.nn.logsumexp(logits, axis=-1), expected[f"{case}_logsumexp"], atol=1e-3, rtol=0)

    def test_greedy_answers(self, real_model, case):
        model, expected = real_model
        examples = [TokenizedExample(ids) for ids in remove_padding(expected["inputs"])]
        answers = model.run(examples, mask=build_mask(case, expected), max_answer_tokens=32).answers
        assert remove_padding(answers) == remove_padding(expected[f"{case}_answers"])

    def test_importance(self, real_model, case):
        model, expected = real_model
        pairs = zip(remove_padding(expected["inputs"]), remove_padding(expected["targets"]), strict=True)
        examples = [Example("?", ("!",), "!", input_ids=inputs, target_ids=target) for inputs, target in pairs]
        methods = ["attn", "grad_avg", "norm"]
        table = t5peek.studies.importance(model, examples, methods=methods, mask=build_mask(case, expected)).table
        for method, rows in table.groupby("method"):
            np.testing.assert_allclose(rows["score"], expected[f"{case}_{method}"].ravel(), rtol=1e-3, err_msg=method)


def test_bfloat16_stays_near_float32(real_model):
    model, expected = real_model
    name = "google-t5/t5-small" if model.config.tied_output else "google/flan-t5-small"
    bfloat16_model = t5peek.load(name, dtype="bfloat16")
    examples = [
        TokenizedExample(*pair)
        for pair in zip(*map(remove_padding, (expected["inputs"][:4], expected["targets"][:4])), strict=True)
    ]
    exact, rounded = (variant.run(examples).log_probs for variant in (model, bfloat16_model))
    assert not np.array_equal(exact, rounded)
    np.testing.assert_allclose(rounded, exact, rtol=0.03)


@pytest.mark.parametrize(
    "name", ["mtf_v1_0", "mtf_v1_1", "t5x_orbax", "t5x_orbax_ocdbt", "t5x_scan", "t5x_v1_0", "t5x_v1_1"]
)
def test_against_t5x(shared, name):
    model = t5peek.load(shared / "checkpoints" / name)
    expected = np.load(shared / "checkpoints" / name / "expected.npz")
    inputs, targets = expected["encoder_input_tokens"], expected["decoder_target_tokens"]
    is_token = targets > 0

    def assert_close(values, key, where=...):
        np.testing.assert_allclose(np.asarray(values)[where], expected[key][where], atol=1e-4, rtol=0, err_msg=key)

    assert_close(model.logits(inputs, targets), "logits", is_token)
    mask = t5peek.HeadMask(**{kind: expected[f"head_mask_{kind}"] for kind in ATTENTION_TYPES})
    assert_close(model.logits(inputs, targets, mask=mask), "masked_logits", is_token)

    def compute_loss(mask):
        log_probs = jax.nn.log_softmax(model.logits(inputs, targets, mask=mask))
        return -(log_probs * (jax.nn.one_hot(targets, model.config.vocab_size) * is_token[..., None])).sum()

    gradient = jax.grad(compute_loss)(t5peek.HeadMask.ones(model.config))
    for kind in ATTENTION_TYPES:
        assert_close(getattr(gradient, kind), f"head_grad_{kind}")
