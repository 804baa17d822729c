"""Parses a checkpoint's gin file as text. gin's own parser would import the modules that the file names."""

import ast
import re
import textwrap
from typing import Any

from etils import epath

from t5peek.checkpoints.files import wrap_read_errors
from t5peek.common.errors import UserError

_BINDING = re.compile(r"^([\w./]+) *= *(.*(?:\n[ \t]+\S.*)*)", re.MULTILINE)  # a value continues on indented lines
_BLOCK = re.compile(r"^([\w./]+): *(?:#.*)?\n((?:(?:[ \t].*)?\n)*)", re.MULTILINE)
_COMMENT_LINE = re.compile(r"^[ \t]*#.*\n", re.MULTILINE)


class GinFile:
    """The bindings of a gin file, in line or block syntax. A value that is not a Python literal remains text.

    A binding's `name` is a regular expression such as `SelfAttention.num_heads`. It matches in any scope and module.

    Attributes:
        path: The file.
    """

    def __init__(self, path: epath.Path) -> None:
        self.path = path
        with wrap_read_errors(path):
            text = _COMMENT_LINE.sub("", path.read_text().replace("\\\n", "") + "\n")
        self._bindings = dict(_BINDING.findall(_BLOCK.sub(_flatten_block, text)))

    def list_values(self, name: str) -> list[Any]:
        """Returns the value of every binding of `name`, with macros resolved."""
        return [self._parse_value(text) for key, text in self._bindings.items() if re.search(rf"(^|[./]){name}$", key)]

    def get_value(self, name: str, default: Any = None) -> Any:
        """Returns the value of `name`, or `default` if it is unbound or None. Raises `UserError` if scopes differ."""
        values = [value for value in self.list_values(name) if value is not None]
        if any(value != values[0] for value in values):
            raise UserError(f"{self.path}: {name} differs between scopes. The encoder and decoder must have one value.")
        return values[0] if values else default

    def check_supported(self, name: str, supported_values: list[Any]) -> None:
        """Raises `UserError` if `name` is bound to a value that is not in `supported_values`."""
        for value in self.list_values(name):
            if value not in supported_values:
                choices = " or ".join(map(repr, supported_values))
                raise UserError(f"{self.path}: {name} = {value!r} is not supported, only {choices}.")

    def _parse_value(self, text: str) -> Any:
        for _ in self._bindings:  # a macro may refer to another; the bound stops a cycle
            macro = re.match(r"%([\w./]+)", text)
            if macro is None or macro[1] not in self._bindings:
                break
            text = self._bindings[macro[1]]
        try:
            return ast.literal_eval(text)
        except (ValueError, SyntaxError):
            return text


def _flatten_block(block: re.Match[str]) -> str:
    """Rewrites `Name:` and its indented `parameter = value` lines as `Name.parameter = value`."""
    return re.sub(r"^(?=\w+ *=)", f"{block[1]}.", textwrap.dedent(block[2]), flags=re.MULTILINE)
