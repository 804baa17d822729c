"""The statistics of a model's states that editing needs. They are streamed, and cached for each model."""

import contextlib
import dataclasses
import functools
import io
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import platformdirs
from etils import epath
from jaxtyping import Array, Float, Int

from t5peek.common.hashing import digest_json
from t5peek.common.progress import create_progress_bar
from t5peek.common.step_cache import Arrays
from t5peek.common.storage import write_atomically
from t5peek.engine.model import Model
from t5peek.engine.sharding import block_on_cpu_mesh, gather_to_host
from t5peek.methods.editing.examples import SubjectExample
from t5peek.methods.editing.states import get_site, get_weight_name, read_encoder_states, read_sublayer_inputs
from t5peek.methods.gram import GramAccumulator

CACHE_DIRECTORY = platformdirs.user_cache_path("t5peek") / "edit_statistics"

_CACHE_VERSION = 1
_INPUTS_PER_PASS = 256
_BACKGROUND_TOKENS = 8192
_TOKENS_PER_PASS = 4096


@dataclasses.dataclass(frozen=True)
class Calibration:
    """The text that statistics are computed on. None of it is evaluated.

    Attributes:
        questions: `[subjects][relations * wordings]`: each subject under several relations, each in several wordings.
        relations: `[subjects, relations]`, the index of each of those relations.
        references: Questions under unlike relations, whose subject is replaced by that of each edit.
        passages: The token ids of further general text.
    """

    questions: Sequence[Sequence[SubjectExample]]
    relations: Int[np.ndarray, "subjects relations"]
    references: Sequence[SubjectExample]
    passages: Sequence[Sequence[int]] = ()

    @functools.cached_property
    def inputs(self) -> list[Sequence[int]]:
        """The token ids of all questions and passages."""
        return [*(example.inputs for examples in self.questions for example in examples), *self.passages]


@dataclasses.dataclass(frozen=True)
class InputStatistics:
    """Of the normalised input of one feed-forward sublayer.

    Attributes:
        mean: Over all tokens.
        total_covariance: Over all tokens.
        wording_covariance: Of a subject's token between wordings of one question, pooled over questions.
        relation_offsets: How each relation shifts a subject's tokens from their mean over relations.
        background: A sample of all tokens.
    """

    mean: Float[np.ndarray, " d_model"]
    total_covariance: Float[np.ndarray, "d_model d_model"]
    wording_covariance: Float[np.ndarray, "d_model d_model"]
    relation_offsets: Float[np.ndarray, "relations d_model"]
    background: Float[np.ndarray, "tokens d_model"]


class InputStatisticsFitter:
    """Accumulates `InputStatistics`.

    Args:
        background_stride: One in this many tokens joins the background sample.
    """

    def __init__(self, background_stride: int) -> None:
        self._stride = background_stride
        self._totals = GramAccumulator()
        self._wordings = GramAccumulator()
        self._token_count = 0
        self._degrees_of_freedom = 0
        self._offsets: dict[int, list[np.ndarray]] = {}
        self._background: list[np.ndarray] = []

    def add_tokens(self, states: Float[np.ndarray, "tokens d_model"]) -> None:
        """Adds the `states` of any tokens."""
        self._totals.add_rows(states.astype(np.float64), np.ones((len(states), 1)))
        self._background.append(states[-self._token_count % self._stride :: self._stride].copy())
        self._token_count += len(states)

    def add_subject(
        self, states: Float[np.ndarray, "relations wordings tokens d_model"], relations: Sequence[int]
    ) -> None:
        """Adds the `states` of one subject's tokens under each of `relations`."""
        relation_count, wording_count, token_count, width = states.shape
        relation_means = states.mean(axis=1, keepdims=True, dtype=np.float64)
        self._wordings.add_rows((states - relation_means).reshape(-1, width))
        self._degrees_of_freedom += relation_count * (wording_count - 1) * token_count
        offsets = (relation_means - relation_means.mean(axis=0)).mean(axis=(1, 2))
        for relation, offset in zip(relations, offsets, strict=True):
            self._offsets.setdefault(relation, []).append(offset)

    def get_statistics(self) -> InputStatistics:
        """Returns the statistics of everything that was added."""
        gram, sums = self._totals.get_sums()
        mean = sums[:, 0] / self._token_count
        return InputStatistics(
            mean=mean,
            total_covariance=gram / self._token_count - np.outer(mean, mean),
            wording_covariance=self._wordings.get_sums()[0] / self._degrees_of_freedom,
            relation_offsets=np.array([np.mean(offsets, axis=0) for offsets in self._offsets.values()]),
            background=np.concatenate(self._background),
        )


