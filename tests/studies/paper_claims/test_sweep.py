"""Every study's command end to end, through one sweep; then `export`, and the report in a browser."""

import json
import shutil

import jax
import numpy as np
import pandas as pd
import pytest

import t5peek
from t5peek import batch, export, finetune, gradients, importance, noise, prune, trace
from t5peek.checkpoints import open_checkpoint
from t5peek.cli.gin_config import parse_config
from t5peek.data import entities
from t5peek.engine.loading import ModelPlan
from t5peek.engine.training import Trainer
from t5peek.studies.paper_claims.claims import CLAIMS
from t5peek.studies.paper_claims.config import STUDIES
from tests import tiny
from tests.checkpoints.writers import write_hugging_face
from tests.commands import assert_resumes, flip_bit, run_command

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("skip_figure_rendering")]

MARKUP = "</script><img src=x onerror=alert(1)><b>&amp;"
SMALL_MACROS = {
    "MAX_ANSWER_TOKENS": 4,
    "noise/SITES": "q,ff",
    "noise/ABSOLUTE_SIGMAS": 0.3,
    "noise/RELATIVE_SIGMAS": "0.3",
    "noise/NOISE_SEEDS": 1,
    "importance/MIN_TYPE_COUNT": 2,
    "lif/METHODS": "grad_avg,grad_avg_ln,random",
    "mif/METHODS": "grad_avg,random",
    "mif/STEP": 0.25,
    "roles/ROLES": "encoder,decoder",
    "roles/STEP": 0.5,
    "trace/LIMIT": 1,
    "trace/NOISE_SEEDS": 2,
    "finetune/TRAIN_STEPS": 2,
    "finetune/BATCH_SIZE": 3,
    "finetune/GRADIENT_STEPS": "1,2",
    **{f"{study}/TARGET": "first" for study in ("neurons", "compress")},
    **{f"{study}/MAX_PRUNED": 0.1 for study in ("lif", "transfer", "neurons", "compress")},
    **{f"{study}/RANDOM_SEEDS": 1 for study in ("lif", "mif", "transfer", "neurons")},
}


@pytest.fixture(scope="module")
def tasks(tiny_model, tmp_path_factory):
    """Two question files. The second has two answers swapped, which changes its maps but not its batch shapes."""
    questions = [example.question for example in tiny.make_half_correct_questions(tiny_model, 11)] + [MARKUP]
    answers = tiny_model.answer(questions, max_answer_tokens=4)
    types = ["GPE", "LOC", "DATE"] * 4
    rows = [
        {"question": question, "answer": answer.strip() or "no", "type": entity_type, "subject": question.rstrip("?")}
        for question, answer, entity_type in zip(questions, answers, types, strict=True)
    ]
    swapped_rows = [rows[0] | {"answer": rows[1]["answer"]}, rows[1] | {"answer": rows[0]["answer"]}, *rows[2:]]
    paths = [tmp_path_factory.mktemp("tasks") / name for name in ("first.jsonl", "second.jsonl")]
    for path, file_rows in zip(paths, (rows, swapped_rows), strict=True):
        path.write_text("".join(json.dumps(row) + "\n" for row in file_rows))
    return paths


@pytest.fixture(scope="module")
def macros(tiny_directory, tasks, tmp_path_factory):
    return SMALL_MACROS | {"MODELS": tiny_directory, "TASKS": tasks[0], "OUTPUT_DIR": tmp_path_factory.mktemp("batch")}


