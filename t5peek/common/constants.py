"""Choices, defaults and limits that settings need without importing JAX or pandas."""

from typing import Literal

Reduction = Literal["absolute", "signed", "absolute_mean", "max"]  # of the gradients of a unit's weights
Ablation = Literal["zero", "mean", "resample"]  # what replaces a masked unit's output
Tokenization = Literal["transformers", "seqio"]  # the library whose token ids a model gets
ModelFormat = Literal["orbax", "huggingface"]

DEFAULT_MODEL = "google/flan-t5-base"
DEMO_TASK = "t5peek_demo"

# In these ParaRel relations a subject has several correct objects.
MANY_TO_MANY_RELATIONS = ("P39", "P47", "P108", "P190", "P463", "P530", "P1303")
MAX_PATTERNS = 200  # of one relation
MAX_OBJECTS = 20_000