def load_input_statistics(model: Model, calibration: Calibration, layers: Sequence[int]) -> dict[int, InputStatistics]:
    """Returns the statistics of `model` on `calibration` in each of the encoder's `layers`, cached if possible."""

    def compute(missing_layers: list[int]) -> dict[int, Arrays]:
        stride = -(-sum(map(len, calibration.inputs)) // _BACKGROUND_TOKENS)
        fitters = {layer: InputStatisticsFitter(stride) for layer in missing_layers}
        subjects = zip(calibration.questions, calibration.relations.tolist(), strict=True)
        subjects_per_pass = max(_INPUTS_PER_PASS // len(calibration.questions[0]), 1)
        with create_progress_bar("statistics", len(calibration.inputs), "input") as progress:
            for chunk in itertools.batched(subjects, subjects_per_pass):
                inputs = [example.inputs for examples, _ in chunk for example in examples]
                for layer, states in read_sublayer_inputs(model, inputs, missing_layers).items():
                    fitters[layer].add_tokens(np.concatenate(states))
                    remaining_states = iter(states)
                    for examples, relations in chunk:
                        tokens = np.array([next(remaining_states)[example.subject] for example in examples])
                        fitters[layer].add_subject(tokens.reshape(len(relations), -1, *tokens.shape[1:]), relations)
                progress.update(len(inputs))
            for passages in _split_inputs(calibration.passages):
                for layer, states in read_sublayer_inputs(model, passages, missing_layers).items():
                    fitters[layer].add_tokens(np.concatenate(states))
                progress.update(len(passages))
        return {layer: vars(fitter.get_statistics()) for layer, fitter in fitters.items()}

    entries = _load_cached("inputs", model, calibration, layers, compute)
    return {layer: InputStatistics(**arrays) for layer, arrays in entries.items()}


def load_key_moments(
    model: Model, calibration: Calibration, layers: Sequence[int]
) -> dict[int, Float[np.ndarray, "d_ff d_ff"]]:
    """Returns MEMIT's C, the second moment of the neurons of `model` on `calibration`, in each of `layers`."""

    def compute(missing_layers: list[int]) -> dict[int, Arrays]:
        accumulators = {get_site(layer, "hidden"): GramAccumulator() for layer in missing_layers}
        with create_progress_bar("statistics", len(calibration.inputs), "input") as progress:
            for inputs in _split_inputs(calibration.inputs):
                for site, states in read_encoder_states(model, inputs, list(accumulators)).items():
                    accumulators[site].add_rows(np.concatenate(states))
                progress.update(len(inputs))
        token_count = sum(map(len, calibration.inputs))
        return {site.layer: {"moment": sums.get_sums()[0] / token_count} for site, sums in accumulators.items()}

    entries = _load_cached("keys", model, calibration, layers, compute)
    return {layer: arrays["moment"] for layer, arrays in entries.items()}


def _split_inputs(inputs: Sequence[Sequence[int]]) -> list[Sequence[Sequence[int]]]:
    """Returns runs of `inputs` that are small enough for their states to be on the host at once."""
    starts = [0]
    token_count = 0
    for index, token_ids in enumerate(inputs):
        if token_count >= _TOKENS_PER_PASS:
            starts.append(index)
            token_count = 0
        token_count += len(token_ids)
    return [inputs[start:stop] for start, stop in itertools.pairwise([*starts, len(inputs)]) if start < stop]


def _load_cached(
    kind: str,
    model: Model,
    calibration: Calibration,
    layers: Sequence[int],
    compute: Callable[[list[int]], dict[int, Arrays]],
) -> dict[int, Arrays]:
    """An entry's key covers only the weights that it depends on, so a model with added neurons shares its source's."""
    if jax.process_count() > 1:  # a hit on only some hosts would deadlock the others
        return compute(list(layers))
    checksums = {
        name: int(gather_to_host(block_on_cpu_mesh(_compute_checksum(weight), model.mesh), model.mesh))
        for name, weight in model.weights.items()
        if name.startswith(("embedding", "encoder/")) and name != "encoder/final_norm"
    }
    config = model.config
    architecture = [config.activation, config.position_max_distance, config.norm_epsilon, model.dtype]
    text_digest = digest_json([calibration.inputs, calibration.relations.tolist()])
    paths = {}
    for layer in layers:
        unused_matrices = ["wo"] if kind == "keys" else ["wo", "wi", "wi_linear"]
        unused_names = [get_weight_name(layer, matrix) for matrix in unused_matrices]
        used = {
            name: checksum
            for name, checksum in checksums.items()
            if name == "embedding" or (int(name.split("/")[1]) <= layer and name not in unused_names)
        }
        width = model.weights[get_weight_name(layer, "wo")].shape[1] if kind == "keys" else None
        key = digest_json([_CACHE_VERSION, kind, architecture, width, used, text_digest])
        paths[layer] = epath.Path(CACHE_DIRECTORY) / f"{key}.npz"

    entries = {}
    for layer, path in paths.items():
        # An entry that is absent or damaged is a cache miss. Damage causes any error of the zip or array parser.
        with contextlib.suppress(Exception), np.load(path, allow_pickle=False) as archive:
            entries[layer] = dict(archive)
    if missing_layers := [layer for layer in layers if layer not in entries]:
        for layer, arrays in compute(missing_layers).items():
            entries[layer] = arrays
            buffer = io.BytesIO()
            np.savez(buffer, allow_pickle=False, **arrays)
            with contextlib.suppress(OSError):  # a read-only cache only costs time
                write_atomically(paths[layer], buffer.getvalue())
    return {layer: entries[layer] for layer in layers}


@jax.jit
def _compute_checksum(weight: Array) -> Array:
    """Returns a sum in integers, which no sharding changes, and to which padded units add nothing."""
    bits = jax.lax.bitcast_convert_type(weight.astype(jnp.float32), jnp.uint32)
    bits ^= bits >> 16
    for axis, size in enumerate(weight.shape):
        multipliers = np.random.PCG64(axis).random_raw(size).astype(np.uint32) | 1
        bits *= np.expand_dims(multipliers, tuple(range(1, weight.ndim - axis)))
    return bits.sum(dtype=jnp.uint32)
