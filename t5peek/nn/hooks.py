"""Sites, which name the network's activations, and hooks, which edit or read them."""

import collections
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple, dataclass_transform

import jax
from jaxtyping import Array, Float

from t5peek.common.errors import UserError
from t5peek.nn.config import STACKS, Stack, T5Config
from t5peek.nn.layout import Layout
from t5peek.nn.sublayers import BLOCK_SUBLAYERS, CROSS_ATTENTION, HEADS, NEURONS, SUBLAYERS, SublayerId, UnitKind
from t5peek.nn.units import IDENTITY_INDEX_MAP, UnitIndexMap


class SiteGroup(NamedTuple):
    """The sites that share a value of `Site.sublayer`: those of a sublayer, an embedding or a final norm."""

    stack: Stack
    names: tuple[str, ...]
    is_in_block: bool

    def get_layer_count(self, config: T5Config) -> int:
        """Returns the number of layers in which these sites exist under `config`."""
        return config.get_layer_count(self.stack) if self.is_in_block else 1

    def list_names(self, config: T5Config) -> list[str]:
        """Returns those of `names` that exist under `config`."""
        return [name for name in self.names if config.gated or name != "wi_linear"]


ATTENTION_MATRICES = ("scores", "pattern")
_INPUT_NAMES = ("residual", "norm_scale", "normalized")
_UNIT_NAMES = {HEADS: ("q", "k", "v", *ATTENTION_MATRICES, "head", "result"), NEURONS: ("wi", "wi_linear", "hidden")}
_UNIT_KINDS_BY_NAME = {name: kind for kind, names in _UNIT_NAMES.items() for name in names}
_SITE_NAMES = {
    HEADS: (*_INPUT_NAMES, *_UNIT_NAMES[HEADS], "output"),
    NEURONS: (*_INPUT_NAMES, *_UNIT_NAMES[NEURONS], "output", "after"),
}
SITE_GROUPS = {
    **{name: SiteGroup(sublayer.stack, _SITE_NAMES[sublayer.unit_kind], True) for name, sublayer in SUBLAYERS.items()},
    **{f"{stack}_embedding": SiteGroup(stack, ("output",), False) for stack in STACKS},
    **{f"{stack}_final": SiteGroup(stack, (*_INPUT_NAMES, "output"), False) for stack in STACKS},
}


class Site(NamedTuple):
    """The name of an activation. Activations are packed, `[groups, tokens, ...]`, and end in these axes.

    - `residual` (the stream that enters the sublayer), `output` (what the sublayer adds) and, in a feed-forward
      sublayer, `after` (the stream that leaves the layer): `d_model`
    - `norm_scale` (the root mean square of `residual`): `1`
    - `normalized` (`residual` over `norm_scale`, before the norm's weight): `d_model`
    - `q`, `k`, `v` and `head` (the paper's z): `heads, d_kv`
    - `result` (each head's part of `output`): `heads, d_model`
    - `wi` and `wi_linear` (the outputs of those projections) and `hidden` (the neurons): `d_ff`

    Only `scores` (with the position bias, before masking) and `pattern` (the attention weights) are padded:
    `[groups, examples, heads, queries, keys]`.

    Attributes:
        sublayer: `encoder`, `decoder`, `cross`, `encoder_ff`, `decoder_ff`; or, with only layer 0, `encoder_embedding`,
            `decoder_embedding`, `encoder_final` or `decoder_final`.
        layer: From 0.
        name: One of the names above.
    """

    sublayer: str
    layer: int
    name: str

    @classmethod
    def in_sublayer(cls, sublayer_id: SublayerId, name: str) -> "Site":
        """Returns the site `name` of `sublayer_id`."""
        return cls(sublayer_id.sublayer.name, sublayer_id.layer, name)

    @property
    def stack(self) -> Stack:
        """The stack that the site is in."""
        return SITE_GROUPS[self.sublayer].stack

    @property
    def token_stack(self) -> Stack:
        """The stack whose tokens the activation is of. Cross-attention's keys and values are of the encoder's."""
        return "encoder" if self.sublayer == CROSS_ATTENTION.name and self.name in ("k", "v") else self.stack

    @property
    def unit_kind(self) -> UnitKind | None:
        """Heads or neurons, if the activation has an axis of them."""
        return _UNIT_KINDS_BY_NAME.get(self.name)

    def check_exists(self, config: T5Config) -> None:
        """Raises `UserError` unless a model with `config` has this site."""
        if self.sublayer not in SITE_GROUPS:
            raise UserError(f"{self} names no sublayer. The sublayers are {', '.join(SITE_GROUPS)}.")
        group = SITE_GROUPS[self.sublayer]
        layer_count = group.get_layer_count(config)
        names = group.list_names(config)
        if self.name not in names or not 0 <= self.layer < layer_count:
            raise UserError(
                f"{self} is not in this model. Use a layer below {layer_count} and one of {', '.join(names)}."
            )


def list_sites(config: T5Config) -> list[Site]:
    """Returns every site of a model with `config`, in the order of the forward pass."""
    sites = []
    for stack in STACKS:
        blocks = itertools.product(range(config.get_layer_count(stack)), BLOCK_SUBLAYERS[stack])
        groups = [
            (f"{stack}_embedding", 0),
            *((sublayer.name, layer) for layer, sublayer in blocks),
            (f"{stack}_final", 0),
        ]
        sites += [Site(group, layer, name) for group, layer in groups for name in SITE_GROUPS[group].list_names(config)]
    return sites


