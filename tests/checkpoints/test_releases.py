import runpy
from pathlib import Path

import pytest

from t5peek.checkpoints import find_release

BUCKET = "gs://t5-data/pretrained_models/cbqa/"
PRESETS = sorted((Path(__file__).parents[2] / "gin" / "models").glob("*.gin"))


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("google/t5-large-ssm-nq", "google/t5-large-ssm-nq"),
        ("google/t5-xxl-ssm-tqao@main", "google/t5-xxl-ssm-tqao"),
        ("/models/t5-large-ssm-nqo/pytorch_model.bin", "google/t5-large-ssm-nqo"),
        (f"/cache/models--google--t5-3b-ssm-nq/snapshots/{'0' * 40}", "google/t5-3b-ssm-nq"),
        (f"/cache/models--google--t5-3b-ssm-nq/snapshots/{'0' * 40}/pytorch_model.bin", "google/t5-3b-ssm-nq"),
        (f"{BUCKET}11b_ssm_wq/", f"{BUCKET}11b_ssm_wq"),
        (f"{BUCKET}t5.1.1.xxl_ssm_nq/model.ckpt-1110000", f"{BUCKET}t5.1.1.xxl_ssm_nq"),
        ("/copies/small_ssm_nq/model.ckpt-1110000.index", f"{BUCKET}small_ssm_nq"),
        ("google/flan-t5-base", None),
        ("google/t5-large-ssm-nq-finetuned", None),
        ("/models/11b_ssm_nq/my_run", None),
    ],
)
def test_release_is_identified_by_name(source, name):
    release = find_release(source)
    assert (release and release.name) == name


def test_release_records_its_training_data():
    assert find_release("google/t5-large-ssm").trained_on == ()
    assert find_release("google/t5-large-ssm").prompt == "{question}"
    assert find_release("google/t5-large-ssm-nq").trained_on == (("natural_questions_open", "train"),)
    assert find_release(f"{BUCKET}11b_ssm_tqa").trained_on == (("trivia_qa", "train"), ("trivia_qa", "validation"))
    assert find_release(f"{BUCKET}11b_ssm_tqao").trained_on == (("trivia_qa", "train[:78785]"),)


def test_gin_presets_match_releases():
    assert {"t5_large_ssm_nq", "t5_11b_ssm_wqo", "t5_xxl_ssm_tqao"} <= {preset.stem for preset in PRESETS}
    for preset in PRESETS:
        macros = {name: value for name, value in runpy.run_path(str(preset)).items() if name.isupper()}
        release = find_release(macros["MODEL"])
        assert macros == {
            "MODEL": release.name,
            "PROMPT": release.prompt,
            "DTYPE": release.dtype,
            "TARGET": "first",
        }
        assert release.name.replace("-", "_").endswith(preset.stem.removeprefix("t5_"))
        assert (release.dtype == "bfloat16") == ("11b" in preset.stem or "xxl" in preset.stem)
