"""The log that is saved beside an edited model: one entry for each edit that was ever applied to it."""

import dataclasses
import os
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pydantic
from etils import epath

from t5peek.checkpoints.files import wrap_read_errors
from t5peek.common.arguments import spell_setting
from t5peek.common.errors import UserError
from t5peek.common.storage import make_path
from t5peek.engine.model import Model
from t5peek.methods.editing.neurons import measure_output_norms
from t5peek.studies.knowledge_editing.config import EditMethod

LOG_FILE = "edit_log.jsonl"
_NORM_TOLERANCE = 0.02  # allows for bfloat16


class LogEntry(pydantic.BaseModel, frozen=True):
    """One edit. The field names are the stored format.

    Attributes:
        id: From 1, and never reused.
        question: As given.
        subject: As given.
        new_answer: For an erased fact, the answer that replaces it.
        erased: Whether the edit erases a fact.
        method: The method that applied it.
        layer: The encoder layer.
        neurons: The indices of the neurons that were added for it.
        output_norm: Of each of those neurons' output weights, which ties the log to its model.
        active: False once it is removed, or replaced by a later edit of the same question.
    """

    id: int
    question: str
    subject: str
    new_answer: str
    erased: bool
    method: EditMethod
    layer: pydantic.NonNegativeInt
    neurons: tuple[pydantic.NonNegativeInt, ...] = ()
    output_norm: float = 0.0
    active: bool = True


@dataclasses.dataclass(frozen=True)
class EditLog:
    """The history of a model's edits, in `entries`."""

    entries: tuple[LogEntry, ...] = ()

    @property
    def active_entries(self) -> list[LogEntry]:
        """The edits that are in effect."""
        return [entry for entry in self.entries if entry.active]

    def to_frame(self) -> pd.DataFrame:
        """Returns a row for each entry."""
        return pd.DataFrame([entry.model_dump() for entry in self.entries], columns=list(LogEntry.model_fields))

    def serialize(self) -> bytes:
        """Returns the content of the log's file."""
        return "".join(f"{entry.model_dump_json()}\n" for entry in self.entries).encode()

    def select_removable(self, ids: Sequence[int]) -> list[LogEntry]:
        """Returns the entries with `ids`. Raises `UserError` unless each is in effect and consists of added neurons."""
        entries = {entry.id: entry for entry in self.active_entries}
        for edit_id in ids:
            if edit_id not in entries:
                raise UserError(
                    f"{spell_setting('remove')} has {edit_id}, which is not among the model's {len(entries):,} active "
                    f"edits. Take the ids from the {LOG_FILE} beside an edited model."
                )
            if not entries[edit_id].neurons:
                raise UserError(
                    f"Edit {edit_id} changed existing weights with {entries[edit_id].method}, so it cannot be removed. "
                    "Edit the source model again without it."
                )
        return [entries[edit_id] for edit_id in ids]

    def deactivate(self, entries: Sequence[LogEntry]) -> "EditLog":
        """Returns a log in which `entries` are no longer active."""
        ids = {entry.id for entry in entries}
        return EditLog(
            tuple(entry.model_copy(update={"active": False}) if entry.id in ids else entry for entry in self.entries)
        )

    def check_neurons(self, model: Model, entries: Sequence[LogEntry]) -> None:
        """Raises `UserError` unless `model` has the neurons of `entries` as they were added."""
        layers = {entry.layer for entry in entries if entry.layer < model.config.encoder_layers}
        norms = {layer: measure_output_norms(model, layer) for layer in layers}
        for entry in entries:
            is_present = entry.layer in norms and all(index < model.config.d_ff for index in entry.neurons)
            if not is_present or not np.allclose(
                norms[entry.layer][list(entry.neurons)], entry.output_norm, rtol=_NORM_TOLERANCE
            ):
                raise UserError(
                    f"The model does not have the neurons of edit {entry.id} as its log records them. "
                    "Use the log that was saved with this model."
                )


LogSource = EditLog | str | os.PathLike[str] | None


def load_log(source: LogSource) -> EditLog:
    """Returns the log that `source` is, or that is in the directory or file `source`. None gives an empty one."""
    if source is None or isinstance(source, EditLog):
        return source or EditLog()
    if not isinstance(source, str | os.PathLike):
        raise UserError(f"log must be a result's log or an edited model's directory, not a {type(source).__name__}.")
    path: epath.Path = make_path(source)
    with wrap_read_errors(path):
        lines = (path / LOG_FILE if path.is_dir() else path).read_bytes().splitlines()
    entries = []
    for number, line in enumerate(lines, 1):
        try:
            entries.append(LogEntry.model_validate_json(line))
        except pydantic.ValidationError as error:
            raise UserError(
                f"Line {number} of the edit log in {path} is damaged: {error.errors()[0]['msg']}. Restore {LOG_FILE}, "
                "or start the command that wrote it again."
            ) from None
    return EditLog(tuple(entries))
