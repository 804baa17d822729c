"""Reads every checkpoint format into the same configuration and weight names, and writes two of the formats.

`open_checkpoint` detects the format and validates the tensors' names and shapes; `read_parameters` then loads them.
Each format's reader has a `read_checkpoint(path)` that returns a `RawCheckpoint`, or None for another format.
"""

from t5peek.checkpoints.checkpoint import Checkpoint, open_checkpoint
from t5peek.checkpoints.raw_checkpoint import PromptMetadata
from t5peek.checkpoints.releases import Release, find_release
from t5peek.checkpoints.streaming import read_parameters
from t5peek.checkpoints.vocabulary import read_tokenizer

__all__ = [
    "Checkpoint",
    "PromptMetadata",
    "Release",
    "find_release",
    "open_checkpoint",
    "read_parameters",
    "read_tokenizer",
]
