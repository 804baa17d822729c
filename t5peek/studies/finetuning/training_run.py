"""A training run that resumes from its checkpoints and its stored steps."""

from collections.abc import Callable, Sequence

import numpy as np
from etils import epath

from t5peek.checkpoints import native
from t5peek.common.progress import create_progress_bar
from t5peek.common.step_cache import Arrays, InMemoryStepCache, StepCache
from t5peek.engine.model import Model
from t5peek.engine.saving import repair_text_files
from t5peek.engine.training import Trainer
from t5peek.studies.finetuning.config import FinetuneSettings
from t5peek.studies.finetuning.sampling import TrainingSampler


class TrainingRun:
    """A trainer that advances to any later step, by restoring a checkpoint or by training.

    Args:
        model: The initial model.
        sampler: Gives each step's examples and the objective.
        settings: The hyperparameters and the steps of the checkpoints.
        step_cache: Stores the losses and the evaluations.
        checkpoint_directory: None saves no checkpoints.
    """

    def __init__(
        self,
        model: Model,
        sampler: TrainingSampler,
        settings: FinetuneSettings,
        step_cache: StepCache,
        checkpoint_directory: epath.Path | None = None,
    ) -> None:
        self._initial_model = model
        self._sampler = sampler
        self._batch_size = settings.batch_size
        self._step_cache = step_cache
        self._directory = checkpoint_directory
        self._trainer = Trainer(
            model,
            learning_rate=settings.learning_rate,
            dropout=settings.dropout,
            seed=settings.seed,
            objective=sampler.objective,
        )
        self._checkpoint_paths: dict[int, epath.Path] = {}
        if self._directory:
            for step in settings.evaluation_steps:
                self._checkpoint_paths[step] = native.get_step_directory(self._directory, step)
        for path in filter(native.is_checkpoint_finished, self._checkpoint_paths.values()):
            repair_text_files(model, path)

    def advance_to_step(self, step: int) -> Model:
        """Returns the model after `step` steps. It restores the newest valid checkpoint, and trains from there."""
        for saved_step, path in reversed(self._checkpoint_paths.items()):
            if self._trainer.step < saved_step <= step and native.is_checkpoint_valid(path):
                self._trainer.restore_checkpoint(path.parent, saved_step)
        if self._trainer.step < step:
            self._train_to_step(step)
        return self._trainer.model

    def compute_losses(self, start: int, stop: int) -> list[float]:
        """Returns the losses of the training steps from `start` to `stop`, which are run unless they are stored."""

        def compute_step() -> Arrays:
            self.advance_to_step(start)
            return {"losses": np.array(self._train_to_step(stop))}

        return self._step_cache.get_or_compute(f"train-{stop}", compute_step, phase="training")["losses"].tolist()

    def evaluate_at_steps[R](
        self, steps: Sequence[int], evaluate: Callable[[Model, int, StepCache], R], *, name: str, phase: str
    ) -> dict[int, R]:
        """Evaluates the model as a single stored step, so that repeating the evaluation needs no checkpoint.

        Args:
            steps: The training steps to evaluate, in order.
            evaluate: Takes a model, its step and a cache. It must use the weights only inside that cache's steps.
            name: Of the stored step.
            phase: As in `StepCache.get_or_compute`.

        Returns:
            The results of `evaluate`, by step.
        """
        results: dict[int, R] = {}

        def compute_step() -> Arrays:
            cache = InMemoryStepCache({})
            for step in steps:
                results[step] = evaluate(self.advance_to_step(step), step, cache)
            return cache.arrays

        stored = InMemoryStepCache(self._step_cache.get_or_compute(name, compute_step, phase=phase))
        return results or {step: evaluate(self._initial_model, step, stored) for step in steps}

    def _train_to_step(self, stop: int) -> list[float]:
        losses = []
        with create_progress_bar(f"training to step {stop:,}", stop - self._trainer.step, "step") as progress:
            for step in range(self._trainer.step, stop):
                losses.append(self._trainer.take_step(self._sampler.sample_batch(step, self._batch_size)))
                progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
                progress.update()
        if self._directory:
            self._trainer.save_checkpoint(self._directory)
        return losses
