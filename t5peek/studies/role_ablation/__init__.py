"""Prunes one sublayer type at a time: `studies.roles` and `python -m t5peek.prune` with `ROLES`."""
