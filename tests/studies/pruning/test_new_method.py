"""An entry in `IMPORTANCE_METHODS` is all that a new importance method needs."""

import dataclasses
import runpy

import numpy as np
import pytest

from t5peek import UserError, studies
from t5peek.methods.importance import registry
from t5peek.methods.measurement import Calibration
from t5peek.studies.pruning import config as pruning_config
from t5peek.studies.unit_importance import config as importance_config


def build_negative_norm(unit_kind, reduction):
    return dataclasses.replace(registry.build_norm(unit_kind, reduction), combine=lambda values: -values[0])


def build_oversized(unit_kind, reduction):
    def check_size(config, unit_kind):
        raise UserError(f"Too many {unit_kind.name}.")

    calibration = Calibration("statistics", check_size, compute_statistics=None, prepare=None)
    return dataclasses.replace(registry.build_norm(unit_kind, reduction), calibration=calibration)


@pytest.fixture(autouse=True)
def register_methods(monkeypatch):
    for name, builder in {"negative_norm": build_negative_norm, "oversized": build_oversized}.items():
        monkeypatch.setitem(registry.IMPORTANCE_METHODS, name, registry.ImportanceMethod(f"Label of {name}", builder))


@pytest.mark.parametrize("module", [importance_config, pruning_config])
def test_help_and_validation_list_the_method(module):
    command = runpy.run_path(module.__file__)["COMMAND"]  # descriptions are built when the module is executed
    assert "random, negative_norm, oversized." in command.describe_macros()["METHODS"].description
    with pytest.raises(UserError, match="random, negative_norm, oversized, not 'negative'"):
        command.options.parse_values({"methods": ["negative"]})


def test_importance_scores_by_the_method_and_maps_its_types(tiny_model, questions):
    typed = [dataclasses.replace(example, type="GPE") for example in questions]
    methods = ["negative_norm", "norm", "negative_norm_neurons", "norm_neurons"]
    result = studies.importance(tiny_model, typed, methods=methods, by_type=True)
    for table in (result.table, result.neurons):
        actual, norms = np.split(table["score"].to_numpy(), 2)
        np.testing.assert_allclose(actual, -norms)
    np.testing.assert_allclose(result.types.table["score"], result.table["score"][:64])
    with pytest.raises(UserError, match="one of attn, grad_avg, norm, negative_norm, on heads"):
        studies.importance(tiny_model, typed, methods=["oversized"], by_type=True)


def test_prune_ranks_by_the_method_with_suffixes(tiny_model, questions):
    settings = {"max_pruned": 0.2, "max_answer_tokens": 4}
    actual = studies.prune(tiny_model, questions, methods=["negative_norm_global_ln"], order="most", **settings)
    expected = studies.prune(tiny_model, questions, methods=["norm_global_ln"], order="least", **settings)
    assert actual.heads["pruned_round"].equals(expected.heads["pruned_round"])
    (line,) = actual.plot().panels["retained"].lines
    assert line.get_label() == "Label of negative_norm (negative_norm), global, layer-normalised"


@pytest.mark.parametrize("study", ["importance", "prune"])
def test_methods_size_check_is_applied(tiny_model, questions, study):
    with pytest.raises(UserError, match="Too many neurons"):
        getattr(studies, study)(tiny_model, questions, methods=["oversized_neurons"], max_answer_tokens=4)
