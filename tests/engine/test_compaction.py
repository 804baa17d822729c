import dataclasses
import json

import numpy as np
import pytest

import t5peek
from t5peek import UserError, studies
from t5peek.checkpoints import open_checkpoint
from tests import tiny

IDS = np.random.default_rng(0).integers(2, 256, (3, 12))
QUESTIONS = [example.question for example in t5peek.questions(limit=6)]


@pytest.fixture(scope="module")
def masks():
    """With empty layers, and without the first layer's first head, whose row of the position table all layers share."""
    heads, neurons = tiny.make_head_mask(), tiny.make_neuron_mask()
    heads.encoder[0, 0] = heads.decoder[1] = heads.cross[0] = neurons.decoder_ff[2] = 0
    return heads, neurons


@pytest.fixture(scope="module")
def compact_model(tiny_model, masks):
    return t5peek.compact(t5peek.compact(tiny_model, masks[0]), masks[1])


@pytest.fixture(scope="module")
def mask_options(masks):
    return {"mask": masks[0], "interventions": masks[1].to_interventions(tiny.CONFIG)}


@pytest.mark.parametrize("model_format", ["orbax", "huggingface"])
def test_saved_compact_model_equals_masked_model(tiny_model, compact_model, mask_options, tmp_path, model_format):
    t5peek.save(compact_model, tmp_path, format=model_format)
    loaded = t5peek.load(tmp_path)
    np.testing.assert_allclose(loaded.logits(IDS, IDS), tiny_model.logits(IDS, IDS, **mask_options), atol=1e-4)
    assert loaded.answer(QUESTIONS, max_answer_tokens=4) == tiny_model.answer(
        QUESTIONS, max_answer_tokens=4, **mask_options
    )
    stored_count = sum(np.prod(tensor.shape) for tensor in open_checkpoint(tmp_path).tensors.values())
    assert stored_count == (compact_model if model_format == "orbax" else tiny_model).parameters
    with pytest.raises(UserError, match="not empty"):
        t5peek.save(compact_model, tmp_path)


def test_units_keep_their_indices_in_scores_masks_and_noise(tiny_model, masks):
    compact_model, questions = t5peek.compact(tiny_model, masks[0]), tiny.to_questions(tiny.make_examples(3))
    methods = ["attn", "grad_avg", "norm"]
    actual = studies.importance(compact_model, questions, methods=methods).table["score"]
    expected = studies.importance(tiny_model, questions, methods=methods, mask=masks[0]).table["score"]
    is_active = np.tile(np.concatenate(list(masks[0].factors.values())).ravel() > 0, 3)
    np.testing.assert_allclose(actual, expected.where(is_active), rtol=1e-3, atol=1e-6)

    other_mask, noise = tiny.make_head_mask(seed=1), [t5peek.Noise.at(t5peek.Site("encoder", 1, "q"), sigma=1)]
    product = masks[0] * other_mask
    np.testing.assert_allclose(
        compact_model.logits(IDS, IDS, mask=other_mask, interventions=noise),
        tiny_model.logits(IDS, IDS, mask=product, interventions=noise),
        atol=1e-4,
    )
    result = studies.prune(
        compact_model, questions, methods=["norm"], sorting="global", step=0.25, max_pruned=0.25, max_answer_tokens=2
    )
    pruned_count = int((~is_active[:64]).sum())
    assert result.table["pruned"].tolist() == [pruned_count, pruned_count + 16]
    np.testing.assert_array_equal(result.heads["pruned_round"].fillna(9) == 0, ~is_active[:64])


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant",
    [{}, {"gated": False, "activation": "relu", "tied_output": True, "scaled_output": True}, {"scaled_output": True}],
)
def test_transformers_reads_the_export(tiny_model, masks, tmp_path, variant):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = dataclasses.replace(tiny.CONFIG, **variant)
    compact_model = t5peek.compact(tiny.with_weights(tiny_model, tiny.make_weights(config), config), *masks)
    t5peek.save(compact_model, tmp_path, format="huggingface")
    reference = transformers.T5ForConditionalGeneration.from_pretrained(tmp_path).eval()
    with torch.no_grad():
        logits = reference(input_ids=torch.tensor(IDS), labels=torch.tensor(IDS)).logits
    np.testing.assert_allclose(logits, compact_model.logits(IDS, IDS), atol=1e-4)
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path)(QUESTIONS[0], return_tensors="pt").input_ids
    assert ids.tolist() == compact_model.text.encode(QUESTIONS[:1]) and ids[0, -1] == tiny.EOS_ID
    # transformers sizes its cache by the encoder's depth, and this decoder is deeper.
    answer = compact_model.text.tokenizer.decode(reference.generate(ids, max_new_tokens=4, use_cache=False)[0, 1:])
    assert [answer] == compact_model.answer(QUESTIONS[:1], max_answer_tokens=4)


@pytest.mark.parametrize("model_format", ["orbax", "huggingface"])
def test_prompt_and_training_splits_are_saved(tiny_model, tmp_path, model_format):
    text = dataclasses.replace(tiny_model.text, prompt="Q: {question}")
    t5peek.save(
        dataclasses.replace(tiny_model, text=text, trained_on=[("web_questions", "train")]),
        tmp_path,
        format=model_format,
    )
    loaded = t5peek.load(tmp_path)
    assert (loaded.text.prompt, loaded.trained_on) == ("Q: {question}", (("web_questions", "train"),))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: content | {"format_version": 2}, "format version 2"),
        (lambda content: content | {"kept": {}}, "misshapen"),
        (lambda content: content | {"kept": {"encoder/0/self_attention": [3, 1]}}, "out of order"),
        (lambda content: content | {"config": {}}, "damaged"),
    ],
)
def test_corrupt_description_is_rejected(compact_model, tmp_path, corrupt, message):
    t5peek.save(compact_model, tmp_path)
    path = tmp_path / "t5peek.json"
    path.write_text(json.dumps(corrupt(json.loads(path.read_text()))))
    with pytest.raises(UserError, match=message):
        t5peek.load(tmp_path)


def test_fractional_mask_is_rejected(tiny_model):
    mask = t5peek.HeadMask.ones(tiny.CONFIG)
    mask.cross[1, 1] = 0.5
    with pytest.raises(UserError, match="0s and 1s"):
        t5peek.compact(tiny_model, mask)
