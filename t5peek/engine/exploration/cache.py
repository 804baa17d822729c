"""The activations of a run, by site."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from t5peek.common.arguments import check_choice, check_integer
from t5peek.common.errors import UserError
from t5peek.common.views.attention import AttentionMap, AttentionView
from t5peek.common.views.tokens import TokenList
from t5peek.engine.batching import TokenizedExample
from t5peek.engine.exploration import decomposition
from t5peek.engine.exploration.decomposition import LogitAttribution, ResidualComponents
from t5peek.engine.exploration.recording import Recording, count_bytes, get_available_bytes
from t5peek.engine.exploration.site_names import SiteKey, resolve_site
from t5peek.engine.exploration.token_rows import TextOrIds, list_id_rows, pad_rows
from t5peek.engine.exploration.unpacking import get_key_stack
from t5peek.engine.model_spec import ModelSpec
from t5peek.engine.sharding import gather_to_host
from t5peek.nn.config import STACKS, Stack
from t5peek.nn.hooks import Interventions, Site
from t5peek.nn.interventions import Scale
from t5peek.nn.parameters import get_unit_axis
from t5peek.nn.sublayers import CROSS_ATTENTION, HEADS, SUBLAYERS, SublayerId

if TYPE_CHECKING:
    import pandas as pd


class MissingActivationError(UserError, KeyError):
    """A cache lacks an activation."""

    __str__ = Exception.__str__  # that of `KeyError` would quote the message


def list_captured_sites(sites: Sequence[Site], edited_sites: Collection[Site]) -> list[Site]:
    """Returns what a run must capture for a cache of `sites`, given that it has hooks at `edited_sites`.

    A `result` is many times the size of its `head`, so unless it was edited the cache computes it on access.
    """
    captured = [
        site._replace(name="head") if site.name == "result" and site not in edited_sites else site for site in sites
    ]
    return list(dict.fromkeys(captured))


class ActivationCache(Mapping[SiteKey, np.ndarray]):
    """The activations of `Model.run_with_cache`, by `Site` and by TransformerLens's name. Iteration gives the sites.

    Values are read-only float32 NumPy arrays, `[batch, position, ...]` with the last axes that `Site` lists; `scores`
    and `pattern` are `[batch, head, query, key]`. They are zero at padding and for the units that a compact model
    lacks, except that `scores` is minus infinity at the keys that a token cannot attend to.

    Attributes:
        config: The model's architecture.
        input_ids: `[batch, position]`, the questions, followed by the padding id.
        target_ids: `[batch, position]`, likewise. The decoder's position `i` predicts token `i`, and reads the one
            before it.
        edited_sites: The sites at which the run had interventions.
    """

    def __init__(
        self,
        spec: ModelSpec,
        weights: Mapping[str, Array],
        examples: Sequence[TokenizedExample],
        recording: Recording,
        sites: Sequence[Site],
        interventions: Interventions,
    ) -> None:
        self.config = spec.config
        self.input_ids = pad_rows([example.inputs for example in examples], spec.text.special_ids.pad)
        self.target_ids = pad_rows([example.target for example in examples], spec.text.special_ids.pad)
        self.edited_sites: Collection[Site] = {site for site, _ in interventions}
        self._interventions = interventions
        self._spec = spec
        self._weights = weights
        self._examples = examples
        self._recording = recording
        self._sites = dict.fromkeys(sites)
        self._unpacked: dict[Site, np.ndarray] = {}

    def __getitem__(self, key: SiteKey) -> np.ndarray:
        try:
            site = resolve_site(self.config, key)
        except UserError as error:
            raise MissingActivationError(str(error)) from None
        if site not in self._sites:
            raise MissingActivationError(f"This cache lacks {site}. Add it to names_filter in run_with_cache.")
        if site.name == "result" and site not in self.edited_sites:
            return decomposition.compute_head_results(
                self._unpack(site._replace(name="head")), self.read_kernel(site, "o")
            )
        return self._unpack(site)

    def __contains__(self, key: object) -> bool:
        try:
            return resolve_site(self.config, key) in self._sites
        except UserError:
            return False

    def __iter__(self) -> Iterator[Site]:
        return iter(self._sites)

    def __len__(self) -> int:
        return len(self._sites)

    def __repr__(self) -> str:
        shapes = f"input_ids={self.input_ids.shape}, target_ids={self.target_ids.shape}"
        return f"ActivationCache({len(self):,} activations, {shapes})"

    def get_token_mask(self, stack: Stack = "encoder") -> Bool[np.ndarray, "batch position"]:
        """Finds the padding.

        Args:
            stack: `encoder` for the questions' tokens, or `decoder` for the targets'.

        Returns:
            `[batch, position]`, False at padding.
        """
        check_choice("stack", stack, STACKS)
        lengths = np.array(self._recording.unpacker.lengths[stack])
        return np.arange(lengths.max()) < lengths[:, None]

    def get_str_tokens(self, stack: Stack = "encoder", example: int = 0) -> list[str]:
        """Labels the positions of one example.

        Args:
            stack: `encoder` for the question's tokens, or `decoder` for the target's, which its positions predict.
            example: The index in the batch.

        Returns:
            The text of each token, or its id if the model has no tokenizer.
        """
        check_choice("stack", stack, STACKS)
        check_integer("example", example, 0, len(self._examples) - 1)
        return self._label_tokens(self._examples[example][STACKS.index(stack)])

    def decompose_resid(self, layer: int | None = None, *, stack: Stack = "decoder") -> ResidualComponents:
        """Splits the residual stream into the embedding and the sublayers' outputs, which add up to it.

        Args:
            layer: The layer that the stream enters. By default, the stream that leaves the last one.
            stack: `encoder` or `decoder`.

        Returns:
            The components, labelled such as `embed`, `3_cross_attn_out` and `3_mlp_out`. An intervention on the stream
            itself is a further component, whose label ends in `_edit`.
        """
        return decomposition.decompose_stream(self, stack, self._check_layer(stack, layer))

    def accumulated_resid(
        self, layer: int | None = None, *, stack: Stack = "decoder", incl_mid: bool = False
    ) -> ResidualComponents:
        """Lists the residual stream as it enters each layer, for a logit lens.

        Args:
            layer: The last layer whose incoming stream is listed. By default, all, and then the final stream.
            stack: `encoder` or `decoder`.
            incl_mid: Whether to list the stream between the sublayers of a layer too.

        Returns:
            The streams, labelled such as `3_pre`, `3_mid` and `final_post`.
        """
        return decomposition.accumulate_stream(self, stack, self._check_layer(stack, layer), incl_mid)

    def stack_head_results(self, layer: int | None = None, *, stack: Stack = "decoder") -> ResidualComponents:
        """Lists what each attention head adds to the residual stream.

        Args:
            layer: Only the heads of earlier layers are listed. By default, all.
            stack: `encoder`, or `decoder` for its self-attention and cross-attention.

        Returns:
            The heads' results, labelled such as `L3H5` and, for cross-attention, `L3H5_cross`.
        """
        layer_count = self._check_layer(stack, layer)
        sublayer_count = layer_count * sum(sublayer.stack == stack for sublayer in HEADS.sublayers)
        required_bytes = sublayer_count * count_bytes(self._recording.unpacker, [Site(stack, 0, "result")])
        if required_bytes > get_available_bytes(self._spec):
            raise UserError(
                f"The heads' results need {required_bytes / 1e9:.3g} GB, which is more than is available. Cache fewer "
                "questions, or read one sublayer's 'result' at a time."
            )
        return decomposition.stack_head_results(self, stack, layer_count)

    def logit_attrs(
        self, components: ResidualComponents, tokens: TextOrIds | None = None, incorrect_tokens: TextOrIds | None = None
    ) -> LogitAttribution:
        """Computes each component's direct contribution to a logit, with the final norms' scales held fixed.

        The decoder's `decompose_resid` adds up to the logit. The encoder's components reach it through the values of
        cross-attention, with the patterns held fixed, and add up to the contribution of all cross-attention heads.

        Args:
            components: From `decompose_resid`, `accumulated_resid` or `stack_head_results`.
            tokens: Whose logit is explained: one token, as text or id; one for each example; or ids of shape
                `[batch, position]`. By default the targets.
            incorrect_tokens: If given, the difference from the logits of these is explained.

        Returns:
            The contributions, `[component, batch, position]`, for the positions of the targets.
        """
        if not isinstance(components, ResidualComponents):
            raise UserError("components must come from decompose_resid, accumulated_resid or stack_head_results.")
        token_ids = self.target_ids if tokens is None else self._resolve_tokens(tokens, "tokens")
        output_matrix = decomposition.read_output_matrix(self)
        directions = output_matrix[token_ids].astype(np.float32)
        if incorrect_tokens is not None:
            directions -= output_matrix[self._resolve_tokens(incorrect_tokens, "incorrect_tokens")]
        values = decomposition.attribute_logits(self, components, directions)
        rows = [row[is_token].tolist() for row, is_token in zip(token_ids, self.get_token_mask("decoder"), strict=True)]
        return LogitAttribution(values, components.labels, [self._label_tokens(row) for row in rows])

    def apply_logit_lens(self, example: int = 0) -> "pd.DataFrame":
        """Reads a prediction from the decoder's stream at each layer, through the final norm and the output matrix.

        Args:
            example: The index in the batch.

        Returns:
            One row for each `component` of `accumulated_resid` and each `position`, with the likeliest `token` and its
            `probability`, and the `target` token with its `target_probability` and `target_rank`, from 1.
        """
        check_integer("example", example, 0, len(self._examples) - 1)
        return decomposition.build_lens_table(self, example, self._examples[example].target, self._label_tokens)

    def show_attention(self, sublayer: str | None = None, layer: int | None = None, example: int = 0) -> AttentionView:
        """Creates an interactive view of attention patterns, which a notebook displays.

        Args:
            sublayer: `encoder`, `decoder` or `cross`. By default, all that the cache has.
            layer: By default, all that the cache has.
            example: The index in the batch.

        Returns:
            The view. Its method `to_html()` returns a page that needs no network.
        """
        if sublayer is not None:
            check_choice("sublayer", sublayer, [attention.name for attention in HEADS.sublayers])
        check_integer("example", example, 0, len(self._examples) - 1)
        inputs, target = self._examples[example]
        labels = {
            "encoder": self._label_tokens(inputs),
            "decoder": self._label_tokens([self._spec.text.special_ids.decoder_start, *target[:-1]]),
        }
        queries = {
            "encoder": labels["encoder"],
            "decoder": [
                f"{read} → {predicted}"
                for read, predicted in zip(labels["decoder"], self._label_tokens(target), strict=True)
            ],
        }
        maps = []
        for site in self:
            if site.name == "pattern" and sublayer in (None, site.sublayer) and layer in (None, site.layer):
                query_labels, key_labels = queries[site.stack], labels[get_key_stack(site)]
                pattern = self[site][example, :, : len(query_labels), : len(key_labels)]
                maps.append(AttentionMap(SUBLAYERS[site.sublayer].title, site.layer, query_labels, key_labels, pattern))
        if not maps:
            raise UserError(
                f"This cache has no attention pattern for sublayer={sublayer!r} and layer={layer!r}. Check the layer, "
                "and names_filter in run_with_cache."
            )
        return AttentionView(maps)

    def has_sublayer(self, sublayer_id: SublayerId) -> bool:
        """Returns whether the model has `sublayer_id`."""
        return sublayer_id.output_matrix in self._weights

    def compute_cross_head_factors(self, layer: int) -> Float[np.ndarray, " heads"]:
        """Returns the run's mask on the cross-attention of `layer`. Raises `UserError` if it had other edits there."""
        factors = np.ones(self.config.num_heads, np.float32)
        for site, hook in self._interventions:
            is_in_sublayer = (site.sublayer, site.layer) == (CROSS_ATTENTION.name, layer)
            if is_in_sublayer and site.name == HEADS.site and isinstance(hook, Scale):
                factors *= np.asarray(hook.factors)
            elif (is_in_sublayer and site.name in ("v", "head", "result", "output")) or (
                site.sublayer == "encoder_final" and site.name in ("normalized", "output")
            ):
                raise UserError(
                    f"The intervention at {site} lies between the encoder's components and the logits, so they cannot "
                    "be attributed. Run without it, or attribute the decoder's components."
                )
        return factors

    def read_weight(self, name: str) -> np.ndarray:
        """Returns the model's weight `name`, on the host."""
        return gather_to_host(self._weights[name], self._spec.mesh)

    def read_kernel(self, site: Site, matrix: str) -> Float[np.ndarray, "..."]:
        """Returns the weight `matrix` of the attention sublayer that has `site`, with zeros for pruned heads."""
        prefix = SublayerId(SUBLAYERS[site.sublayer], site.layer).weight_prefix
        kernel = self.read_weight(f"{prefix}/{matrix}").astype(np.float32, copy=False)
        retained = self._spec.retained_units.get(prefix)
        if retained is None:
            return kernel
        stored = np.moveaxis(kernel, get_unit_axis(matrix), 0)
        unpruned = np.zeros((self.config.num_heads, *stored.shape[1:]), np.float32)
        unpruned[retained] = stored[: len(retained)]
        return np.moveaxis(unpruned, 0, get_unit_axis(matrix))

    def _unpack(self, site: Site) -> np.ndarray:
        if site not in self._unpacked:
            values = self._recording.unpacker.unpack(site, self._recording.batches[site])
            values.flags.writeable = False
            self._unpacked[site] = values
            del self._recording.batches[site]
        return self._unpacked[site]

    def _check_layer(self, stack: Stack, layer: int | None) -> int:
        check_choice("stack", stack, STACKS)
        layer_count = self.config.get_layer_count(stack)
        if layer is None:
            return layer_count
        check_integer("layer", layer, -1, layer_count)
        return layer_count if layer == -1 else layer  # as in TransformerLens

    def _label_tokens(self, token_ids: Sequence[int]) -> list[str]:
        tokenizer = self._spec.text.tokenizer
        return TokenList(map(str, token_ids) if tokenizer is None else tokenizer.get_token_labels(token_ids))

    def _resolve_tokens(self, tokens: TextOrIds, parameter: str) -> Int[np.ndarray, "batch position"]:
        texts = [tokens] if isinstance(tokens, str) else tokens
        if isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts):
            rows = self._spec.text.required_tokenizer.encode_content(texts)
            for text, row in zip(texts, rows, strict=True):
                if len(row) != 1:
                    raise UserError(f"{text!r} in {parameter} is {len(row)} tokens, not one. Give a token id: {row}.")
        else:
            rows = list_id_rows(tokens, parameter)
            if len(rows) == 1 and np.ndim(tokens) == 1:  # type: ignore[arg-type]
                rows = [[token] for token in rows[0]]
        batch_size, length = self.target_ids.shape
        if len(rows) not in (1, batch_size) or {len(row) for row in rows} not in ({1}, {length}):
            raise UserError(
                f"{parameter} must be one token, one for each of the {batch_size} examples, or ids of shape "
                f"{self.target_ids.shape}."
            )
        check_integer(f"Each id in {parameter}", max(map(max, rows)), 0, self.config.vocab_size - 1)
        return np.broadcast_to(np.array(rows), self.target_ids.shape)
