"""A clean and a corrupted question: the alignment of their tokens, and the metric that compares their runs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from t5peek.engine.batching import TokenizedExample

MIN_METRIC_GAP = 0.01  # in nats; a smaller difference between the clean and the corrupted run is too small to divide by


class ContrastPair(NamedTuple):
    """Token ids, each sequence with its end token.

    Attributes:
        clean: The question in its prompt.
        corrupted: The corrupted question in its prompt, of any length. Empty if there is none.
        answer: The target whose log-probability the metric adds.
        contrast: The target whose log-probability the metric subtracts. Empty if there is none.
    """

    clean: Sequence[int]
    corrupted: Sequence[int]
    answer: Sequence[int]
    contrast: Sequence[int] = ()

    @property
    def targets(self) -> list[Sequence[int]]:
        """The answer and, if there is one, the contrast. Each is teacher-forced in its own decoder pass."""
        return [self.answer, self.contrast] if self.contrast else [self.answer]

    def list_examples(self, inputs: Sequence[int]) -> list[TokenizedExample]:
        """Returns `inputs`, which is `clean` or `corrupted`, with each of `targets`."""
        return [TokenizedExample(inputs, target) for target in self.targets]


class TokenAlignment(NamedTuple):
    """For each token of a destination sequence, the token of a source sequence whose activations it takes.

    Attributes:
        positions: In the source. All are valid indices.
        has_counterpart: False for tokens that the destination inserts where the source has none.
        differing: The destination's positions between the common prefix and the common suffix.
    """

    positions: Int[np.ndarray, " destination"]
    has_counterpart: Bool[np.ndarray, " destination"]
    differing: range


def count_common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """Returns the number of leading tokens that `first` and `second` share."""
    mismatches = (index for index, (left, right) in enumerate(zip(first, second, strict=False)) if left != right)
    return next(mismatches, min(len(first), len(second)))


def align_tokens(source: Sequence[int], destination: Sequence[int]) -> TokenAlignment:
    """Aligns two sequences by their common prefix and suffix.

    The spans between those are aligned at their ends, because a name's last token carries most of what is known about
    it. If the destination's span is longer, its surplus tokens take the first token of the source's span. Sequences of
    equal length are aligned position by position.

    Args:
        source: The token ids of the run that activations are read from.
        destination: The token ids of the run that they are written to.

    Returns:
        One entry for each token of `destination`.
    """
    prefix_length = count_common_prefix(source, destination)
    suffix_length = count_common_prefix(source[prefix_length:][::-1], destination[prefix_length:][::-1])
    differing = range(prefix_length, len(destination) - suffix_length)
    positions = np.arange(len(destination))
    shifted = positions[prefix_length:] + len(source) - len(destination)
    positions[prefix_length:] = np.maximum(shifted, min(prefix_length, len(source) - 1))
    has_counterpart = np.ones(len(destination), bool)
    has_counterpart[differing.start : differing.stop] = len(source) > prefix_length + suffix_length
    return TokenAlignment(positions, has_counterpart, differing)


def compute_metric(log_probs: Sequence[Any]) -> Any:
    """Returns the answer's log-probability, minus the contrast's if there is one.

    Args:
        log_probs: One number, NumPy array or JAX array for each of `ContrastPair.targets`.
    """
    answer_log_probs, *contrast_log_probs = log_probs
    return answer_log_probs - sum(contrast_log_probs)


def normalize_metric(metric: Any, *, clean: Any, corrupted: Any) -> Any:
    """Returns `metric` on the scale on which the `corrupted` run's metric is 0 and the `clean` run's is 1."""
    return (metric - corrupted) / (clean - corrupted)
