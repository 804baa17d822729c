"""Converts gin files and bindings to a command's validated options, and options back to a gin file."""

import dataclasses
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Self

import gin.config
import pydantic

from t5peek.cli.gin_sources import COMMAND_LINE, GinSources, get_bundled_directory, quote_binding
from t5peek.cli.options import Macros, to_macros
from t5peek.cli.spec import CommandSpec
from t5peek.common.arguments import use_macro_names
from t5peek.common.errors import UserError
from t5peek.common.settings import Settings

_MAX_LINE_LENGTH = 10**6  # gin then writes each binding on one line


@dataclasses.dataclass(frozen=True, kw_only=True)
class Configuration:
    """A command with its parsed configuration.

    Attributes:
        spec: The command.
        options: An instance of `spec.options`.
        scoped_macros: The scoped macros that are set, such as `noise/LIMIT`.
        defaults: The value of each macro after the command's bundled gin file.
        user_defined: The macros that a binding or a file of the user's sets.
        extra_statements: The user's imports, bindings of configurables, and the macros that those use.
        search_paths: The directories of `--gin_search_paths`.
    """

    spec: CommandSpec
    options: Any
    scoped_macros: Macros
    defaults: Macros
    user_defined: frozenset[str]
    extra_statements: Sequence[str]
    search_paths: Sequence[str]

    @property
    def macros(self) -> Macros:
        """The values of `options` and of the scoped macros."""
        return to_macros(self.options) | self.scoped_macros

    def replace_macros(self, macros: Macros) -> Self:
        """Returns a copy with the values in `macros`, which are validated."""
        values = {name.lower(): value for name, value in macros.items()}
        return dataclasses.replace(self, options=self.options.replace_values(**values))


@use_macro_names()
def parse_config(
    spec: CommandSpec, *, files: Sequence[str] = (), bindings: Sequence[str] = (), search_paths: Sequence[str] = ()
) -> Configuration:
    """Replaces gin's global configuration by the fields' defaults, the command's bundled file, files and bindings.

    Args:
        spec: The command.
        files: Gin files. Later ones override earlier ones.
        bindings: NAME=VALUE texts, which override the files. Strings need no quotes.
        search_paths: Searched for files after the working directory and before the bundled directory.

    Returns:
        The configuration.

    Raises:
        UserError: A statement or a value is invalid. The message names its file and line.
    """
    fields = spec.describe_macros() | spec.describe_scoped_macros()
    field_defaults = {name: field.default for name, field in spec.describe_macros().items()}
    sources = GinSources([Path(), *map(Path, search_paths), get_bundled_directory()])
    sources.definitions = dict.fromkeys(field_defaults, "")

    def evaluate_macros() -> Macros:
        names = [name for name in fields if name in sources.definitions]
        return {name: gin.config.parse_value(f"%{name}").scoped_configurable_fn() for name in names}

    gin.config.clear_config()
    _bind_macros(field_defaults)
    # Readers can only be added after gin's own, one of which fails on models/x.gin if there is a ./models directory.
    gin.config._FILE_READERS[:] = [(sources.open_file, lambda _: True)]
    try:
        gin.config.parse_config_file(str(get_bundled_directory() / f"{spec.name}.gin"))
        defaults = evaluate_macros()
        for name in files:
            gin.config.parse_config_file(name)
        for binding in bindings:
            gin.config.parse_config(sources.scan_statements(quote_binding(binding, fields), COMMAND_LINE))
        sources.check_macro_names(list(fields))
        macros = evaluate_macros()
    except UserError:
        raise
    except RecursionError:
        raise UserError("A macro is defined by way of itself. Give it a value.") from None
    except Exception as error:  # gin raises many types, as may a module it imports, and adds the file and line
        raise UserError(f"Correct the gin configuration. {type(error).__name__}: {error}") from None

    locations = sources.definitions
    options = _build_options(spec.options, {name: macros[name] for name in field_defaults}, locations)
    scoped_macros = {
        name: _validate_scoped_macro(spec, name, value, locations) for name, value in macros.items() if "/" in name
    }
    statements = [line for line in _list_config_lines(macros) if line and not line.startswith("#")]
    return Configuration(
        spec=spec,
        options=options,
        scoped_macros=scoped_macros,
        defaults=defaults,
        user_defined=frozenset(sources.user_defined),
        extra_statements=[statement for statement in statements if _get_bound_name(statement) not in macros],
        search_paths=search_paths,
    )


def apply_config(configuration: Configuration) -> None:
    """Replaces gin's global configuration by the macros and extra statements of `configuration`."""
    gin.config.clear_config()
    gin.config.parse_config(list(configuration.extra_statements))
    _bind_macros(configuration.macros)


def serialize_config(macros: Macros) -> str:
    """Binds `macros` in gin's global configuration, and returns that configuration as the text of one gin file."""
    _bind_macros(macros)
    return "".join(f"{line}\n" for line in _list_config_lines(macros) if not line.startswith("# ="))


def _build_options(options_class: type[Settings], macros: Macros, locations: dict[str, str], prefix: str = "") -> Any:
    """Validates `macros`. An error that starts with a macro's name gets its location and its scope `prefix`."""
    try:
        return options_class.parse_values({name.lower(): value for name, value in macros.items()})
    except UserError as error:
        location = locations.get(prefix + str(error).partition(" ")[0])
        if not location:
            raise
        raise UserError(f"{location}: {prefix}{error}") from None


def _validate_scoped_macro(spec: CommandSpec, name: str, value: Any, locations: dict[str, str]) -> Any:
    """Checks one field alone, because the other options of its scope are not known yet."""
    scope, _, macro = name.partition("/")
    field = spec.scopes[scope].model_fields[macro.lower()]
    definition: dict[str, Any] = {macro.lower(): (field.annotation, field)}
    options_class = pydantic.create_model("ScopedOptions", __base__=Settings, **definition)
    return to_macros(_build_options(options_class, {macro: value}, locations, f"{scope}/"))[macro]


def _bind_macros(macros: Macros) -> None:
    for name, value in macros.items():
        gin.config.bind_parameter(f"%{name}", list(value) if isinstance(value, tuple) else value)


def _list_config_lines(command_macros: Collection[str]) -> list[str]:
    """Omits the user's macros that only `command_macros` use: in `config.gin` they would be rejected as unused."""
    lines = gin.config.config_str(max_line_length=_MAX_LINE_LENGTH).splitlines()
    all_macros = {_get_bound_name(line) for line in lines if re.match(r"[\w/]+ = ", line)}
    unused_macros = all_macros - set(command_macros)
    pending_lines = [line for line in lines if _get_bound_name(line) not in all_macros]
    while pending_lines:
        used_macros = unused_macros & set(re.findall(r"%([\w/]+)", pending_lines.pop()))
        unused_macros -= used_macros
        pending_lines += [line for line in lines if _get_bound_name(line) in used_macros]
    return [line for line in lines if _get_bound_name(line) not in unused_macros]


def _get_bound_name(line: str) -> str:
    return line.partition(" = ")[0]
