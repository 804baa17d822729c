"""The base class of all settings. A setting is declared once, as a pydantic field with default, range and description.

Gin macros, `--help`, validation, Python signatures, run identities and the reference pages all derive from the fields.
"""

import functools
import inspect
import os
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, NamedTuple, Self

import pydantic

from t5peek.common.arguments import spell_setting
from t5peek.common.errors import UserError


def _to_builtin(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _to_tuple(value: Any) -> tuple[Any, ...]:
    value = _to_builtin(value)
    is_collection = isinstance(value, Iterable) and not isinstance(value, str)
    return tuple(map(_to_builtin, value)) if is_collection else (value,)


def _drop_duplicates(items: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(items))


# List settings accept any iterable, or a single item.
type Items[T] = Annotated[tuple[T, ...], pydantic.BeforeValidator(_to_tuple)]
type UniqueItems[T] = Annotated[Items[T], pydantic.AfterValidator(_drop_duplicates)]


class SettingInfo(NamedTuple):
    """What help texts and the command line's parser need to know of one field."""

    name: str
    default: Any
    description: str
    accepted_values: str  # in English, as in "a number from 0 to 1, or None"
    type_hint: str  # in Python, as in "float | None"
    value_type: str  # the JSON Schema type of a value that is not None
    item_type: str | None  # the same for the items of a list


class Settings(pydantic.BaseModel):
    """Immutable, strictly typed settings. A validator that checks several fields raises `UserError`."""

    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", strict=True, str_min_length=1, allow_inf_nan=False, defer_build=True
    )

    @classmethod
    def parse_values(cls, values: Mapping[str, Any]) -> Self:
        """Validates a user's values.

        Args:
            values: By field name. Other fields get their defaults.

        Returns:
            The settings.

        Raises:
            UserError: A value is invalid. The message names the setting as the caller wrote it.
        """
        try:
            return cls.model_validate({name: _to_builtin(value) for name, value in values.items()})
        except pydantic.ValidationError as error:
            details = error.errors()[0]
            if isinstance(cause := details.get("ctx", {}).get("error"), UserError):
                raise cause from None
            name = str(details["loc"][0])
            accepted_values = cls.describe_fields()[name].accepted_values
            raise UserError(f"{spell_setting(name)} must be {accepted_values}, not {values[name]!r:.80}.") from None

    def replace_values(self, **values: Any) -> Self:
        """Returns a validated copy with the fields in `values` replaced."""
        return self.parse_values(dict(self) | values)

    @classmethod
    @functools.cache
    def describe_fields(cls) -> dict[str, SettingInfo]:
        """Returns a `SettingInfo` for each field, by name, with those of base classes first."""
        model_schema = cls.model_json_schema()
        descriptions = {}
        for name, field in cls.model_fields.items():
            schema, is_optional = _flatten_schema(model_schema["properties"][name], model_schema.get("$defs", {}))
            type_hint, accepted_values = _describe_schema(schema)
            descriptions[name] = SettingInfo(
                name=name,
                default=field.default,
                description=field.description or "",
                accepted_values=f"{accepted_values}, or None" if is_optional else accepted_values,
                type_hint=f"{type_hint} | None" if is_optional else type_hint,
                value_type=schema["type"],
                item_type=schema.get("items", {}).get("type"),
            )
        return descriptions


