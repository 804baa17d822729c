"""Finds gin files, and records where each macro is set and used, which gin does not do."""

import contextlib
import dataclasses
import difflib
import importlib.util
import io
import re
import tokenize
from collections.abc import Iterator
from pathlib import Path

import gin.config
import gin.config_parser

from t5peek.common.errors import UserError
from t5peek.common.settings import SettingInfo

COMMAND_LINE = "the command line"
_BINDING = re.compile(r"\s*([\w./]+)\s*=(.*)", re.DOTALL)
_LIST_ITEM = re.compile(r"[^\[\](),'\"\s]+")
_NONE_OR_REFERENCE = re.compile(r"None|%[\w./]+|@[\w./]+(\(\))?")
_PRESET_MACROS = ("TARGET",)  # bundled presets set these, also for commands that lack them


def get_bundled_directory() -> Path:
    """Returns the directory of the bundled gin files. Installation moves the checkout's gin/ into the package."""
    installed = importlib.util.find_spec("t5peek.gin_files")
    if installed and installed.submodule_search_locations:
        return Path(next(iter(installed.submodule_search_locations)))
    return Path(__file__).parents[2] / "gin"


@dataclasses.dataclass
class GinSources(gin.config_parser.ParserDelegate):
    """Opens files for gin, and scans their statements.

    Attributes:
        search_directories: Searched in order, after the directory of the including file.
        include_stack: The files that are being parsed.
        definitions: The location of each macro's last definition.
        references: The location of each macro's first use.
        user_defined: The macros that a binding or a file of the user's sets.
    """

    search_directories: list[Path]
    include_stack: list[Path] = dataclasses.field(default_factory=list)
    definitions: dict[str, str] = dataclasses.field(default_factory=dict)
    references: dict[str, str] = dataclasses.field(default_factory=dict)
    user_defined: set[str] = dataclasses.field(default_factory=set)

    @contextlib.contextmanager
    def open_file(self, name: str) -> Iterator[io.StringIO]:
        """Finds and scans the gin file `name`, and yields it for gin to parse."""
        path = self._find_file(name)
        if path in self.include_stack:
            raise UserError(f"{path} includes itself. Remove that include.")
        try:
            content = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        self.include_stack.append(path)
        yield self.scan_statements(content, str(path))
        self.include_stack.pop()

    def _find_file(self, name: str) -> Path:
        directories = [path.parent for path in self.include_stack[-1:]] + self.search_directories
        for directory in directories:
            path = directory / Path(name).expanduser()
            if path.is_file():
                return path.resolve()
        bundled_directory = get_bundled_directory()
        bundled_names = [path.relative_to(bundled_directory).as_posix() for path in bundled_directory.rglob("*.gin")]
        searched = ", ".join(str(directory.resolve()) for directory in directories)
        remedy = _suggest_name(name, bundled_names) or "Give its path, or its directory in --gin_search_paths."
        raise UserError(f"There is no gin file {name!r} in {searched}. {remedy}")

    def scan_statements(self, content: str, source: str) -> io.StringIO:
        """Records the macros that gin statements set and use.

        Args:
            content: The statements.
            source: Their file's path, or `COMMAND_LINE`.

        Returns:
            `content` as a file for gin to parse.

        Raises:
            UserError: The syntax is invalid.
        """

        def format_location(line_number: int | None) -> str:
            return f"On {source}" if source == COMMAND_LINE else f"{source}, line {line_number}"

        is_bundled = Path(source).is_relative_to(get_bundled_directory().resolve())
        try:
            for statement in gin.config_parser.ConfigParser(content, self):
                location = format_location(statement.location.line_num)
                self.references = {name: first_use or location for name, first_use in self.references.items()}
                if isinstance(statement, gin.config_parser.BindingStatement) and not statement.arg_name:
                    name = "/".join(filter(None, (statement.scope, statement.selector)))
                    self.definitions[name] = location
                    if not is_bundled:
                        self.user_defined.add(name)
        except SyntaxError as error:
            raise UserError(
                f"{format_location(error.lineno)}: cannot read {(error.text or '').strip()!r}. "
                f"{error.msg.rstrip('.')}. Write NAME = value, with text in quotes."
            ) from None
        except tokenize.TokenError as error:
            location = format_location(error.args[1][0])
            raise UserError(f"{location}: a bracket or a quote is left open. Close it.") from None
        file = io.StringIO(content)
        file.name = source
        return file

    def macro(self, name: str) -> None:
        """The parser calls this for each `%name`. `scan_statements` then fills in the location."""
        self.references.setdefault(name, "")

    def configurable_reference(self, name: str, evaluate: bool) -> None:
        """The parser calls this for each `@name`."""

    def check_macro_names(self, known_names: list[str]) -> None:
        """Raises `UserError` if a macro is used and never set, or is neither used nor in `known_names`."""
        for name, location in self.definitions.items():
            is_from_preset = name in _PRESET_MACROS and name not in self.user_defined
            if name not in known_names and name not in self.references and not is_from_preset:
                upper_case_name = re.sub(r"\w+$", lambda match: match[0].upper(), name)
                remedy = _suggest_name(upper_case_name, known_names) or "--help lists those it has."
                raise UserError(f"{location}: this command has no macro {name}. {remedy}")
        for name, location in self.references.items():
            if name not in self.definitions and gin.config.parse_value(f"%{name}").selector != "gin.constant":
                remedy = _suggest_name(name, list(self.definitions)) or "Set it."
                raise UserError(f"{location}: %{name} is never set. {remedy}")


def quote_binding(binding: str, macros: dict[str, SettingInfo]) -> str:
    """Restores the quotes and brackets that a shell removes.

    Args:
        binding: NAME=VALUE from the command line.
        macros: The fields of the command's macros, whose types decide how VALUE is read.

    Returns:
        The binding in gin's syntax.
    """
    match = _BINDING.fullmatch(binding)
    if not match or _NONE_OR_REFERENCE.fullmatch(match[2].strip()):
        return binding
    name, value = match.groups()
    value_type = macros[name].value_type if name in macros else None
    items = _LIST_ITEM.findall(value)
    is_quoted = value.strip().startswith(("'", '"')) and value.strip().endswith(("'", '"'))
    if value_type == "array":
        if macros[name].item_type != "string":
            return f"{name} = [{', '.join(items)}]"
        is_list = value.lstrip().startswith(("[", "(")) and _is_valid_gin(binding)
        return binding if is_list else f"{name} = {items!r}"
    is_unquoted_text = value_type == "string" and not is_quoted  # even if it parses as a number
    return binding if not is_unquoted_text and _is_valid_gin(binding) else f"{name} = {value.lstrip()!r}"


def _is_valid_gin(content: str) -> bool:
    try:
        GinSources([]).scan_statements(content, COMMAND_LINE)
    except UserError:
        return False
    return True


def _suggest_name(name: str, candidates: list[str]) -> str:
    matches = difflib.get_close_matches(name, candidates, n=1)
    return f"Did you mean {matches[0]}?" if matches else ""
