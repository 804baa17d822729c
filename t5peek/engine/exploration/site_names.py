"""TransformerLens's names for sites, and the selection of sites by name."""

import difflib
import functools
from collections.abc import Callable, Iterable, Mapping

from t5peek.common.errors import UserError
from t5peek.nn.config import T5Config
from t5peek.nn.hooks import Site, list_sites
from t5peek.nn.network import T5
from t5peek.nn.sublayers import SUBLAYERS

SiteKey = Site | str
NamesFilter = SiteKey | Iterable[SiteKey] | Callable[[str], bool] | None

# By sublayer: TransformerLens's module and norm, and its hooks for the incoming stream and for the output.
_MODULES = {
    "encoder": ("attn", "ln1", "hook_resid_pre", "hook_attn_out"),
    "encoder_ff": ("mlp", "ln2", "hook_resid_mid", "hook_mlp_out"),
    "decoder": ("self_attn", "ln1", "hook_resid_pre", "hook_attn_out"),
    "cross": ("cross_attn", "ln2", "hook_resid_mid", "hook_cross_attn_out"),
    "decoder_ff": ("mlp", "ln3", "hook_resid_mid2", "hook_mlp_out"),
}
_NORM_HOOKS = {"residual": "hook_in", "norm_scale": "hook_scale", "normalized": "hook_normalized", "output": "hook_out"}
_UNIT_HOOKS = {
    "q": "hook_q",
    "k": "hook_k",
    "v": "hook_v",
    "scores": "hook_attn_scores",
    "pattern": "hook_pattern",
    "head": "hook_z",
    "result": "hook_result",
    "wi": "hook_pre",
    "wi_linear": "hook_pre_linear",
    "hidden": "hook_post",
}


def list_hook_names(site: Site) -> list[str]:
    """Returns TransformerLens's names for `site`, the usual one first."""
    if site.sublayer.endswith("_embedding"):  # TransformerLens has one name, whose hook runs in both stacks
        return [f"{site.stack}_embed.hook_out"]
    if site.sublayer.endswith("_final"):
        return [f"{site.stack}_ln_final.{_NORM_HOOKS[site.name]}"]
    module, norm, residual_hook, output_hook = _MODULES[site.sublayer]
    match site.name:
        case "residual":
            names = [residual_hook, f"{norm}.hook_in", *(["hook_in"] if norm == "ln1" else [])]
        case "norm_scale" | "normalized":
            names = [f"{norm}.{_NORM_HOOKS[site.name]}"]
        case "output":
            names = [output_hook, f"{module}.hook_out"]
        case "after":
            names = ["hook_resid_post", "hook_out"]
        case _:
            names = [f"{module}.{_UNIT_HOOKS[site.name]}"]
    return [f"{site.stack}_blocks.{site.layer}.{name}" for name in names]


@functools.cache
def _index_sites(config: T5Config) -> Mapping[str, Site]:
    return {name: site for site in list_sites(config) for name in list_hook_names(site)}


def resolve_site(config: T5Config, key: object) -> Site:
    """Returns the site that `key`, a `Site` or a TransformerLens name, identifies under `config`."""
    if isinstance(key, Site):
        key.check_exists(config)
        return key
    if not isinstance(key, str):
        raise UserError(f"Name an activation by a t5peek.Site or a TransformerLens name, not {key!r:.60}.")
    sites = _index_sites(config)
    if key not in sites:
        block = ".".join(key.split(".")[:2])
        candidates = [name for name in sites if name.startswith(f"{block}.")] or sites
        suggestions = difflib.get_close_matches(key[:80], candidates, cutoff=0)
        raise UserError(f"This model has no activation {key!r:.80}. The closest names are {', '.join(suggestions)}.")
    return sites[key]


def select_sites(network: T5, names_filter: NamesFilter, parameter: str = "names_filter") -> list[Site]:
    """Returns the sites of `network` that `names_filter`, the argument `parameter`, selects."""
    config = network.config
    if names_filter is None or callable(names_filter):
        sites = [site for site in list_sites(config) if _has_site(network, site)]
        if names_filter is not None:
            sites = [site for site in sites if names_filter(list_hook_names(site)[0])]
        if not sites:
            raise UserError(
                f"The function in {parameter} selects no activation. It receives names such as "
                "'decoder_blocks.0.cross_attn.hook_pattern'."
            )
        return sites
    is_single = isinstance(names_filter, Site | str) or not isinstance(names_filter, Iterable)
    keys: Iterable = [names_filter] if is_single else names_filter
    sites = list(dict.fromkeys(resolve_site(config, key) for key in keys))
    for site in sites:
        if not _has_site(network, site):
            raise UserError(f"{parameter} names {site}, and that sublayer was removed from this model.")
    return sites


def _has_site(network: T5, site: Site) -> bool:
    if site.sublayer not in SUBLAYERS or site.name == "after":
        return True
    return getattr(network.blocks[site.stack][site.layer], SUBLAYERS[site.sublayer].module) is not None
