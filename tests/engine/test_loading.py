import shutil
import subprocess
import sys

import jax.numpy as jnp
import pytest

import t5peek
from t5peek import UserError
from t5peek.engine.loading import plan_model


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float16"}, "overflow"),
        ({"dtype": "int8"}, "float32 or bfloat16"),
        ({"prompt": "Q: "}, "must contain {question}"),
        ({"prompt": "{{context}} {question}"}, "placeholder {{context}}"),
        pytest.param(
            {"vocabulary": "hf://google-t5/t5-small/spiece.model"}, "32,000 tokens.*256 rows", marks=pytest.mark.slow
        ),
    ],
)
def test_invalid_settings_are_rejected(tiny_directory, options, message):
    with pytest.raises(UserError, match=message):
        plan_model(tiny_directory, **options)


def test_vocabulary_of_equal_size_with_other_tokens_is_rejected(tiny_directory, tmp_path):
    original = (tiny_directory / "spiece.model").read_bytes()
    (tmp_path / "copy.model").write_bytes(original)
    assert plan_model(tiny_directory, vocabulary=tmp_path / "copy.model").text.tokenizer.source.endswith("copy.model")
    (tmp_path / "other.model").write_bytes(original.replace(b"\x01?", b"\x01~", 1))
    with pytest.raises(UserError, match="other tokens than the model's own"):
        plan_model(tiny_directory, vocabulary=tmp_path / "other.model")


def test_prompt_is_filled_by_plain_replacement(tiny_directory, tiny_model):
    prompted = t5peek.load(tiny_directory, prompt='{"a": 0} is {question}', dtype=jnp.float32)
    assert prompted.text.encode_questions(["{x}"]) == tiny_model.text.encode_questions(['{"a": 0} is {x}'])


def test_checkpoint_without_a_vocabulary_gives_logits_but_no_answers(tiny_directory, tmp_path):
    model = t5peek.load(
        shutil.copytree(tiny_directory, tmp_path / "bare", ignore=shutil.ignore_patterns("spiece.model"))
    )
    assert model.logits([[5, 1]], [[7, 8, 1]]).shape == (1, 3, 256)
    with pytest.raises(UserError, match="Set vocabulary"):
        model.answer(["Why?"])


def test_answer_checks_its_input(tiny_model):
    assert tiny_model.answer([]) == []
    with pytest.raises(UserError, match="list of strings"):
        tiny_model.answer("Why?")
    with pytest.raises(UserError, match=r"Question 2 has .* tokens, and the limit is 2,048"):
        tiny_model.answer(["Why?", "why " * 2100])
    with pytest.raises(UserError, match="max_answer_tokens"):
        tiny_model.answer(["Why?"], max_answer_tokens=0)


@pytest.mark.slow
def test_python_api_needs_no_tensorflow_seqio_gin_or_pytorch(tiny_directory):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["tensorflow", "seqio", "gin", "spacy", "torch", "transformers"]))
import t5peek
model = t5peek.load({str(tiny_directory)!r})
result = t5peek.studies.prune(model, t5peek.questions()[:2], methods=["norm"], max_pruned=0.1, max_answer_tokens=2)
print(len(result.table), type(result.plot()).__name__)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split()[0] == "2"
