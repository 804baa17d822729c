"""Declares a command without importing its implementation."""

import dataclasses
from collections.abc import Mapping

from t5peek.common.settings import SettingInfo, Settings

_UNSCOPED_FIELDS = ("model", "output_dir")  # a sweep sets these for each run


@dataclasses.dataclass(frozen=True, kw_only=True)
class CommandSpec:
    """What the command line needs to parse a command's arguments and print its help.

    Attributes:
        name: Also the name of the entry point module and of the bundled gin file.
        description: One sentence.
        options: Has a field for each macro. The macro is the field's name in upper case.
        implementation: The `Command` subclass that the default executor runs, as "module:Class".
        executor: The function that is called with the `Configuration`, as "module:function".
        scopes: For a command that runs other commands, their options by scope, for macros such as `noise/LIMIT`.
    """

    name: str
    description: str
    options: type[Settings]
    implementation: str = ""
    executor: str = "t5peek.cli.execution:execute_command"
    scopes: Mapping[str, type[Settings]] = dataclasses.field(default_factory=dict)

    def describe_macros(self) -> dict[str, SettingInfo]:
        """Returns the field of each macro, by the macro's name, without the scoped macros."""
        return {name.upper(): field for name, field in self.options.describe_fields().items()}

    def describe_scoped_macros(self) -> dict[str, SettingInfo]:
        """Returns the field of each scoped macro, by a name such as `noise/LIMIT`."""
        return {
            f"{scope}/{name.upper()}": field
            for scope, options in self.scopes.items()
            for name, field in options.describe_fields().items()
            if name not in _UNSCOPED_FIELDS
        }
