"""The interface through which a study names its steps, so that a run can time them and resume after them."""

from collections.abc import Callable

import numpy as np

Arrays = dict[str, np.ndarray]


class StepCache:
    """Stores nothing. Subclasses store each finished step."""

    def get_or_compute(self, name: str, compute: Callable[[], Arrays], *, phase: str) -> Arrays:
        """Returns the stored result of a step, or computes it.

        Args:
            name: Unique in a run and valid as a file name. It is part of the stored format.
            compute: Returns numeric arrays that depend only on the run's inputs and on `name`. Their keys are part
                of the stored format.
            phase: The entry of `seconds` in `summary.json` that the step's time is added to.

        Returns:
            The result of `compute`.
        """
        return compute()

    def contains(self, name: str) -> bool:
        """Returns whether the step `name` is stored."""
        return False


class InMemoryStepCache(StepCache):
    """Stores several steps in one flat dictionary, which an outer cache can store as a single step.

    Attributes:
        arrays: The stored arrays, under the keys `STEP:KEY`.
    """

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays

    def get_or_compute(self, name: str, compute: Callable[[], Arrays], *, phase: str) -> Arrays:
        """Returns the step `name` from `arrays`, after computing it if it is absent."""
        prefix = f"{name}:"
        if not self.contains(name):
            self.arrays |= {prefix + key: value for key, value in compute().items()}
        return {key.removeprefix(prefix): value for key, value in self.arrays.items() if key.startswith(prefix)}

    def contains(self, name: str) -> bool:
        """Returns whether `arrays` has the step `name`."""
        return any(key.startswith(f"{name}:") for key in self.arrays)
