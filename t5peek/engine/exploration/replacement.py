"""Hooks that replace chosen units at chosen tokens: patching, and mean and resample ablation."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt32

from t5peek.common.arguments import check_integer
from t5peek.common.errors import UserError
from t5peek.engine.batching import pad_sequences, round_up_to_power_of_two
from t5peek.engine.exploration.cache import ActivationCache
from t5peek.engine.exploration.site_names import SiteKey, resolve_site
from t5peek.engine.exploration.unpacking import get_key_stack
from t5peek.nn.hooks import ATTENTION_MATRICES, Hook, HookContext, Site
from t5peek.nn.layout import Layout, derive_example_seeds
from t5peek.nn.sublayers import HEADS, NEURONS

Indices = int | Iterable[int] | None

_NO_POSITION = 2**30  # pads a list of positions
_MIN_POSITIONS = 64  # lists of positions and sources are padded to this, so that usual lengths share a program
_MASKED_SCORE = -1e30


class Replacement(Hook):
    """The base class of hooks that interpolate between an activation and a replacement.

    Attributes:
        keep: As a row of a mask: for each unit of the unpruned model, 1 keeps its activation and 0 replaces it. It is
            a scalar at a site without units.
        positions: The tokens to edit, or None for all. A negative position counts from the end of a question.
    """

    keep: Float[ArrayLike, " *units"]
    _: dataclasses.KW_ONLY
    positions: Int[ArrayLike, " positions"] | None = None

    def compute_replacement(self, value: Array, context: HookContext) -> tuple[Array, Bool[Array, "groups tokens"]]:
        """Returns what replaces the packed `value` in `context`, and the tokens at which it does."""
        raise NotImplementedError

    def edit(self, value: Array, context: HookContext) -> Array:
        layout = context.layout
        is_matrix = context.name in ATTENTION_MATRICES
        if is_matrix:  # a query's row becomes the features of its token
            value = layout.pack(value.swapaxes(2, 3))
        replacement, is_selected = self.compute_replacement(value, context)
        if replacement.shape[2:] != value.shape[2:]:
            raise UserError(
                f"{type(self).__name__} has features of shape {replacement.shape[2:]}, and its {context.name!r} site "
                f"has {value.shape[2:]}. Use a source from the same site of a model of the same size."
            )
        weights = is_selected[..., None] * context.units.select(1 - jnp.atleast_1d(self.keep))
        weights = jnp.expand_dims(weights, range(3, value.ndim))
        edited = (1 - weights) * value + weights * replacement
        return layout.spread(edited).swapaxes(2, 3) if is_matrix else edited

    def bind_inputs(self, site: Site, inputs: Sequence[Sequence[int]]) -> Hook:
        if self.positions is not None and site.token_stack == "encoder":
            positions = np.asarray(self.positions)
            _check_positions(positions[positions != _NO_POSITION], list(map(len, inputs)), "positions", "question")
        return self

    def match_positions(self, layout: Layout) -> Bool[Array, "groups tokens positions"]:
        """Returns, for each packed token of `layout`, which of `positions` it is at."""
        if self.positions is None:
            return layout.pack(jnp.ones_like(layout.token_mask))[..., None]
        lengths = jnp.where(layout.token_mask, layout.positions + 1, 0).max(axis=-1)
        from_start = layout.pack(layout.positions)[..., None]
        from_end = from_start - layout.broadcast_to_tokens(lengths)[..., None]
        positions = jnp.asarray(self.positions)
        return jnp.where(positions < 0, from_end, from_start) == positions


class MeanAblation(Replacement):
    """Replaces activations by their mean over a set of tokens. Create it with `at`.

    Attributes:
        mean: With the shape of one token's activation in the unpruned model.
    """

    mean: Float[ArrayLike, "*features"]

    @classmethod
    def at(
        cls,
        site: SiteKey,
        source: ActivationCache,
        *,
        heads: Indices = None,
        neurons: Indices = None,
        positions: Indices = None,
    ) -> tuple[Site, Self]:
        """Creates an intervention that ablates to the mean.

        Args:
            site: The activation, as a `Site` or a TransformerLens name.
            source: A cache of reference questions. The mean is over all their tokens.
            heads: The heads to ablate, at a site that has heads. By default, all.
            neurons: Likewise for neurons.
            positions: The tokens to ablate. By default, all. In a question, negative ones count from its end.

        Returns:
            A `(Site, Hook)` pair for `interventions`.
        """
        site, values, lengths = _read_token_source(cls, site, source)
        mean = (values.sum(axis=(0, 1), dtype=float) / lengths.sum()).astype(np.float32)
        keep = _build_keep(site, values, heads, neurons)
        return site, cls(keep, mean, positions=_pad_positions(site, positions))

    def compute_replacement(self, value: Array, context: HookContext) -> tuple[Array, Array]:
        return context.units.select(self.mean)[None, None], self.match_positions(context.layout).any(axis=-1)


class ResampleAblation(Replacement):
    """Replaces activations by those of another example, the donor. Create it with `at`.

    The donor depends only on the seed, the question's tokens and the set of donors, so it is the same at every site.
    It is never the question itself, unless there is no other. Position `p` takes the donor's `p` modulo its length.

    Attributes:
        values: The donors' activations, with the units of the unpruned model.
        lengths: Each donor's number of tokens at this site.
        donor_seeds: The `seed` of each donor's `TokenizedExample`.
        seed: Selects the draws.
    """

    values: Float[ArrayLike, "donors length *features"]
    lengths: Int[ArrayLike, " donors"]
    donor_seeds: UInt32[ArrayLike, "donors 2"]
    seed: UInt32[ArrayLike, ""]

    @classmethod
    def at(
        cls,
        site: SiteKey,
        source: ActivationCache,
        *,
        heads: Indices = None,
        neurons: Indices = None,
        positions: Indices = None,
        seed: int = 0,
    ) -> tuple[Site, Self]:
        """Creates an intervention that ablates by resampling.

        Args:
            site: The activation, as a `Site` or a TransformerLens name.
            source: A cache of at least two different questions, the donors.
            heads: The heads to ablate, at a site that has heads. By default, all.
            neurons: Likewise for neurons.
            positions: The tokens to ablate. By default, all. In a question, negative ones count from its end.
            seed: Selects each question's donor.

        Returns:
            A `(Site, Hook)` pair for `interventions`.
        """
        check_integer("seed", seed, 0, 2**32 - 1)
        site, values, lengths = _read_token_source(cls, site, source)
        donor_seeds = derive_example_seeds(np.where(source.get_token_mask("encoder"), source.input_ids, 0))
        if len(np.unique(donor_seeds, axis=0)) < 2:
            raise UserError("source needs at least two different questions. To use one, see ActivationPatch.")
        keep = _build_keep(site, values, heads, neurons)
        return site, cls(keep, values, lengths, donor_seeds, np.uint32(seed), positions=_pad_positions(site, positions))

    def choose_donors(self, example_seeds: UInt32[ArrayLike, "*batch 2"]) -> Int[Array, " *batch"]:
        """Returns the donor of each of `example_seeds`: that with the highest hash, whatever the donors' order."""
        examples, donors = jnp.asarray(example_seeds)[..., None, :], jnp.asarray(self.donor_seeds)
        hashes = jnp.asarray(self.seed, jnp.uint32)
        for word in (examples[..., 0], examples[..., 1], donors[..., 0], donors[..., 1]):
            hashes = _mix_bits(_mix_bits(hashes) + word)
        return jnp.where((examples == donors).all(axis=-1), 0, hashes | 1).argmax(axis=-1)

    def compute_replacement(self, value: Array, context: HookContext) -> tuple[Array, Array]:
        layout = context.layout
        donors = layout.broadcast_to_tokens(self.choose_donors(layout.seeds))
        positions = layout.pack(layout.positions) % jnp.asarray(self.lengths)[donors]
        replacement = context.units.select(jnp.asarray(self.values)[donors, positions], axis=2)
        return replacement, self.match_positions(layout).any(axis=-1)


