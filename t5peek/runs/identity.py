"""A run's identity: the settings and inputs that determine its results. docs/runs.md describes the stored format.

Keys are macro names in upper case, and names of inputs in lower case. A new macro needs no migration if its default
reproduces earlier runs. Otherwise, raise `FORMAT_VERSION` and add a module like `format_1`.
"""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from typing import Any

from t5peek.common.run_files import FORMAT_NAME
from t5peek.runs import format_1
from t5peek.runs.digests import Digest

FORMAT_VERSION = 2
Identity = dict[str, Any]  # JSON values and Digests


def serialize_identity(identity: Identity) -> dict[str, Any]:
    """Returns the content of `run.json` for `identity`."""
    entries = json.loads(json.dumps(identity, default=lambda digest: digest.current))
    return {"format": FORMAT_NAME, "format_version": FORMAT_VERSION} | entries


@dataclasses.dataclass(frozen=True)
class StoredIdentity:
    """The identity of an existing run.

    Attributes:
        content: The parsed `run.json`, in the format that it was written in.
    """

    content: dict[str, Any]

    @property
    def format_version(self) -> int:
        """The version of the format of `content`."""
        return self.content["format_version"]

    @property
    def entries(self) -> dict[str, Any]:
        """`content`, migrated to the current format."""
        return format_1.migrate_entries(self.content) if self.format_version == 1 else self.content

    @property
    def digest(self) -> str:
        """The SHA-256 of `content`. It is stable, because a run never rewrites its `run.json` in another format."""
        return hashlib.sha256(json.dumps(self.content).encode()).hexdigest()

    def get_original_defaults(self) -> dict[str, Any]:
        """Returns this run's value of each macro whose default differs in the current release."""
        if self.format_version != 1:
            return {}
        names = format_1.DEFAULTS.get(self.content["command"], {})
        return format_1.COMMON_DEFAULTS | {name: self.entries[name] for name in names}

    def list_differences(self, identity: Identity, defaults: Mapping[str, Any]) -> list[str]:
        """Compares this identity with another.

        Args:
            identity: Only its entries are compared.
            defaults: The value of each macro that is not stored.

        Returns:
            A phrase for each entry that differs, or only that for the command if it differs.
        """
        stored_entries = json.loads(json.dumps(defaults)) | self.entries
        serialized = serialize_identity(identity)
        differences = {}
        for name, value in identity.items():
            stored_value = stored_entries.get(name)
            if isinstance(stored_value, list) and stored_value != serialized[name]:  # format 1 kept repeated items
                stored_value = list(dict.fromkeys(stored_value))
            is_equal = value.matches(stored_value) if isinstance(value, Digest) else stored_value == serialized[name]
            if is_equal:
                continue
            if name.endswith("_digest"):
                differences[name] = f"the {name.removesuffix('_digest').replace('_', ' ')} changed"
            else:
                differences[name] = f"{name} was {stored_value!r}, is {serialized[name]!r}"
        return [differences["command"]] if "command" in differences else list(differences.values())
