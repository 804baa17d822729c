"""Tiny models with random weights, which still give varied answers of varied lengths."""

import dataclasses
import io
from pathlib import Path

import numpy as np
import sentencepiece

import t5peek
from t5peek.data import Example
from t5peek.engine.batching import TokenizedExample
from t5peek.engine.sharding import replicate
from t5peek.nn.config import T5Config
from t5peek.nn.parameters import get_parameter_shapes
from t5peek.tokenization.tokenizer import T5_SPECIAL_IDS
from tests.checkpoints.writers import write_hugging_face, write_hugging_face_config

EOS_ID = T5_SPECIAL_IDS.eos
REPOSITORY = Path(__file__).resolve().parents[1]
CONFIG = T5Config(
    vocab_size=256,
    d_model=24,
    d_kv=4,
    d_ff=40,
    num_heads=8,
    encoder_layers=2,
    decoder_layers=3,
    activation="gelu",
    gated=True,
    tied_output=False,
    scaled_output=False,
)

ONES = vars(t5peek.HeadMask.ones(CONFIG))


def make_weights(config=CONFIG, seed=0):
    rng = np.random.default_rng(seed)
    weights = {}
    for name, shape in get_parameter_shapes(config).items():
        value = rng.normal(size=shape)
        if name.endswith("norm"):
            value = 1 + 0.2 * value
        elif name != "embedding" and not name.endswith("position_bias"):
            value /= np.sqrt(np.prod(shape[1:]) if name.endswith("/o") else shape[-1])
        weights[name] = value.astype(np.float32)
    if "output" in weights:
        weights["output"][EOS_ID] *= 2.5  # so that most answers end before the limit
    return weights


def write_model_directory(directory):
    write_hugging_face(directory, CONFIG, make_weights())
    # seqio decodes sentinels as text, so that every random answer has some.
    write_hugging_face_config(directory, CONFIG, t5peek={"tokenization": "seqio"})
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(f"{example.question} {example.target}" for example in t5peek.questions()),
        model_writer=model,
        vocab_size=CONFIG.vocab_size - 100,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
        num_threads=1,
        minloglevel=2,
    )
    (directory / "spiece.model").write_bytes(model.getvalue())
    return directory


def make_examples(count, seed=0, longest_input=14, longest_target=7):
    rng = np.random.default_rng(seed)

    def draw_ids(longest):
        return [*rng.integers(3, CONFIG.vocab_size, rng.integers(1, longest)).tolist(), EOS_ID]

    return [TokenizedExample(draw_ids(longest_input), draw_ids(longest_target)) for _ in range(count)]


def make_head_mask(seed=0, config=CONFIG):
    rng = np.random.default_rng(seed)
    ones = vars(t5peek.HeadMask.ones(config))
    return t5peek.HeadMask(**{name: value * (rng.random(value.shape) > 0.3) for name, value in ones.items()})


def with_device_profile(model, **sizes):
    """The model as it would run on a device of other sizes."""
    device = dataclasses.replace(model.memory_planner.device, **sizes)
    return dataclasses.replace(model, memory_planner=dataclasses.replace(model.memory_planner, device=device))


def with_weights(model, weights, config=CONFIG):
    memory_planner = dataclasses.replace(model.memory_planner, config=config)
    return dataclasses.replace(model, weights=replicate(weights, model.mesh), memory_planner=memory_planner)


def make_rescaled_weights(factor):
    """The same function, with every W_q that many times larger and every W_k that many times smaller."""
    factors = {"q": factor, "k": 1 / factor}
    return {name: value * np.float32(factors.get(name.rpartition("/")[2], 1)) for name, value in make_weights().items()}


def make_neuron_mask(seed=0):
    rng = np.random.default_rng(seed)
    ones = vars(t5peek.NeuronMask.ones(CONFIG))
    return t5peek.NeuronMask(**{name: value * (rng.random(value.shape) > 0.3) for name, value in ones.items()})


def to_questions(tokenized):
    return [
        Example(f"question {index}", ("answer",), "answer", input_ids=tuple(inputs), target_ids=tuple(target))
        for index, (inputs, target) in enumerate(tokenized)
    ]


def make_half_correct_questions(model, count=24):
    """Short questions, of which the model answers every second one correctly."""
    texts = [example.question for example in t5peek.questions() if len(example.question) < 34]
    pairs = [pair for pair in zip(texts, model.answer(texts, max_answer_tokens=4), strict=True) if pair[1].strip()]
    return t5peek.questions([(q, "wrong" if index % 2 else own) for index, (q, own) in enumerate(pairs[:count])])
