"""Models as transformers and peft save them: the reported cases, and the commands with each kind of tokenizer."""

import dataclasses
import importlib
import json

import numpy as np
import pytest

import t5peek
from t5peek.engine.batching import TokenizedExample
from tests import tiny
from tests.checkpoints import writers
from tests.commands import run_command
from tests.tokenization.tokenizer_files import write_byte_level_bpe, write_bytes, write_json, write_sentencepiece

pytestmark = pytest.mark.usefixtures("skip_figure_rendering")

SLOW_CASES = ["special_text", "added_tokens", "lora_beside_base", "tokenizer_json_only", "gelu_is_gated"]
FAST_CASES = ["head_differs_late", "no_sentinels", "padded_embedding", "only_lm_head"]


@pytest.mark.parametrize("name", [*FAST_CASES, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_CASES)])
def test_case_gives_the_values_of_transformers(name, shared):
    expected = json.loads((shared / "cases" / name / "right.json").read_text())
    rows = expected["rows"]
    model = t5peek.load(expected.get("model", shared / "cases" / name / "model"))
    questions = [row["question"] for row in rows]
    examples = [TokenizedExample(row["inputs"], row["targets"]) for row in rows]
    assert [TokenizedExample(*model.text.encode([row["question"], row["answer"]])) for row in rows] == examples
    np.testing.assert_allclose(model.run(examples).log_probs, [row["log_prob"] for row in rows], atol=1e-3)
    max_tokens = 12 if name == "special_text" else 32
    assert model.answer(questions, max_answer_tokens=max_tokens) == [row["prediction"] for row in rows]


def test_export_of_a_seqio_model_keeps_its_token_ids(tiny_model, tmp_path):
    t5peek.save(tiny_model, tmp_path, format="huggingface")
    assert t5peek.load(tmp_path).text.encode(["<extra_id_0>?"]) == tiny_model.text.encode(["<extra_id_0>?"])


def write_model(directory, write_tokenizer):
    """Writes a random model whose start and end ids are not T5's, and questions that it half answers correctly."""
    config = dataclasses.replace(tiny.CONFIG, vocab_size=384)
    weights = tiny.make_weights(config)
    weights["output"][[*range(3, 40), *range(125, 384)]] = 0  # the remaining tokens decode to text in every tokenizer
    writers.write_hugging_face(directory, config, weights)
    write_json(directory / "generation_config.json", {"eos_token_id": [2, 41], "decoder_start_token_id": 4})
    write_tokenizer(directory)
    questions = tiny.make_half_correct_questions(t5peek.load(directory), count=8)
    rows = [{"question": row.question, "answer": row.target, "subject": row.question.split()[0]} for row in questions]
    write_json(directory / "questions.json", rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    "write_tokenizer",
    [write_bytes, write_byte_level_bpe, lambda directory: write_sentencepiece(directory, {"extra_ids": 0})],
    ids=["bytes", "byte_level_bpe", "no_sentinels"],
)
def test_commands_run_with_each_kind_of_tokenizer(write_tokenizer, tmp_path, capsys):
    write_model(tmp_path / "model", write_tokenizer)
    has_sentinels = bool(t5peek.load(tmp_path / "model").text.tokenizer.sentinel_ids)

    def run(name, **macros):
        module = importlib.import_module(f"t5peek.{name}")
        return run_command(module, MODEL=tmp_path / "model", OUTPUT_DIR=tmp_path / name, **macros)

    task = {"TASK": tmp_path / "model/questions.json", "MAX_ANSWER_TOKENS": 4}
    assert run("prune", METHODS="norm", STEP=0.5, **task) == 0
    assert run("export", RUN=tmp_path / "prune", ROUND=0, FORMAT="huggingface", **task) == 0
    assert json.loads((tmp_path / "export/summary.json").read_text())["model_written"]
    assert run("consistency", RELATIONS="continent", LIMIT=2) == (0 if has_sentinels else 2)
    assert has_sentinels or "needs the sentinel <extra_id_0>" in capsys.readouterr().err