class ActivationPatch(Replacement):
    """Replaces activations by those of another run. Create it with `at`.

    Attributes:
        values: For each run, the activation for each of `positions`, or without them for each token.
        lengths: The number of tokens in each run.
        input_lengths: The number of tokens that each run's question must have, or None for any.
        example_seeds: The `seed` of the example that takes each run, from `bind_inputs`.
    """

    values: Float[ArrayLike, "runs positions *features"]
    lengths: Int[ArrayLike, " runs"]
    input_lengths: Int[ArrayLike, " runs"] | None = None
    example_seeds: UInt32[ArrayLike, "runs 2"] | None = None

    @property
    def run_count(self) -> int:
        """The number of examples in the source."""
        return np.shape(self.values)[0]

    @classmethod
    def at(
        cls,
        site: SiteKey,
        source: ActivationCache | ArrayLike,
        *,
        heads: Indices = None,
        neurons: Indices = None,
        positions: Indices = None,
        source_positions: Indices = None,
    ) -> tuple[Site, Self]:
        """Creates an intervention that patches in activations.

        Args:
            site: The activation, as a `Site` or, if `source` is a cache, a TransformerLens name.
            source: A cache, or an array of the shape that a cache has for `site`. With one example it applies to every
                question; otherwise question `i` takes example `i`.
            heads: The heads to patch, at a site that has heads. By default, all.
            neurons: Likewise for neurons.
            positions: The tokens to patch, or for `scores` and `pattern` the queries. In a question, negative ones
                count from its end. By default all: a question must then be as long as its source, and an answer is
                patched as far as the source's reaches.
            source_positions: The token of `source` for each of `positions`. By default the same.

        Returns:
            A `(Site, Hook)` pair for `interventions`.
        """
        site, values, lengths = _read_source(site, source)
        keep = _build_keep(site, values, heads, neurons)
        padded_positions = _pad_positions(site, positions)
        input_lengths = lengths if positions is None and site.token_stack == "encoder" else None
        if site.name in ATTENTION_MATRICES and get_key_stack(site) == "encoder":
            is_key = source.get_token_mask() if isinstance(source, ActivationCache) else np.ones_like(values[:, 0, 0])
            input_lengths = is_key.sum(axis=1, dtype=np.int32)
        if positions is not None or source_positions is not None:
            position_count = 0 if padded_positions is None else int((padded_positions != _NO_POSITION).sum())
            if source_positions is None:
                assert padded_positions is not None
                indices = padded_positions[:position_count]
            else:
                indices = _list_indices(source_positions, "source_positions")
            if padded_positions is None or len(indices) != position_count:
                raise UserError("Give positions too, with one entry for each of source_positions.")
            _check_positions(
                indices, lengths, "positions" if source_positions is None else "source_positions", "source"
            )
            values = values[np.arange(len(values))[:, None], indices % lengths[:, None]]
        # Hooks see scores before masking, so minus infinity needs a finite stand-in.
        padding_value = _MASKED_SCORE if site.name == "scores" else 0
        padding = [(0, 0)] * values.ndim
        for axis in (1, 3) if site.name in ATTENTION_MATRICES else (1,):
            padding[axis] = (0, _round_up_position_count(values.shape[axis]) - values.shape[axis])
        padded = np.maximum(np.pad(values, padding, constant_values=padding_value), _MASKED_SCORE)
        return site, cls(keep, padded, lengths, input_lengths, positions=padded_positions)

    def bind_inputs(self, site: Site, inputs: Sequence[Sequence[int]]) -> Hook:
        super().bind_inputs(site, inputs)
        if self.run_count not in (1, len(inputs)):
            raise UserError(
                f"The patch at {site} has {self.run_count:,} examples, and there are {len(inputs):,} questions. "
                "Give a source with one example, or with one for each question."
            )
        if self.input_lengths is not None:
            remedy = "Give positions, and source_positions if they differ."
            if site.name in ATTENTION_MATRICES:
                remedy = "Attention needs the same number of keys; patch the site 'head'."
            for index, length in enumerate(np.broadcast_to(self.input_lengths, len(inputs)).tolist()):
                if len(inputs[index]) != length:
                    raise UserError(
                        f"Question {index + 1} has {len(inputs[index])} tokens, and its source in the patch at {site} "
                        f"has {length}. {remedy}"
                    )
        if self.run_count == 1:
            return self
        # Batches and decoding reorder examples, so the network identifies them by their content.
        first_indices: dict[tuple[int, ...], int] = {}
        values = np.asarray(self.values)
        for index, row in enumerate(inputs):
            first = first_indices.setdefault(tuple(row), index)
            if first != index and not np.allclose(values[first], values[index], rtol=1e-4, atol=1e-4):
                raise UserError(
                    f"Questions {first + 1} and {index + 1} are the same, and have different sources in the patch at "
                    f"{site}. Run them in separate calls, or patch with a function in run_with_hooks."
                )
        seeds = derive_example_seeds(pad_sequences(inputs, max(map(len, inputs))))
        return dataclasses.replace(self, example_seeds=seeds)

    def compute_replacement(self, value: Array, context: HookContext) -> tuple[Array, Array]:
        layout = context.layout
        runs = jnp.zeros(value.shape[:2], jnp.int32)
        if self.run_count > 1:
            if self.example_seeds is None:
                raise UserError("A patch from several examples needs concrete token ids. Do not pass them to jax.jit.")
            is_own_run = (layout.seeds[:, :, None] == jnp.asarray(self.example_seeds)).all(axis=-1)
            runs = layout.broadcast_to_tokens(is_own_run.argmax(axis=-1))
        if self.positions is None:
            indices = layout.pack(layout.positions)
            is_selected = indices < jnp.asarray(self.lengths)[runs]
        else:
            matches = self.match_positions(layout)
            indices, is_selected = matches.argmax(axis=-1), matches.any(axis=-1)
        replacement = context.units.select(jnp.asarray(self.values).at[runs, indices].get(mode="clip"), axis=2)
        if context.name in ATTENTION_MATRICES:
            padding = [(0, 0), (0, 0), (0, 0), (0, max(value.shape[3] - replacement.shape[3], 0))]
            padding_value = _MASKED_SCORE if context.name == "scores" else 0
            replacement = jnp.pad(replacement, padding, constant_values=padding_value)[..., : value.shape[3]]
        return replacement, is_selected