@pytest.fixture(scope="module")
def runs(macros):
    """The directory that holds each study's run."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("t5peek.reporting.canvas.render_figure", lambda figure, file_format: file_format.encode())
        assert run_command(batch, **macros) == 0
    return next(macros["OUTPUT_DIR"].glob("*/*first.jsonl"))


def read_predictions(directory):
    return pd.read_json(directory / "predictions.jsonl", lines=True, dtype=False)


def rerun_from_config(entry_module, directory):
    return run_command(entry_module, f"--gin_file={directory}/config.gin", OUTPUT_DIR=directory)


def test_every_study_writes_a_complete_run_and_claims_derive_from_them(runs, macros):
    for study in STUDIES:
        paths = list((runs / study).rglob("*"))
        assert {"config.gin", "summary.json", "report.html"} < {path.name for path in paths}
        assert {".png", ".pdf"} < {path.suffix for path in paths}
    claims = pd.read_csv(macros["OUTPUT_DIR"] / "claims.csv")
    assert claims["claim"].tolist() == [claim.text for claim in CLAIMS]
    means = pd.read_csv(runs / "gradients/gradients.csv").groupby("matrix")["gradient"].mean()
    assert claims["value"][0] == pytest.approx(means["q"] / means.drop("q").max(), rel=1e-5)
    retained = pd.read_csv(runs / "mif/curve.csv").query("round > 0").groupby("method")["retained"].mean()
    assert claims.query("study == 'mif'")["value"].iloc[0] == pytest.approx(retained["random"] - retained["grad_avg"])
    assert set(claims["verdict"]) == {"inconclusive", "not tested"}  # 12 questions are too few


@pytest.mark.usefixtures("runs")
def test_finished_sweep_loads_no_weights(macros, monkeypatch, capsys):
    monkeypatch.setattr(ModelPlan, "load", None)
    assert run_command(batch, **macros) == 0
    assert capsys.readouterr().err.count("already finished") == len(STUDIES)


@pytest.mark.usefixtures("runs")
def test_changed_setting_is_rejected_before_any_write(macros, capsys):
    expected = (macros["OUTPUT_DIR"] / "config.gin").read_bytes()
    assert run_command(batch, **macros | {"finetune/DROPOUT": 0.2}) == 2
    assert "DROPOUT was 0.1" in capsys.readouterr().err
    assert (macros["OUTPUT_DIR"] / "config.gin").read_bytes() == expected


def test_model_without_correct_answers_does_not_stop_the_sweep(macros, tmp_path):
    questions = pd.read_json(macros["TASKS"], lines=True, dtype=False).assign(answer="wrong")
    questions.to_csv(tmp_path / "wrong.csv", index=False)
    overrides = {"TASKS": tmp_path / "wrong.csv", "STUDIES": "roles", "OUTPUT_DIR": tmp_path / "batch"}
    assert run_command(batch, **macros | overrides) == 0
    assert "answers none of these 12" in pd.read_csv(tmp_path / "batch/runs.csv")["finding"][0]
    assert set(pd.read_csv(tmp_path / "batch/claims.csv")["verdict"]) == {"not tested"}


def test_sweep_runs_without_spacy_pipeline_and_after_a_file_is_corrected(tiny_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(entities, "DEFAULT_PIPELINE", "xx_absent_sm")
    macros = {"MODELS": tiny_directory, "TASKS": "lower.csv", "STUDIES": "importance,trace", "MAX_ANSWER_TOKENS": 4}
    for answer in ("me", "you"):
        (tmp_path / "lower.csv").write_text(f"question,answer\nwho is it?,{answer}\n")
        assert run_command(batch, **macros, **{"importance/METHODS": "norm"}) == 0
    findings, _ = (pd.read_csv(path).set_index("study")["finding"] for path in tmp_path.glob("runs/*/runs.csv"))
    assert "entity type were skipped" in findings["importance"]
    assert "No subject was found" in findings["trace"]


@pytest.mark.parametrize(
    ("study", "entry_module"),
    {
        "gradients": gradients,
        "noise": noise,
        "importance": importance,
        "roles": prune,
        "compress": prune,
        "trace": trace,
        "finetune": finetune,
    }.items(),
)
def test_study_resumes_alone_from_its_config(runs, tmp_path, study, entry_module):
    assert_resumes(entry_module, runs / study, tmp_path / "run")


def test_finetuning_run_loads_as_a_model(runs):
    rows = read_predictions(runs / "finetune").query("step == 2")
    model = t5peek.load(runs / "finetune")
    assert model.answer(list(rows["question"]), max_answer_tokens=4) == list(rows["prediction"])


def test_truncated_vocabulary_of_finetuned_model_is_repaired_without_training(runs, tmp_path, monkeypatch):
    directory = shutil.copytree(runs / "finetune", tmp_path / "run")
    path = directory / "checkpoints/step_2/spiece.model"
    expected = path.read_bytes()
    path.write_bytes(expected[:-100])
    with pytest.raises(t5peek.UserError, match=r"spiece\.model"):
        t5peek.load(directory)
    monkeypatch.setattr(Trainer, "take_step", None)
    assert rerun_from_config(finetune, directory) == 0
    assert path.read_bytes() == expected


def test_transfer_reads_the_maps_of_a_task_added_later(macros, tasks, tmp_path):
    macros = macros | {"STUDIES": "transfer,importance", "OUTPUT_DIR": tmp_path}
    assert run_command(batch, **macros) == 0
    assert run_command(batch, **macros | {"TASKS": f"{tasks[0]},{tasks[1]}"}) == 0
    [heads_path] = tmp_path.glob("*/*first*/transfer-*/heads.csv")
    [map_path] = tmp_path.glob("*/*second*/*/importance.csv")
    actual = pd.read_csv(heads_path).query("method.str.endswith('second.jsonl')")["score"]
    assert actual.tolist() == pytest.approx(pd.read_csv(map_path).query("method == 'grad_avg'")["score"].tolist())
    own_scores = pd.read_csv(heads_path).query("method == 'grad_avg_fixed'")["score"]
    assert actual.tolist() != pytest.approx(own_scores.tolist())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"finetune/DROPOUT": 2}, "finetune/DROPOUT must be"),
        ({"trace/SUBJECT": "it"}, "trace: SUBJECT and ANSWER go with a QUESTION"),
        ({"noise/SITE": "q"}, "Did you mean noise/SITES"),
        ({"gradients/SPACY": "xx_missing"}, "python -m spacy download xx_missing"),
        ({"STUDIES": "all"}, "STUDIES"),
        ({"PAIRED": True, "TASKS": "a.csv,b.csv"}, "give a task for each model"),
    ],
)
def test_invalid_setting_of_any_study_stops_the_sweep_before_it_starts(macros, tmp_path, capsys, overrides, message):
    assert run_command(batch, **macros | overrides | {"OUTPUT_DIR": tmp_path / "batch"}) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "batch").exists()


@pytest.mark.parametrize("name", ["paper.gin", "paper_finetune.gin"])
def test_paper_preset_is_a_valid_configuration(name):
    options = parse_config(batch.COMMAND, files=[name]).options
    assert options.target == "first"
    assert len(options.models) == len(options.tasks)
    assert set(options.studies) <= set(STUDIES)


@pytest.mark.parametrize(
    ("study", "method", "model_format", "weights_name"),
    [("compress", None, "orbax", "state"), ("neurons", "fisher_neurons", "huggingface", "model.safetensors")],
)
def test_export_gives_the_runs_answers_and_is_repaired(
    runs, tasks, tmp_path, study, method, model_format, weights_name
):
    macros = {"RUN": runs / study, "METHOD": method, "ROUND": 1, "FORMAT": model_format, "TASK": tasks[0]}
    assert run_command(export, **macros, MAX_ANSWER_TOKENS=4, OUTPUT_DIR=tmp_path) == 0
    rows = read_predictions(runs / study).query("round == 1")
    rows = rows[rows["method"] == (method or "unique_refit")]
    assert t5peek.load(tmp_path).answer(list(rows["question"]), max_answer_tokens=4) == list(rows["prediction"])
    assert pd.read_csv(tmp_path / "comparison.csv")["same"].tolist() == [100, 100]

    identity = open_checkpoint(tmp_path).identity
    (tmp_path / "comparison.csv").unlink()
    assert rerun_from_config(export, tmp_path) == 0
    assert open_checkpoint(tmp_path).identity == identity

    vocabulary = (tmp_path / "spiece.model").read_bytes()
    (tmp_path / "spiece.model").write_bytes(vocabulary[:-100])
    assert rerun_from_config(export, tmp_path) == 0
    assert (tmp_path / "spiece.model").read_bytes() == vocabulary

    weights = jax.device_get(dict(t5peek.load(tmp_path).weights))
    flip_bit(tmp_path / weights_name)
    assert rerun_from_config(export, tmp_path) == 0
    jax.tree.map(np.testing.assert_array_equal, dict(t5peek.load(tmp_path).weights), weights)


def test_example_indices_refer_to_the_question_file(runs, tasks):
    questions = [example.question for example in t5peek.questions(tasks[0])]
    rows = read_predictions(runs / "compress")
    assert rows["example"].nunique() < len(questions)
    assert [questions[index] for index in rows["example"]] == list(rows["question"])


def test_lost_facts_are_a_question_file(runs):
    rows = read_predictions(runs / "mif").query("method == 'grad_avg'")
    is_correct = rows.pivot(index="question", columns="round", values="correct")
    actual = {example.question for example in t5peek.questions(runs / "mif/lost.jsonl")}
    assert actual == set(is_correct.index[is_correct[0] & ~is_correct[2]])


def test_export_rejects_mismatched_or_damaged_run(runs, tiny_directory, tmp_path, capsys):
    other_model = shutil.copytree(tiny_directory, tmp_path / "other")
    write_hugging_face(other_model, tiny.CONFIG, tiny.make_weights(seed=1))
    damaged_run = shutil.copytree(runs / "compress", tmp_path / "damaged")
    next((damaged_run / "steps").glob("refit-*")).unlink()
    macros = {"RUN": runs / "compress", "ROUND": 1, "OUTPUT_DIR": tmp_path / "out"}
    for overrides, message in [
        ({"MODEL": other_model}, "is not the model"),
        ({"ROUND": 7}, "from 0 to 1"),
        ({"METHOD": "norm"}, "Use one of unique_refit"),
        ({"RUN": runs / "noise"}, "holds no curve.csv"),
        ({"RUN": damaged_run}, "missing or damaged"),
    ]:
        assert run_command(export, **macros | overrides) == 2
        assert message in capsys.readouterr().err


def test_report_shows_heads_and_changed_answers_in_a_browser(runs):
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("needs chromium")
    from playwright.sync_api import sync_playwright

    heads = pd.read_csv(runs / "mif/heads.csv").query("method == 'grad_avg'")
    rows = read_predictions(runs / "mif").query("method == 'grad_avg'")
    texts = rows.pivot(index="question", columns="round", values="prediction")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic", "--disable-gpu"])
        page = browser.new_page()
        browser_errors = []
        request_urls = []
        for event in ("dialog", "pageerror", "console"):
            page.on(event, lambda error: browser_errors.append(error))
        page.on("request", lambda request: request_urls.append(request.url))
        page.goto((runs / "mif/report.html").as_uri())

        head = heads.query("attention == 'cross' and pruned_round == 2").iloc[0]
        page.locator(".heads").nth(2).locator(".head").nth(8 * (2 - head["layer"]) + head["head"]).hover()
        location, score, status = page.get_by_role("tooltip").inner_text().splitlines()
        assert location == f"Cross-attention, layer {head['layer']}, head {head['head']}"
        assert status == "pruned in round 2"
        assert float(score.removeprefix("score ")) == pytest.approx(head["score"], rel=0.01)

        listed_questions = set()
        for round_index in (1, 2):
            page.select_option("#round", index=round_index - 1)
            assert page.locator(".masked").count() == (heads["pruned_round"] <= round_index).sum()
            actual = set(page.locator(".changes td:first-child").all_text_contents())
            assert actual == set(texts.index[texts[round_index] != texts[round_index - 1]])
            listed_questions |= actual
        assert MARKUP in listed_questions
        page.select_option("#round", index=int(texts[0][MARKUP] == texts[1][MARKUP]))
        page.fill("#filter", "ONERROR")
        assert page.locator(".changes td:first-child").all_text_contents() == [MARKUP]
        assert page.locator("b, img[src=x]").count() == 0
        assert browser_errors == []
        assert all(url.startswith(("file:", "data:")) for url in request_urls)
        browser.close()