def _flatten_schema(schema: dict[str, Any], definitions: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """Returns the JSON Schema of the values other than None with its references inlined, and whether None is valid."""
    schema = dict(schema)
    is_optional = "anyOf" in schema
    if is_optional:
        schema |= schema.pop("anyOf")[0]
    while "$ref" in schema:
        schema |= definitions[schema.pop("$ref").rpartition("/")[2]]
    if "items" in schema:
        schema["items"], _ = _flatten_schema(schema["items"], definitions)
    return schema, is_optional


def _describe_schema(schema: dict[str, Any]) -> tuple[str, str]:
    """Returns a Python type hint and an English description."""
    match schema:
        case {"enum": choices}:
            return f"Literal{choices!r}", f"one of {', '.join(choices)}"
        case {"type": "array", "items": item_schema}:
            item_hint, item_text = _describe_schema(item_schema)
            is_required = schema.get("minItems") or schema.get("minLength")
            return f"Sequence[{item_hint}]", f"a {'non-empty ' if is_required else ''}list, each item {item_text}"
        case {"type": "boolean"}:
            return "bool", "True or False"
        case {"type": "string"}:
            return "str", "a non-empty string"
    type_hint, text = ("int", "an integer") if schema["type"] == "integer" else ("float", "a number")
    if "maximum" in schema:
        return type_hint, f"{text} from {schema['minimum']:,} to {schema['maximum']:,}"
    if "minimum" in schema:
        return type_hint, f"{text} of at least {schema['minimum']:,}"
    return type_hint, text


# The keywords that `expand_settings` adds to a study: their defaults, annotations and docstring entries.
_INTERVENTION_KEYWORDS = {
    "mask": (None, "Mask | None", "The heads or neurons to mask. The whole study runs on the masked model."),
    "interventions": ((), "Interventions", "A `(Site, Hook)` pair or a list of them, applied likewise after `mask`."),
}


def expand_settings[R](settings_class: type[Settings]) -> Callable[[Callable[..., R]], Callable[..., R]]:
    """Returns a decorator that gives a study its common keywords.

    It replaces the keyword `settings` by one keyword for each field. Commands, which have validated their options
    already, pass `settings=` itself. A function of a `model` also gets `mask` and `interventions`, and receives
    `model.intervene` of them, unless it declares `mask` in order to compare with the unmasked model. The new keywords
    appear in the function's signature and at the end of the `Args:` section of its docstring.

    Args:
        settings_class: The type of the decorated function's `settings`.
    """

    def decorate_function(function: Callable[..., R]) -> Callable[..., R]:
        signature = inspect.signature(function)
        is_intervened = next(iter(signature.parameters)) == "model" and "mask" not in signature.parameters
        intervention_keywords = _INTERVENTION_KEYWORDS if is_intervened else {}

        @functools.wraps(function)
        def wrapper(*arguments: Any, settings: Settings | None = None, **keywords: Any) -> R:
            if settings is None:
                values = {name: keywords.pop(name) for name in settings_class.model_fields if name in keywords}
                settings = settings_class.parse_values(values)
            hooks = {name: keywords.pop(name) for name in intervention_keywords if name in keywords}
            if not hooks:
                return function(*arguments, settings=settings, **keywords)
            call = signature.bind(*arguments, settings=settings, **keywords)
            if hasattr(model := call.arguments["model"], "intervene"):  # the study itself rejects anything else
                call.arguments["model"] = model.intervene(**hooks)
            return function(*call.args, **call.kwargs)

        added_keywords = intervention_keywords | {
            name: (field.default, field.type_hint, _describe_argument(field))
            for name, field in settings_class.describe_fields().items()
        }
        parameters = [parameter for parameter in signature.parameters.values() if parameter.name != "settings"]
        entries = ""
        for name, (default, annotation, description) in added_keywords.items():
            keyword_only = inspect.Parameter.KEYWORD_ONLY
            parameters.append(inspect.Parameter(name, keyword_only, default=default, annotation=annotation))
            entry = textwrap.fill(f"{name}: {description}", 112, initial_indent=" " * 4, subsequent_indent=" " * 8)
            entries += f"\n{entry}"
        wrapper.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        docstring = inspect.getdoc(function) or ""
        wrapper.__doc__ = re.sub(r"(?m)^Args:(\n .*)*", lambda section: section[0] + entries, docstring)
        return wrapper

    return decorate_function


def _describe_argument(field: SettingInfo) -> str:
    return f"{field.description} Accepts {field.accepted_values}. Default: {field.default!r}."