def _mix_bits(words: Array) -> Array:
    """MurmurHash3's finaliser. JAX's generator would dominate the time to compile a block."""
    words = (words ^ (words >> 16)) * np.uint32(0x85EBCA6B)
    words = (words ^ (words >> 13)) * np.uint32(0xC2B2AE35)
    return words ^ (words >> 16)


def _read_source(key: SiteKey, source: Any) -> tuple[Site, Float[np.ndarray, "runs length *features"], np.ndarray]:
    """Returns the site, its values with the tokens on the second axis, and each run's number of tokens."""
    if isinstance(source, ActivationCache):
        site = resolve_site(source.config, key)
        values, lengths = source[site], source.get_token_mask(site.token_stack).sum(axis=1)
    elif not isinstance(key, Site):
        raise UserError(f"With an array as source, site must be a t5peek.Site, not {key!r:.60}.")
    else:
        site, values, lengths = key, np.asarray(source), None
        axis_count = 4 if site.unit_kind is HEADS else 3
        if values.ndim != axis_count or values.dtype.kind not in "fiu" or not values.size:
            raise UserError(
                f"source must be a cache, or numbers with the {axis_count} axes that a cache has for {site}."
            )
    if site.name in ATTENTION_MATRICES:
        values = values.swapaxes(1, 2)
    lengths = np.full(len(values), values.shape[1]) if lengths is None else lengths
    return site, values.astype(np.float32, copy=False), lengths.astype(np.int32)


