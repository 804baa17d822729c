"""A loaded model, and its Python API."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from t5peek.common.arguments import check_integer
from t5peek.common.errors import UserError
from t5peek.common.views.tokens import TokenList
from t5peek.engine.batching import Batch, Batcher, TokenizedExample
from t5peek.engine.exploration.cache import ActivationCache, list_captured_sites
from t5peek.engine.exploration.hook_functions import HookFunction, resolve_hook_functions
from t5peek.engine.exploration.recording import check_recording_fits, record_activations
from t5peek.engine.exploration.replacement import ActivationPatch
from t5peek.engine.exploration.site_names import NamesFilter, select_sites
from t5peek.engine.exploration.token_rows import (
    TextOrIds,
    build_prefix_example,
    build_top_k_table,
    check_inputs,
    convert_answers_to_targets,
    is_single_row,
    list_id_rows,
    pad_rows,
    remove_padding,
    tokenize_inputs,
    tokenize_rows,
    tokenize_targets,
)
from t5peek.engine.inference import ModelOutputs, run_examples
from t5peek.engine.model_spec import ModelSpec
from t5peek.engine.sharding import build_index_maps, place_on_devices, replicate
from t5peek.engine.teacher_forcing import run_forward
from t5peek.nn.hooks import HookSchedule, Interventions, Site
from t5peek.nn.layers import ResidualStream
from t5peek.nn.layout import Layout, derive_example_seeds, get_replicated_sharding
from t5peek.nn.masks import HeadMask, Mask, collect_interventions
from t5peek.nn.network import T5, PackedSequences, Unembedding
from t5peek.nn.parameters import get_parameter_shapes
from t5peek.nn.units import UnitIndexMap
from t5peek.tokenization.limits import (
    ANSWER_TOKENS_CEILING,
    choose_limit_from_inputs,
    warn_about_truncated_answers,
)
from t5peek.tokenization.prompts import PromptValues
from t5peek.tokenization.sentinels import decode_answer, locate_answer

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Model(ModelSpec):
    """A T5 on its devices. `t5peek.load` creates one.

    Attributes:
        weights: By a name such as `decoder/3/cross_attention/q`.
        text: The tokenizer and the prompt, with the methods `encode` and `decode`.
        standing_mask: The product of the masks given to `intervene`, or None.
        standing_interventions: The hooks of those masks and the interventions given to `intervene`, in order.
    """

    weights: Mapping[str, Array]
    standing_mask: Mask | None = None
    standing_interventions: Interventions = ()

    @property
    def parameters(self) -> int:
        """The number of weights, without those of pruned units."""
        return sum(map(math.prod, get_parameter_shapes(self.config, self.retained_units).values()))

    @functools.cached_property
    def index_maps(self) -> dict[str, UnitIndexMap]:
        """The stored units of each sublayer that has lost any, on the devices."""
        with jax.ensure_compile_time_eval():  # the first use may be under `jax.jit`, whose tracers must not be cached
            return replicate(build_index_maps(self.config, self.retained_units, self.mesh.shape["model"]), self.mesh)

    @functools.cached_property
    def network(self) -> T5:
        """The Flax module."""
        with jax.ensure_compile_time_eval():
            return T5(self.config, self.weights, self.index_maps, self.standing_interventions)

    def __repr__(self) -> str:
        hooks = f", standing_interventions={len(self.standing_interventions)}" if self.standing_interventions else ""
        return f"Model({self.config}, dtype={self.dtype}, mesh={dict(self.mesh.shape)}{hooks})"

    def intervene(self, *, mask: Mask | None = None, interventions: Interventions = ()) -> "Model":
        """Creates a model that applies a mask and interventions in every call, study and training step.

        They come after those that this model already has, and before those that a call is given.

        Args:
            mask: A `HeadMask`, a `NeuronMask` or their product.
            interventions: A `(Site, Hook)` pair or a list of them, applied after `mask`.

        Returns:
            The new model, which shares its weights with this one. This model is unchanged.
        """
        pairs = collect_interventions(self.config, mask, interventions)
        if not pairs:
            return self
        for site, hook in pairs:
            site.check_exists(self.config)
            if isinstance(hook, ActivationPatch) and hook.run_count > 1:
                raise UserError(
                    f"The patch at {site} has one source for each of {hook.run_count} questions, so it fits only a "
                    "call with those questions. Give it to that call, or patch from a cache of one question."
                )
        standing_mask = self.standing_mask
        if mask is not None:
            standing_mask = (standing_mask or type(mask).ones(self.config)) * mask
        standing_interventions = (*self.standing_interventions, *self._replicate_hooks(pairs))
        return dataclasses.replace(self, standing_mask=standing_mask, standing_interventions=standing_interventions)

    def remove_interventions(self) -> "Model":
        """Creates a model without the masks and interventions given to `intervene`.

        Returns:
            The new model, which shares its weights with this one.
        """
        return dataclasses.replace(self, standing_mask=None, standing_interventions=())

    def replace_params(self, weights: Mapping[str, ArrayLike]) -> "Model":
        """Creates a model with some weights replaced. This model is unchanged.

        Args:
            weights: By name, each with the shape that it has in `self.weights`. A NumPy array gets the dtype and
                sharding of the weight that it replaces; a JAX array is used as it is.

        Returns:
            The new model, which shares all other weights with this one.
        """
        updated = dict(self.weights)
        for name, value in weights.items():
            if name not in updated:
                raise UserError(f"This model has no weight {name!r}. model.weights has the names.")
            old = updated[name]
            if np.shape(value) != old.shape:
                raise UserError(f"The weight {name!r} has shape {old.shape}, and its replacement {np.shape(value)}.")
            if isinstance(value, jax.Array):
                updated[name] = value
            else:
                updated[name] = place_on_devices(np.asarray(value, old.dtype), old.sharding)
        return dataclasses.replace(self, weights=updated)

    def answer(
        self,
        questions: Iterable[PromptValues],
        *,
        mask: Mask | None = None,
        interventions: Interventions = (),
        max_answer_tokens: int | None = None,
    ) -> list[str]:
        """Answers questions by greedy decoding.

        Args:
            questions: A list of strings, or of dictionaries with the columns that the model's prompt names.
            mask: A `HeadMask`, a `NeuronMask` or their product.
            interventions: A `(Site, Hook)` pair or a list of them, applied after `mask`.
            max_answer_tokens: The length at which an answer is truncated. By default twice the longest input, from 32
                to 512.

        Returns:
            One answer for each question. For a question with a sentinel, it is the span that fills the sentinel.
        """
        tokenizer = self.text.required_tokenizer
        inputs = self.text.encode_questions(questions)
        if max_answer_tokens is None:
            max_answer_tokens = choose_limit_from_inputs(inputs)
        check_integer("max_answer_tokens", max_answer_tokens, 1, ANSWER_TOKENS_CEILING)
        check_inputs(self.text, inputs)
        examples = [TokenizedExample(token_ids) for token_ids in inputs]
        outputs = self.run(examples, mask=mask, interventions=interventions, max_answer_tokens=max_answer_tokens)
        spans = [locate_answer(tokenizer, *pair) for pair in zip(inputs, outputs.answers, strict=True)]
        truncated = [f"question {index + 1}" for index, span in enumerate(spans) if not span.is_complete]
        warn_about_truncated_answers(truncated, len(spans), max_answer_tokens)
        return [decode_answer(tokenizer, span.ids, ids) for span, ids in zip(spans, inputs, strict=True)]

    def logits(
        self,
        input_ids: Int[ArrayLike, "batch input_length"],
        target_ids: Int[ArrayLike, "batch target_length"],
        *,
        mask: Mask | None = None,
        interventions: Interventions = (),
    ) -> Float[Array, "batch target_length vocab"]:
        """Computes teacher-forced logits. It needs no vocabulary, and works under `jax.grad` and `jax.jit`.

        Args:
            input_ids: `[batch, input_length]`, or rows of any lengths. The model's padding id is masked. If it is also
                the end id, only its repeats at the end of a row are.
            target_ids: `[batch, target_length]`, likewise.
            mask: A `HeadMask`, a `NeuronMask` or their product.
            interventions: A `(Site, Hook)` pair or a list of them, applied after `mask`.

        Returns:
            `[batch, target_length, vocab]`: at each position, the logits for that token of the target.
        """
        inputs, input_mask = self._pad_id_rows(input_ids)
        targets, target_mask = self._pad_id_rows(target_ids)
        if len(inputs) != len(targets):
            raise UserError(f"There are {len(inputs)} rows of input ids and {len(targets)} rows of target ids.")
        hooks = collect_interventions(self.config, mask, interventions)
        if not isinstance(inputs, jax.core.Tracer):
            rows = [row[is_token].tolist() for row, is_token in zip(np.asarray(inputs), input_mask, strict=True)]
            hooks = self._bind_hooks(hooks, [remove_padding(row, self.text.special_ids) for row in rows])
        schedule = HookSchedule(self.config, hooks)
        sequences = _flatten_padded_rows(inputs, input_mask, targets, target_mask, self.batcher)
        batch = Batch(np.arange(len(inputs)), *sequences)
        states = run_forward(self.network, batch, schedule).states
        return _compute_padded_logits(self.network.unembedding, states, batch.decoder_layout)[: len(targets)]

    def to_tokens(
        self, text: PromptValues | Iterable[PromptValues], *, apply_prompt: bool = True
    ) -> Int[np.ndarray, "batch length"]:
        """Tokenises questions as `answer` does.

        Args:
            text: A question or a list of them.
            apply_prompt: Whether to put each in the model's prompt. Use False for answers.

        Returns:
            `[batch, length]`: the token ids, with the end token, and then the padding id.
        """
        return pad_rows(tokenize_rows(self.text, text, "text", apply_prompt=apply_prompt), self.text.special_ids.pad)

    def to_str_tokens(self, text: TextOrIds, *, apply_prompt: bool = True) -> list[str] | list[list[str]]:
        """Splits a question into the tokens that the model reads.

        Args:
            text: A question or its token ids, or a list of either.
            apply_prompt: Whether to put a question in the model's prompt. Use False for answers.

        Returns:
            The text of each token, or for a list of questions one such list each. A notebook shows the positions.
        """
        rows = tokenize_rows(self.text, text, "text", apply_prompt=apply_prompt, keep_padding=True)
        labels: Any = [TokenList(self.text.required_tokenizer.get_token_labels(row)) for row in rows]
        return labels[0] if is_single_row(text) else labels

    def to_string(self, token_ids: TextOrIds) -> str | list[str]:
        """Converts token ids to text, up to the end token.

        Args:
            token_ids: One id, one row of ids, or several rows.

        Returns:
            The text, or for several rows a list of texts.
        """
        texts = self.text.decode(list_id_rows(token_ids, "token_ids"))
        return texts[0] if is_single_row(token_ids) else texts

    def predict_top_k(
        self,
        question: TextOrIds,
        prefix: TextOrIds = "",
        k: int = 10,
        *,
        mask: Mask | None = None,
        interventions: Interventions = (),
    ) -> "pd.DataFrame":
        """Lists the likeliest next tokens of an answer.

        Args:
            question: Text, which is put in the model's prompt, or token ids.
            prefix: The answer so far, as text or as token ids.
            k: The number of tokens.
            mask: A `HeadMask`, a `NeuronMask` or their product.
            interventions: A `(Site, Hook)` pair or a list of them, applied after `mask`.

        Returns:
            One row for each token, the likeliest first, with the columns `token`, `token_id` and `probability`.
        """
        check_integer("k", k, 1, self.config.vocab_size)
        examples = [build_prefix_example(self, question, prefix)]
        hooks = self.place_interventions(mask, interventions, examples)
        logits, _ = record_activations(self, self.network, examples, hooks)
        return build_top_k_table(logits[0, -1], k, self.text.required_tokenizer)

    def run_with_cache(
        self,
        questions: TextOrIds,
        targets: TextOrIds | None = None,
        *,
        names_filter: NamesFilter = None,
        mask: Mask | None = None,
        interventions: Interventions = (),
    ) -> tuple[Float[np.ndarray, "batch position vocab"], ActivationCache]:
        """Runs the model, teacher-forced, and keeps its activations.

        Args:
            questions: Text, which is put in the model's prompt, or token ids; one question or a list of any lengths.
            targets: One answer for each question, likewise. By default, the model's own answers under `mask` and
                `interventions`.
            names_filter: The activations to keep: a `Site`, a TransformerLens name, a list of them, or a function
                from such a name to whether to keep it. By default, all.
            mask: A `HeadMask`, a `NeuronMask` or their product.
            interventions: A `(Site, Hook)` pair or a list of them, applied after `mask`.

        Returns:
            The logits, `[batch, position, vocab]`, for each token of the target and zero at padding; and the
            `ActivationCache`.

        Raises:
            UserError: The activations would not fit in memory.
        """
        sites = select_sites(self.network, names_filter)
        user_hooks = collect_interventions(self.config, None, interventions)
        captured_sites = list_captured_sites(sites, {site for site, _ in (*self.standing_interventions, *user_hooks)})
        examples = self._build_examples(questions, targets, captured_sites, mask, user_hooks)
        hooks = self.place_interventions(mask, user_hooks, examples)
        logits, recording = record_activations(self, self.network, examples, hooks, captured_sites)
        applied_hooks = [*self.standing_interventions, *hooks]
        return logits, ActivationCache(self, self.weights, examples, recording, sites, applied_hooks)

    def run_with_hooks(
        self,
        questions: TextOrIds,
        targets: TextOrIds | None = None,
        fwd_hooks: Iterable[tuple[NamesFilter, HookFunction]] = (),
        *,
        mask: Mask | None = None,
        interventions: Interventions = (),
    ) -> Float[np.ndarray, "batch position vocab"]:
        """Runs the model, teacher-forced, and calls plain functions on its activations.

        Args:
            questions: As for `run_with_cache`.
            targets: As for `run_with_cache`. The default answers are those without `fwd_hooks`.
            fwd_hooks: `(site, function)` pairs, in which `site` is anything that `names_filter` accepts.
                `function(value, hook)` gets a JAX array with the shape that the cache has, and an object with the
                attributes `site`, `name` and `layer()`. It returns the new activation, or None to keep it.
            mask: A `HeadMask`, a `NeuronMask` or their product.
            interventions: A `(Site, Hook)` pair or a list of them, applied after `mask` and before `fwd_hooks`.

        Returns:
            `[batch, position, vocab]`: the logits for each token of the target, and zero at padding.
        """
        functions = resolve_hook_functions(self.network, fwd_hooks)
        user_hooks = collect_interventions(self.config, None, interventions)
        examples = self._build_examples(questions, targets, [], mask, user_hooks)
        hooks = self.place_interventions(mask, user_hooks, examples)
        return record_activations(self, self.network, examples, hooks, functions=functions)[0]

    def run(
        self,
        examples: Sequence[TokenizedExample],
        *,
        mask: Mask | None = None,
        interventions: Interventions = (),
        **options: Any,
    ) -> ModelOutputs:
        """Returns `run_examples` of `examples` with its `options`, under `mask` and then `interventions`."""
        hooks = self.place_interventions(mask, interventions, examples)
        return run_examples(self, self.network, examples, interventions=hooks, **options)

    def place_interventions(
        self, mask: Mask | None = None, interventions: Interventions = (), examples: Sequence[TokenizedExample] = ()
    ) -> Interventions:
        """Returns the hooks of `mask` and `interventions`, validated, bound to any `examples` and on the devices.

        Without a head mask it adds one of ones, so that the first real one needs no compilation.
        """
        hooks = collect_interventions(self.config, mask, interventions)
        if len(examples):
            hooks = self._bind_hooks(hooks, [example.inputs for example in examples])
        return [*([] if isinstance(mask, HeadMask) else self._default_hooks), *self._replicate_hooks(hooks)]

    @functools.cached_property
    def _default_hooks(self) -> Interventions:
        with jax.ensure_compile_time_eval():
            return self._replicate_hooks(HeadMask.ones(self.config).to_interventions(self.config))

    def _bind_hooks(self, hooks: Interventions, inputs: Sequence[Sequence[int]]) -> Interventions:
        for site, hook in self.standing_interventions:  # these depend on no question's index, so this only validates
            hook.bind_inputs(site, inputs)
        return [(site, hook.bind_inputs(site, inputs)) for site, hook in hooks]

    def _replicate_hooks(self, hooks: Interventions) -> Interventions:
        sharding = get_replicated_sharding(self.mesh)

        def replicate_array(value: Any) -> Array:
            is_placed = isinstance(value, jax.core.Tracer) or getattr(value, "sharding", None) == sharding
            return value if is_placed else replicate(value, self.mesh)

        return [(site, jax.tree.map(replicate_array, hook)) for site, hook in hooks]

    def _build_examples(
        self,
        questions: TextOrIds,
        targets: TextOrIds | None,
        sites: Sequence[Site],
        mask: Mask | None,
        interventions: Interventions,
    ) -> list[TokenizedExample]:
        """Returns the tokenised examples, after checking that their logits and activations at `sites` fit in memory."""
        inputs = tokenize_inputs(self, questions)
        if targets is not None:
            examples = list(map(TokenizedExample, inputs, tokenize_targets(self, targets, len(inputs))))
        else:
            shortest_examples = [TokenizedExample(row, [self.text.special_ids.eos]) for row in inputs]
            check_recording_fits(self, shortest_examples, sites)  # before the slow decoding
            limit = choose_limit_from_inputs(inputs)
            examples = [TokenizedExample(row) for row in inputs]
            answers = self.run(examples, mask=mask, interventions=interventions, max_answer_tokens=limit).answers
            examples = list(map(TokenizedExample, inputs, convert_answers_to_targets(self, answers)))
        check_recording_fits(self, examples, sites)
        return examples

    def _pad_id_rows(self, rows: Any) -> tuple[Array, np.ndarray]:
        """Returns `rows` as a validated array, and a mask that is False where a row was extended."""
        lengths = None
        is_list = isinstance(rows, list | tuple)
        if is_list and all(isinstance(row, list | tuple) or getattr(row, "ndim", 0) == 1 for row in rows):
            lengths = [len(row) for row in rows]
            length = max(lengths, default=0)
            rows = [[*row, *[self.text.special_ids.pad] * (length - len(row))] for row in rows]
        try:
            ids = jnp.asarray(rows)
        except (TypeError, ValueError, OverflowError) as error:
            raise UserError(f"Give rows of token ids, as model.text.encode returns them, not {rows!r:.60}.") from error
        if ids.ndim != 2 or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise UserError(
                f"Token ids must be integers of shape [batch, length], not {ids.dtype} of shape {ids.shape}."
            )
        if not isinstance(ids, jax.core.Tracer):  # JAX would silently clamp an id that is out of range
            values = np.asarray(ids)
            if values.min() < 0 or values.max() >= self.config.vocab_size:
                raise UserError(f"Token ids must be from 0 to {self.config.vocab_size - 1} for this model.")
        return ids, np.arange(ids.shape[1]) < np.array(lengths or [ids.shape[1]] * len(ids))[:, None]


@jax.jit(static_argnums=4)
def _flatten_padded_rows(
    inputs: Array, input_mask: np.ndarray, targets: Array, target_mask: np.ndarray, batcher: Batcher
) -> list[PackedSequences]:
    """Returns the encoder's and the decoder's inputs. Unlike `Batcher.build_batches`, this accepts traced ids."""
    group_count, special_ids = batcher.group_count, batcher.special_ids

    def split_into_groups(rows: Array) -> Array:
        return jnp.pad(rows, [(0, -len(rows) % group_count), (0, 0)]).reshape(group_count, -1, rows.shape[1])

    def find_tokens(ids: Array) -> Array:
        is_token = ids != special_ids.pad
        if special_ids.pad != special_ids.eos:
            return is_token
        positions = jnp.arange(ids.shape[1])
        return positions <= jnp.where(is_token, positions + 1, 0).max(axis=1, keepdims=True)  # the end token's position

    input_tokens = split_into_groups(find_tokens(inputs) & input_mask)
    target_tokens = split_into_groups(find_tokens(targets) & target_mask)
    inputs, targets = split_into_groups(inputs), split_into_groups(targets)
    shifted = jnp.pad(targets, [(0, 0), (0, 0), (1, 0)], constant_values=special_ids.decoder_start)[..., :-1]
    create_layout = functools.partial(
        Layout,
        start_positions=jnp.zeros(inputs.shape[:2], jnp.int32),
        seeds=derive_example_seeds(jnp.where(input_tokens, inputs, 0)),
        mesh=batcher.mesh,
    )
    return [
        PackedSequences(inputs.reshape(group_count, -1), create_layout(token_mask=input_tokens)),
        PackedSequences(shifted.reshape(group_count, -1), create_layout(token_mask=target_tokens)),
    ]


@jax.jit
def _compute_padded_logits(
    unembedding: Unembedding, states: ResidualStream, layout: Layout
) -> Float[Array, "rows length vocab"]:
    logits = layout.spread(unembedding(states, layout))
    return layout.replicate(logits.reshape(-1, *logits.shape[2:]))


def check_model(model: object) -> None:
    """Raises `UserError` unless `model` is a `Model`."""
    if not isinstance(model, Model):
        raise UserError(f"model must be the result of t5peek.load, not a {type(model).__name__}.")
