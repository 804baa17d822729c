"""`python -m t5peek` lists the commands."""

import pkgutil
import sys

import t5peek

COMMANDS = [
    pkgutil.resolve_name(f"t5peek.{module.name}:COMMAND")
    for module in pkgutil.iter_modules(t5peek.__path__)
    if not module.ispkg and module.name != "__main__"
]

if __name__ == "__main__":
    is_usage_error = sys.argv[1:] not in ([], ["-h"], ["--help"])
    lines = [
        "Each command is a module, and takes --help:",
        *(f"  python -m t5peek.{command.name:<13}{command.description}" for command in COMMANDS),
    ]
    print("\n".join(lines), file=sys.stderr if is_usage_error else sys.stdout)
    sys.exit(2 if is_usage_error else 0)
