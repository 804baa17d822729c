"""Commands and the Python API on a flat bucket, against an emulator on loopback."""

import json

import numpy as np
import pytest

import t5peek
from t5peek import answer, export, finetune, prune
from t5peek.common.storage import get_bucket_filesystem, make_path, upload_directory
from tests import tiny
from tests.commands import read_summary, run_command

pytestmark = pytest.mark.usefixtures("skip_figure_rendering")


@pytest.fixture(scope="module")
def macros(emulator, tiny_directory, tiny_model):
    root = make_path("gs://tests/inputs")
    upload_directory(tiny_directory, root / "model")
    examples = tiny.make_half_correct_questions(tiny_model, 8)
    rows = [{"question": example.question, "answer": example.answers} for example in examples]
    (root / "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"MODEL": root / "model", "TASK": root / "questions.jsonl", "MAX_ANSWER_TOKENS": 4}


def assert_no_repeated_uploads(emulator, bucket):
    counts = {name: count for name, count in emulator.items() if name.startswith(bucket.name)}
    assert counts and {name for name, count in counts.items() if count > 1} == set()


def assert_same_weights(actual, expected):
    for name, weight in expected.weights.items():
        np.testing.assert_array_equal(actual.weights[name], weight, err_msg=name)


def test_pruning_run_resumes_and_exports(macros, bucket, emulator, tmp_path, capsys):
    pruning_macros = macros | {"METHODS": "norm", "TARGET": "first", "ORDER": "least", "MAX_PRUNED": 0.1}
    assert run_command(prune, **pruning_macros, OUTPUT_DIR=bucket / "pruned") == 0
    assert run_command(prune, **pruning_macros, OUTPUT_DIR=tmp_path) == 0
    assert (bucket / "pruned/curve.csv").read_bytes() == (tmp_path / "curve.csv").read_bytes()
    for format in ("orbax", "huggingface"):
        export_macros = {"RUN": bucket / "pruned", "ROUND": 1, "FORMAT": format, "MAX_ANSWER_TOKENS": 4}
        assert run_command(export, **export_macros, OUTPUT_DIR=bucket / format) == 0
        assert run_command(export, **export_macros, OUTPUT_DIR=bucket / format) == 0
        assert "already finished" in capsys.readouterr().err
        assert [row["same"] for row in read_summary(bucket / format)["headline"]] == [100, 100]
    assert_no_repeated_uploads(emulator, bucket)

    for name in ("summary.json", "curve.csv"):
        (bucket / "pruned" / name).unlink()
    assert run_command(prune, **pruning_macros, OUTPUT_DIR=bucket / "pruned") == 0
    assert read_summary(bucket / "pruned")["steps_reused"] == 2
    assert (bucket / "pruned/curve.csv").read_bytes() == (tmp_path / "curve.csv").read_bytes()
    assert run_command(prune, **pruning_macros, STEP=0.05, OUTPUT_DIR=bucket / "pruned") == 2


def test_training_resumes_from_a_checkpoint(macros, bucket, emulator):
    training_macros = macros | {"TRAIN_STEPS": 2, "CHECKPOINT_EVERY": 1, "BATCH_SIZE": 3, "OUTPUT_DIR": bucket}
    assert run_command(finetune, **training_macros) == 0
    assert_no_repeated_uploads(emulator, bucket)
    expected = t5peek.load(str(bucket))
    (bucket / "checkpoints/step_2").rmtree()
    for name in ("summary.json", "steps/train-2.npz", "steps/examine-2.npz"):
        (bucket / name).unlink()
    assert run_command(finetune, **training_macros) == 0
    assert emulator[f"{bucket.name}/checkpoints/step_1/t5peek.json"] == 1
    assert_same_weights(t5peek.load(str(bucket)), expected)


@pytest.mark.parametrize("format", ["orbax", "huggingface"])
def test_python_saves_and_loads(tiny_model, bucket, format):
    t5peek.save(tiny_model, str(bucket), format=format)
    assert_same_weights(t5peek.load(str(bucket)), tiny_model)
    with pytest.raises(t5peek.UserError, match="not empty"):
        t5peek.save(tiny_model, str(bucket), format=format)


@pytest.mark.parametrize("content", [b"", b"a\r", b"a\r\n", b"\n", b"\r" * 6_000_000], ids=len)
def test_upload_keeps_every_byte(bucket, emulator, tmp_path, content):
    (tmp_path / "chunk").write_bytes(content)
    upload_directory(tmp_path, bucket)
    assert get_bucket_filesystem().cat_file(str(bucket / "chunk")) == content
    assert_no_repeated_uploads(emulator, bucket)


def test_prefix_with_other_objects_is_rejected(macros, bucket, capsys):
    (bucket / "metrics.csv").write_bytes(b"mine")
    assert run_command(answer, **macros, OUTPUT_DIR=bucket) == 2
    assert "such as metrics.csv" in capsys.readouterr().err
    assert [path.name for path in bucket.iterdir()] == ["metrics.csv"]


def test_missing_bucket_gives_one_message(macros, capsys):
    assert run_command(answer, **macros, OUTPUT_DIR="gs://absent/run") == 2
    assert capsys.readouterr().err.startswith("error: Cannot write to gs://absent/run")
