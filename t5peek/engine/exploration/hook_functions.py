"""Plain Python functions as hooks, as TransformerLens has them."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Int

from t5peek.common.errors import UserError
from t5peek.engine.exploration.site_names import list_hook_names, select_sites
from t5peek.engine.exploration.unpacking import PackedActivation, Unpacker
from t5peek.engine.sharding import gather_to_host, place_on_devices
from t5peek.nn.hooks import Hook, HookContext, Site
from t5peek.nn.network import T5


class HookPoint(NamedTuple):
    """The second argument of a hook function.

    Attributes:
        site: Of the activation.
        name: TransformerLens's name for it.
    """

    site: Site
    name: str

    def layer(self) -> int:
        """Returns the site's layer."""
        return self.site.layer


HookFunction = Callable[..., ArrayLike | None]


def resolve_hook_functions(network: T5, fwd_hooks: Any) -> list[tuple[Site, HookFunction]]:
    """Returns one pair for each site of `network` that an entry of `fwd_hooks` selects."""
    functions = []
    for pair in fwd_hooks if isinstance(fwd_hooks, Iterable) else [fwd_hooks]:
        if not (isinstance(pair, list | tuple) and len(pair) == 2 and callable(pair[1])):
            raise UserError(
                f"fwd_hooks must be a list of (site, function) pairs, and it has {pair!r:.60}. "
                "Give a t5peek.Hook in interventions."
            )
        function = _adapt_function(pair[1])
        functions += [(site, function) for site in select_sites(network, pair[0], "fwd_hooks")]
    return functions


def _adapt_function(function: HookFunction) -> HookFunction:
    """TransformerLens passes `hook` by keyword, so its users' partial functions may have it at any index."""
    try:
        parameter = inspect.signature(function).parameters.get("hook")
    except ValueError:  # some built-in functions have no signature
        return function
    if parameter is None or parameter.kind is not parameter.KEYWORD_ONLY:
        return function
    return lambda value, hook: function(value, hook=hook)


class FunctionHook(Hook):
    """Calls a function on the unpacked activation of a whole batch.

    Attributes:
        indices: The `indices` of the `Batch`.
        function: Takes the activation and a `HookPoint`.
        site: Where the hook is applied.
        unpacker: For the batch's examples.
    """

    is_traceable: ClassVar[bool] = False

    indices: Int[np.ndarray, "groups examples"]
    function: HookFunction = dataclasses.field(metadata={"static": True})
    site: Site = dataclasses.field(metadata={"static": True})
    unpacker: Unpacker = dataclasses.field(metadata={"static": True})

    def edit(self, value: Array, context: HookContext) -> Array:
        name = list_hook_names(self.site)[0]
        batch = PackedActivation(self.indices, gather_to_host(value, context.layout.mesh))
        unpacked = jax.device_put(self.unpacker.unpack(self.site, [batch]))
        result = self.function(unpacked, HookPoint(self.site, name))
        if result is None or result is unpacked:
            return value
        edited = np.asarray(result)
        if edited.shape != unpacked.shape:
            raise UserError(
                f"The hook function at {name} returned the shape {edited.shape}. Return an array of the activation's "
                f"shape, {unpacked.shape}, or None."
            )
        return place_on_devices(self.unpacker.pack(self.site, edited, batch), value.sharding)
