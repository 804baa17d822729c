"""Hashes that results and stored files depend on. Changing one changes the stored format."""

import hashlib
import json
from typing import Any


def digest_json(content: Any) -> str:
    """Returns the SHA-256 of `content` as compact ASCII JSON with sorted keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def hash_content(seed: int, *content: object) -> int:
    """Returns a sort key for random choices that depend on an example's content and not on its index in a file.

    Args:
        seed: Selects the random order.
        *content: Strings, integers, or lists or tuples of them.
    """
    return int.from_bytes(hashlib.sha256(" ".join(map(str, (seed, *content))).encode()).digest())