class Projection(NamedTuple):
    """The operands of the matrix product that gave an activation, and the index map of the kernel's units."""

    inputs: Float[Array, "groups tokens *features"]
    kernel: Array
    units: UnitIndexMap


@dataclasses.dataclass(frozen=True)
class HookContext:
    """What a hook receives besides the activation.

    Attributes:
        name: The site's name, such as `head`.
        layout: Converts between packed and padded tokens.
        unedited: The activation before any hook of this site, except the model's standing interventions.
        units: The heads or neurons on the activation's third axis, of which a compact model lacks some.
        projection: The product that gave the activation, if it is the output of one.
    """

    name: str
    layout: Layout
    unedited: Array
    units: UnitIndexMap
    projection: Projection | None


@dataclass_transform(frozen_default=True)
class Hook:
    """Edits or reads an activation. Subclasses are dataclasses and pytrees, so new values never recompile."""

    is_traceable: ClassVar[bool] = True  # if not, the block that has the hook runs without `jax.jit`

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))

    def edit(self, value: Array, context: HookContext) -> Array:
        """Computes the activation that the network continues with.

        Args:
            value: The activation after the site's earlier hooks. `Site` lists its shape.
            context: The token layout, and more about the site.

        Returns:
            An array with the shape of `value`.
        """
        return value

    def read(self, value: Array, context: HookContext) -> Array | None:
        """Returns this hook's output, if it has one, from the edited `value` and its `context`."""
        return None

    def bind_inputs(self, site: Site, inputs: Sequence[Sequence[int]]) -> "Hook":
        """Returns the hook to apply at `site` in a call whose questions have the token ids `inputs`."""
        return self


Interventions = Sequence[tuple[Site, Hook]]  # the hooks of one site apply in order
HookOutputs = dict[Site, list[Array]]

# By sublayer and site name. They hold no layer index, so all layers share one compiled program.
LayerHooks = dict[tuple[str, str], list[Hook]]
LayerOutputs = dict[tuple[str, str], list[Array]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HookList:
    """Interventions as an argument of a compiled program, in which the sites are static and the hooks are data."""

    sites: tuple[Site, ...] = dataclasses.field(metadata={"static": True})
    hooks: list[Hook]

    @classmethod
    def from_pairs(cls, interventions: Interventions) -> "HookList":
        """Returns `interventions` as a pytree."""
        return cls(tuple(site for site, _ in interventions), [hook for _, hook in interventions])

    @property
    def pairs(self) -> Interventions:
        """The interventions."""
        return list(zip(self.sites, self.hooks, strict=True))


class HookSchedule:
    """Groups interventions by the compiled call that applies them, and collects their outputs.

    Attributes:
        hooks_by_call: The hooks, by the arguments of `get_hooks`.
        outputs: What each site's reading hooks have returned, in order.
        first_layers: By stack, the layer to start at. A hook must then overwrite the stream that enters it.
    """

    def __init__(
        self, config: T5Config, interventions: Interventions = (), first_layers: Mapping[str, int] = {}
    ) -> None:
        self.outputs: HookOutputs = {}
        self.first_layers = first_layers
        self.hooks_by_call: dict[tuple[str, int], LayerHooks] = collections.defaultdict(dict)
        for site, hook in interventions:
            site.check_exists(config)
            is_block_call = SITE_GROUPS[site.sublayer].is_in_block and site.token_stack == site.stack
            call = f"{site.stack}_block" if is_block_call else site.sublayer
            self.hooks_by_call[call, site.layer].setdefault((site.sublayer, site.name), []).append(hook)

    def get_hooks(self, call: str, layer: int) -> LayerHooks:
        """Returns the hooks in `layer` of `call`: `STACK_block`, `STACK_embedding`, `STACK_final` or `cross`."""
        return self.hooks_by_call.get((call, layer), {})

    def add_outputs(self, layer: int, outputs: LayerOutputs) -> None:
        """Records the `outputs` of the hooks in `layer`."""
        self.outputs |= {Site(sublayer, layer, name): values for (sublayer, name), values in outputs.items()}


@dataclasses.dataclass(frozen=True)
class HookRunner:
    """Applies the hooks of one compiled call, and collects their outputs."""

    hooks: LayerHooks
    layout: Layout
    standing_hooks: LayerHooks = dataclasses.field(default_factory=dict)
    outputs: LayerOutputs = dataclasses.field(default_factory=dict)

    def has_hooks(self, sublayer: str, name: str) -> bool:
        """Returns whether the site `sublayer`, `name` has a hook. Some activations are computed only if it has."""
        return (sublayer, name) in self.hooks or (sublayer, name) in self.standing_hooks

    def apply_hooks(
        self,
        sublayer: str,
        name: str,
        value: Array,
        units: UnitIndexMap = IDENTITY_INDEX_MAP,
        projection: Projection | None = None,
    ) -> Array:
        """Returns `value` after the hooks of the site `sublayer`, `name`. See `HookContext` for the rest."""
        context = HookContext(name, self.layout, value, units, projection)
        for hook in self.standing_hooks.get((sublayer, name), ()):
            value = hook.edit(value, context)
        context = dataclasses.replace(context, unedited=value)
        for hook in self.hooks.get((sublayer, name), ()):
            value = hook.edit(value, context)
            if (output := hook.read(value, context)) is not None:
                self.outputs.setdefault((sublayer, name), []).append(output)
        return value
