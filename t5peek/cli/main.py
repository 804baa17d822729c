"""The command line: T5X's flags, help, error messages and exit status."""

import argparse
import gc
import os
import pkgutil
import sys
import textwrap
import traceback
from collections.abc import Sequence
from typing import NoReturn

from t5peek.cli import terminal
from t5peek.cli.gin_config import parse_config
from t5peek.cli.gin_sources import get_bundled_directory
from t5peek.cli.spec import CommandSpec
from t5peek.common.arguments import use_macro_names
from t5peek.common.errors import UserError

# Libraries read these when they are imported. A user's own values take precedence.
_ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "3",  # a user's module may be the first to import TensorFlow
    "TF_ENABLE_ONEDNN_OPTS": "0",
    "EPATH_USE_TF": "false",  # TFDS then accesses buckets through gcsfs, as t5peek does
}


def launch(spec: CommandSpec) -> NoReturn:
    """Sets up the process, runs the command `spec` with the process's arguments, and exits."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    terminal.silence_libraries()
    terminal.ignore_terminal_loss()
    sys.unraisablehook = _handle_unraisable_error
    try:
        status = main(spec, sys.argv[1:])
    except Exception:
        traceback.print_exc()
        status = 1
    if status:
        _exit_immediately(status)
    gc.freeze()  # otherwise the exit spends a second collecting TensorFlow's objects
    sys.exit()


@use_macro_names()
def main(spec: CommandSpec, arguments: Sequence[str]) -> int:
    """Runs a command in this process.

    Args:
        spec: The command.
        arguments: Its flags.

    Returns:
        The exit status: 0, 2 after a `UserError`, or 130 after an interrupt.
    """
    try:
        flags = _parse_flags(spec, arguments)
        configuration = parse_config(
            spec, files=flags.gin_file, bindings=flags.gin_bindings, search_paths=flags.gin_search_paths
        )
        from t5peek.common import multihost  # imports JAX

        execute = pkgutil.resolve_name(spec.executor)
        with (
            multihost.connect_hosts(flags.coordinator_address, flags.process_count, flags.process_index),
            terminal.log_to_stderr(is_enabled=multihost.is_primary_host()),
        ):
            execute(configuration)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return _report_interrupt()
    return 0


def _exit_immediately(status: int) -> NoReturn:
    """A normal exit would wait for weights that are still loading, or for hosts that have exited."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _handle_unraisable_error(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python discards a KeyboardInterrupt in JAX's garbage collection callback, and the run would continue."""
    if unraisable.exc_type is KeyboardInterrupt:
        _exit_immediately(_report_interrupt())
    if sys.warnoptions:  # after a failed write, each of TensorStore's pending callbacks would print a traceback
        sys.__unraisablehook__(unraisable)


def _report_interrupt() -> int:
    print("\nInterrupted. The same command resumes after the last finished step.", file=sys.stderr)
    return 130


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. Set a macro with --gin.NAME=VALUE; --help lists the flags and macros.")


def _parse_flags(spec: CommandSpec, arguments: Sequence[str]) -> argparse.Namespace:
    parser = _ArgumentParser(
        prog=f"python -m t5peek.{spec.name}",
        usage="%(prog)s [--gin_file=FILE]... [--gin.NAME=VALUE]...",
        description=spec.description,
        epilog=_format_macro_help(spec) if {"-h", "--help"} & set(arguments) else None,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--gin_file", action="append", default=[], metavar="FILE", help="a gin file; later ones override earlier ones"
    )
    parser.add_argument(
        "--gin_search_paths",
        action="extend",
        type=lambda directories: directories.split(","),
        default=[],
        metavar="A,B",
        help="directories to search for gin files, after the current one and before the bundled one",
    )
    parser.add_argument(
        "--gin_bindings", action="append", default=[], metavar="NAME=VALUE", help="the same as --gin.NAME=VALUE"
    )
    group = parser.add_argument_group("several hosts (a TPU slice needs none of these)")
    group.add_argument("--coordinator_address", metavar="HOST:PORT", help="where process 0 listens")
    group.add_argument("--process_count", type=int, metavar="N", help="the number of processes")
    group.add_argument("--process_index", type=int, metavar="I", help="the rank of this process, from 0")
    flags = parser.parse_args([_expand_gin_flag(argument) for argument in arguments])
    _check_host_flags(flags.coordinator_address, flags.process_count, flags.process_index)
    return flags


def _check_host_flags(address: str | None, process_count: int | None, process_index: int | None) -> None:
    if address is None and process_count is None and process_index is None:
        return
    has_port = address is not None and ":" in address and address.rpartition(":")[2].isdigit()
    if not has_port or process_index not in range(process_count or 0):
        raise UserError(
            "For several hosts, give all of --coordinator_address=HOST:PORT, --process_count=N "
            "and --process_index, from 0 to N - 1."
        )


def _expand_gin_flag(argument: str) -> str:
    if not argument.startswith("--gin."):
        return argument
    if "=" not in argument:
        raise UserError(f"{argument} has no value. Write {argument}=VALUE.")
    return "--gin_bindings=" + argument.removeprefix("--gin.")


def _format_macro_help(spec: CommandSpec) -> str:
    defaults = parse_config(spec).defaults
    lines = ["macros, with their defaults:"]
    for name, field in spec.describe_macros().items():
        lines.append(f"  {name} = {defaults[name]!r}")
        text = f"{field.description} Accepts {field.accepted_values}."
        lines += textwrap.wrap(text, 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
    if spec.scopes:
        example = f"--gin.{next(iter(spec.scopes))}/LIMIT=200"
        lines += ["", f"Each study also takes its command's macros under its own name, as in {example}."]
    return "\n".join([*lines, "", f"The bundled gin files are in {get_bundled_directory()}"])