def _read_token_source(hook_class: type, key: SiteKey, source: Any) -> tuple[Site, np.ndarray, np.ndarray]:
    if not isinstance(source, ActivationCache):
        raise UserError(f"source must be the cache from model.run_with_cache, not a {type(source).__name__}.")
    site, values, lengths = _read_source(key, source)
    if site.name in ATTENTION_MATRICES:
        raise UserError(
            f"{hook_class.__name__} cannot apply to {site.name}, whose keys differ by example. Use the site 'head'."
        )
    return site, values, lengths


def _list_indices(indices: Any, parameter: str) -> Int[np.ndarray, " indices"]:
    is_array = hasattr(indices, "__array__") or not isinstance(indices, Iterable)
    array = np.atleast_1d(indices if is_array else list(indices))
    if array.ndim != 1 or (array.size and (array.dtype.kind not in "iu" or np.abs(array).max() >= _NO_POSITION)):
        raise UserError(f"{parameter} must be an index, or a list or range of indices, not {indices!r:.60}.")
    return array.astype(np.int32)


def _build_keep(site: Site, values: np.ndarray, heads: Indices, neurons: Indices) -> np.ndarray:
    selection = None
    for unit_kind, indices in ((HEADS, heads), (NEURONS, neurons)):
        if indices is None:
            continue
        if site.unit_kind is not unit_kind:
            raise UserError(f"{site} has no axis of {unit_kind.name}. Choose them at the site {unit_kind.site!r}.")
        selection = _list_indices(indices, unit_kind.name)
        if ((selection < 0) | (selection >= values.shape[2])).any():
            raise UserError(f"{unit_kind.name} must be from 0 to {values.shape[2] - 1}, not {indices!r:.60}.")
    keep = np.zeros(() if site.unit_kind is None else values.shape[2], np.float32)
    if selection is not None:
        keep[:] = 1
        keep[selection] = 0
    return keep


def _round_up_position_count(count: int) -> int:
    return max(round_up_to_power_of_two(count), _MIN_POSITIONS)


def _pad_positions(site: Site, positions: Indices) -> Int[np.ndarray, " positions"] | None:
    if positions is None:
        return None
    indices = _list_indices(positions, "positions")
    if site.token_stack == "decoder" and (indices < 0).any():
        raise UserError(f"positions at {site} cannot be negative, since an answer's length is unknown while decoding.")
    return np.pad(indices, (0, _round_up_position_count(len(indices)) - len(indices)), constant_values=_NO_POSITION)


def _check_positions(positions: np.ndarray, lengths: Sequence[int] | np.ndarray, parameter: str, noun: str) -> None:
    shortest = int(np.argmin(lengths))
    length = lengths[shortest]
    outside = positions[(positions >= length) | (positions < -length)]
    if outside.size:
        raise UserError(f"{parameter} has {outside[0]}, and {noun} {shortest + 1} has only {length} tokens.")
