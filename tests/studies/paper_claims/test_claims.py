"""The verdicts on synthetic tables with a positive, a negative and a zero effect."""

import itertools

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgba

from t5peek.studies.paper_claims.claims import CLAIMS, evaluate_claims
from t5peek.studies.paper_claims.plots import VERDICT_COLORS, plot_verdicts


def make_tables(effect, count=200):
    """At 1 every claim is true, and at -1 false. At 0 each statistic equals its threshold."""
    rng = np.random.default_rng(0)
    examples = np.arange(count)

    def draw_values(mean):
        noise = rng.normal(size=count)
        return mean * (1 + 0.2 * (noise - noise.mean()))

    def draw_flags(value):
        return rng.permutation(count) < round(value * count)

    def build_table(parts):
        return pd.concat([pd.DataFrame({"example": examples, **part}) for part in parts], ignore_index=True)

    def draw_matrices():
        return {"q": draw_values(2 + effect), "k": draw_values(1), "v": draw_values(0.5), "wi": draw_values(0.1)}

    def make_pruning_tables(**levels):
        rows = [{"method": name, "round": 0, "correct": draw_flags(1)} for name in levels]
        rows += [{"method": m, "round": r, "correct": draw_flags(level)} for m, level in levels.items() for r in (1, 2)]
        return {"predictions.jsonl": build_table(rows), "curve.csv": build_table(rows)}

    high_rate = 0.5 + 0.2 * effect
    low_rate = 0.5 - 0.2 * effect
    retained_rate = 0.9 + 0.09 * effect
    sites = {"q": low_rate, "k": 0.5, "v": 0.5, "ff": high_rate}
    parts = {"decoder": high_rate, "decoder_ff": high_rate, "encoder": 0.5, "encoder_ff": 0.5}
    types = np.resize(["GPE", "LOC", "DATE"], count)
    encoder_means = {1: [1, 1.05, 2], -1: [1, 2, 1.5], 0: [1, 1, 1]}[effect]
    return {
        "gradients": {
            "questions.csv": build_table(
                {"targets": targets, "measure": measure, **draw_matrices()}
                for targets, measure in itertools.product(["gold", "shuffled"], ["gradient", "scaled"])
            ),
            "predictions.jsonl": build_table(
                [{"target_type": "GPE", "prediction_type": np.where(draw_flags(high_rate), "GPE", None)}]
            ),
        },
        "noise": {
            "questions.csv": build_table(
                {"scale": scale, "site": site, "sigma": 1, "known": True, "correct": draw_flags(level) * 1.0}
                for scale, (site, level) in itertools.product(["absolute", "relative"], sites.items())
            )
        },
        "finetune": {
            "questions.csv": build_table(
                {
                    "step": step,
                    "measure": "gradient",
                    **draw_matrices(),
                    "encoder_q": draw_values(level),
                    "decoder_q": draw_values(0.5),
                }
                for step, level in {0: high_rate, 50: low_rate, 2000: high_rate}.items()
            )
        },
        "roles": {
            "roles.csv": pd.DataFrame({"part": list(parts), "reached": True}),
            "predictions.jsonl": build_table(
                {"part": part, "change": np.where(draw_flags(level), "overlapping", "different")}
                for part, level in parts.items()
            ),
        },
        "trace": {
            "effects.csv": build_table(
                {"method": "exact", "state": "feed_forward", "stack": stack, "recovered": draw_values(level)}
                for stack, level in {"encoder": high_rate, "decoder": 0.5}.items()
            )
        },
        "mif": make_pruning_tables(random=high_rate, grad_avg=0.5, norm=low_rate),
        "lif": make_pruning_tables(
            grad_avg=high_rate, random=0.5, attn=0.5, norm=0.5, grad_avg_global=0.5, grad_avg_ln=0.5
        ),
        "transfer": make_pruning_tables(random=high_rate, map_a=0.1, map_b=0.5),
        "neurons": make_pruning_tables(
            random_neurons=retained_rate, random_heads=0.9, fisher_neurons=high_rate, fisher_heads=0.5
        ),
        "compress": make_pruning_tables(unique_refit=retained_rate),
        "importance": {
            "types.csv": pd.DataFrame({"type": ["GPE", "LOC", "DATE"]}),
            "questions.csv": build_table(
                [
                    {
                        "type": types,
                        "encoder": draw_values(np.resize(encoder_means, count)),
                        "decoder": draw_values(1),
                        "cross": 1,
                    }
                ]
            ),
        },
    }


@pytest.mark.parametrize(("effect", "expected"), [(1, "holds"), (-1, "fails"), (0, "inconclusive")])
def test_verdicts_follow_the_effect(effect, expected):
    verdicts = evaluate_claims(make_tables(effect)).set_index("claim")["verdict"]
    assert verdicts.to_dict() == {claim.text: expected for claim in CLAIMS}


def test_small_sample_is_inconclusive_and_missing_study_is_not_tested():
    verdicts = (
        evaluate_claims({"gradients": make_tables(1, count=10)["gradients"]}).groupby("study")["verdict"].agg(set)
    )
    assert verdicts.pop("gradients") == {"inconclusive"} and set.union(*verdicts) == {"not tested"}


def test_unanimous_small_sample_is_inconclusive():
    tables = make_tables(1, count=25)
    for study in ("compress", "lif", "noise"):
        for table in tables[study].values():
            table["correct"] = True
    assert set(evaluate_claims(tables).query("study in ['compress', 'lif', 'noise']")["verdict"]) == {"inconclusive"}


def test_grid_shows_each_verdict_in_its_row_and_column():
    rows = [("first", "a", "holds"), ("second", "a", "not tested"), ("first", "b", "fails")]
    axes = plot_verdicts(pd.DataFrame(rows, columns=["claim", "model", "verdict"]).assign(task="nq")).panels["main"]
    expected = {(0, 0): "holds", (0, 1): "not tested", (1, 0): "fails"}
    assert {text.get_position(): text.get_text() for text in axes.texts} == expected
    colors = {tuple(np.round(bar.get_center())): bar.get_facecolor() for bar in axes.patches}
    assert colors == {position: to_rgba(VERDICT_COLORS[verdict]) for position, verdict in expected.items()}
    assert [label.get_text() for label in axes.get_yticklabels()] == ["first", "second"]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["a\nnq", "b\nnq"]
