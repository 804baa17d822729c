"""`jax.jit` with the compiler options that suit t5peek's programs. A user's other programs are not affected."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from t5peek.nn.layout import Layout, is_cpu_mesh

FEW_TOKENS = 32  # a CPU takes longer to read a kernel than to multiply this many tokens by it

_CompilerOptions = tuple[tuple[str, Any], ...]
_GPU_OPTIONS = (
    # Generating and autotuning Triton's matrix products takes about 20 s for each shape.
    ("xla_gpu_enable_triton_gemm", False),
    ("xla_gpu_autotune_level", 0),
    # Searching for the tiles of Triton's norms and softmaxes doubles the time to compile a backward pass.
    ("xla_disable_hlo_passes", "triton-softmax-rewriter"),
)
_EIGEN_OPTIONS = (("xla_cpu_experimental_ynn_fusion_type", "LIBRARY_FUSION_TYPE_REDUCE"),)

with jax.ensure_compile_time_eval():
    _TOP_LEVEL = get_opaque_trace_state()


@functools.cache
def _is_avx2_processor() -> bool:
    extensions = np.show_config(mode="dicts")["SIMD Extensions"]
    supported = {*extensions.get("baseline", ()), *extensions.get("found", ())}
    return bool(supported & {"X86_V3", "AVX2"}) and not supported & {"X86_V4", "AVX512F"}


def uses_eigen(layout: Layout) -> bool:
    """Returns whether Eigen multiplies the tokens of `layout`, rather than XLA's default, YNNPACK.

    Eigen is about a quarter faster for many tokens with AVX2. Other instruction sets have not been measured.
    """
    token_count = math.prod((layout.token_mask if layout.padded_index is None else layout.padded_index).shape[1:])
    return token_count > FEW_TOKENS and not layout.product_sizes and is_cpu_mesh(layout.mesh) and _is_avx2_processor()


def jit_program(function: Callable[..., Any], **jit_options: Any) -> Callable[..., Any]:
    """Returns `jax.jit(function, **jit_options)`, with the compiler options for the backend and a `Layout` argument."""

    @functools.cache
    def build_program(options: _CompilerOptions) -> Callable[..., Any]:
        return jax.jit(function, compiler_options=dict(options), **jit_options)

    @functools.wraps(function)
    def call_program(*arguments: Any) -> Any:
        return build_program(_choose_options(arguments))(*arguments)

    return call_program


def _choose_options(arguments: tuple) -> _CompilerOptions:
    # JAX 0.11 rejects compiler options under any transformation. Later versions ignore them in a nested program.
    if jax.__version_info__ < (0, 12) and get_opaque_trace_state() != _TOP_LEVEL:
        return ()
    if jax.default_backend() == "gpu":
        return _GPU_OPTIONS
    return _EIGEN_OPTIONS if any(isinstance(value, Layout) and uses_eigen(value) for value in arguments) else ()
