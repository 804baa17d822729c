import inspect
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest
from pydantic import Field

from t5peek.common.arguments import spell_setting, use_macro_names
from t5peek.common.errors import UserError
from t5peek.common.settings import Items, Settings, UniqueItems, expand_settings


class ExampleSettings(Settings):
    step: float = Field(0.1, ge=0, le=1, description="The fraction per round.")
    limit: int | None = Field(None, ge=1)
    order: Literal["most", "least"] = "most"
    refit: bool = False
    methods: UniqueItems[str] = Field(("attn",), min_length=1)
    layers: Items[Annotated[int, Field(ge=0)]] = ()
    corpus: str | None = None

    @pydantic.model_validator(mode="after")
    def check_refit_order(self):
        if self.refit and self.order == "most":
            raise UserError(f"{spell_setting('refit')} needs {spell_setting('order')}=least.")
        return self


@expand_settings(ExampleSettings)
def run_study(model, *, mask=None, settings):
    """Runs a study.

    Args:
        model: A model.
        mask: A mask, described on
            two lines.

    Returns:
        The arguments.
    """
    return model, mask, settings


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("step", 1, 1.0),
        ("step", np.float32(0.5), 0.5),
        ("limit", np.int64(3), 3),
        ("limit", None, None),
        ("corpus", Path("a/b.txt"), "a/b.txt"),
        ("methods", "norm", ("norm",)),
        ("methods", ["norm", "attn", "norm"], ("norm", "attn")),
        ("layers", np.array([1, 1]), (1, 1)),
        ("layers", range(2), (0, 1)),
        ("layers", 2, (2,)),
    ],
)
def test_values_are_converted_to_builtin_types(name, value, expected):
    assert repr(getattr(ExampleSettings.parse_values({name: value}), name)) == repr(expected)


@pytest.mark.parametrize(
    ("name", "value", "accepted_values"),
    [
        ("step", 2, "a number from 0 to 1"),
        ("step", "0.5", "a number from 0 to 1"),
        ("step", True, "a number from 0 to 1"),
        ("step", float("nan"), "a number from 0 to 1"),
        ("step", None, "a number from 0 to 1"),
        ("limit", 2.0, "an integer of at least 1, or None"),
        ("limit", True, "an integer of at least 1, or None"),
        ("order", "best", "one of most, least"),
        ("refit", 1, "True or False"),
        ("methods", [], "a non-empty list, each item a non-empty string"),
        ("layers", [0, -1], "a list, each item an integer of at least 0"),
        ("corpus", "", "a non-empty string, or None"),
    ],
)
def test_message_spells_setting_as_caller_does(name, value, accepted_values):
    with use_macro_names(), pytest.raises(UserError) as command_error:
        ExampleSettings.parse_values({name: value})
    with pytest.raises(UserError) as python_error:
        ExampleSettings.parse_values({name: value})
    assert str(command_error.value) == f"{name.upper()} must be {accepted_values}, not {value!r}."
    assert str(python_error.value) == f"{name} must be {accepted_values}, not {value!r}."


def test_validator_message_is_unchanged():
    with pytest.raises(UserError, match=r"^refit needs order=least\.$"):
        ExampleSettings.parse_values({"refit": True})
    with use_macro_names(), pytest.raises(UserError, match=r"^REFIT needs ORDER=least\.$"):
        ExampleSettings.parse_values({"refit": True})


def test_replace_values_validates_a_copy():
    settings = ExampleSettings.parse_values({"step": 0.5})
    assert settings.replace_values(limit=2) == ExampleSettings(step=0.5, limit=2) != settings
    with pytest.raises(UserError, match="limit must be"):
        settings.replace_values(limit=0)


def test_expanded_keywords_become_settings():
    settings = ExampleSettings(step=0.5)
    assert run_study("model", mask="mask", step=0.5) == ("model", "mask", settings)
    assert run_study("model", settings=settings)[2] is settings
    with pytest.raises(UserError, match="step must be"):
        run_study("model", step=2)
    with pytest.raises(TypeError, match="stpe"):
        run_study("model", stpe=0.5)
    with pytest.raises(TypeError, match="step"):
        run_study("model", settings=settings, step=0.2)


def test_study_of_a_model_gets_mask_and_interventions():
    class FakeModel:
        def intervene(self, **hooks):
            return hooks

    @expand_settings(ExampleSettings)
    def return_model(model, questions=None, *, settings):
        return model

    model = FakeModel()
    assert list(inspect.signature(return_model).parameters)[:4] == ["model", "questions", "mask", "interventions"]
    assert return_model(model, step=0.5) is model
    assert return_model(model, [], mask="mask", step=0.5) == {"mask": "mask"}
    assert return_model(interventions=["hook"], model=model) == {"interventions": ["hook"]}


def test_signature_and_docstring_list_fields():
    parameters = inspect.signature(run_study).parameters
    assert list(parameters) == ["model", "mask", *ExampleSettings.model_fields]
    assert str(parameters["limit"]) == "limit: 'int | None' = None"
    assert parameters["step"].kind is inspect.Parameter.KEYWORD_ONLY
    arguments, _ = run_study.__doc__.split("\n\nReturns:")
    assert "two lines.\n    step: The fraction per round. Accepts a number from 0 to 1. Default: 0.1.\n" in arguments
