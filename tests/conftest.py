import gc
import importlib.util
import os
import uuid
from pathlib import Path

import pytest

# Tests reach no host but the model hub.
os.environ["NO_GCE_CHECK"] = "true"
# XLA's logs could fill a subprocess's pipe.
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
# Tiny models spend their time compiling, not running. Subprocesses inherit these settings.
os.environ["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1 "
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true"
)
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(__file__).resolve().parents[1] / ".jax_cache")


# Tracing allocates many objects, and each full collection walks those of JAX, TensorFlow and PyTorch.
gc.set_threshold(200_000, 20, 100)

SLOW_MODULES = {"test_sweep", "test_processes", "test_mesh", "test_references", "test_manual"}
# These test batch shapes themselves, run real models, or compare bytes with another process.
MODULES_WITH_PRODUCTION_SHAPES = {
    *("test_batching", "test_decoding", "test_fused_programs", "test_memory"),
    *("test_processes", "test_references", "test_text_handling", "test_targets", "test_single_example"),
}
SHARED_SLOT_COUNT = 32


def pytest_collection_modifyitems(items):
    """Starts the slow modules first, so that no worker is left with one at the end."""
    items.sort(key=lambda item: item.path.stem not in SLOW_MODULES)


@pytest.fixture(scope="module", autouse=True)
def share_batch_shapes(request):
    """Pads inference batches and decoding pools to common shapes, so that tests reuse each other's programs.

    Compiling takes most of the suite's time. tests/engine checks that results do not depend on padding.
    """
    import numpy as np

    from t5peek.engine import batching, model_spec
    from t5peek.engine.decoding import scheduler

    def round_length(length):
        return max(batching.round_up_to_power_of_two(length), 32)

    def build_padded_batches(batcher, examples, assignment, buckets, build=batching.Batcher.build_batches):
        if buckets is batching._INFERENCE_BUCKETS:
            padding = -assignment.shape[-1] % SHARED_SLOT_COUNT
            assignment = np.pad(assignment, [(0, 0), (0, 0), (0, padding)], constant_values=-1)
            buckets = batching.Buckets(round_length, lambda count: max(batching.round_up_to_power_of_two(count), 1024))
        return build(batcher, examples, assignment, buckets)

    with pytest.MonkeyPatch.context() as patch:
        if request.path.stem not in MODULES_WITH_PRODUCTION_SHAPES:
            patch.setattr(batching.Batcher, "build_batches", build_padded_batches)
            patch.setattr(model_spec, "has_usual_length", lambda _: False)
            patch.setattr(scheduler, "round_up_length", round_length)
            patch.setattr(scheduler, "_round_up_rows", lambda *_: SHARED_SLOT_COUNT)
        yield


@pytest.fixture(scope="session")
def shared():
    directory = Path(__file__).resolve().parents[2] / "shared"
    if not directory.is_dir():
        pytest.skip("needs the reference checkpoints and data in ../shared")
    return directory


@pytest.fixture(scope="session")
def tiny_directory(tmp_path_factory):
    """A Hugging Face directory with random weights and a small vocabulary."""
    from tests import tiny

    return tiny.write_model_directory(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_model(tiny_directory):
    import t5peek

    return t5peek.load(tiny_directory)


@pytest.fixture
def skip_figure_rendering(monkeypatch):
    """For tests that repeat a command whose figures another test renders. Rendering is most of a small run's time."""
    monkeypatch.setattr("t5peek.reporting.canvas.render_figure", lambda figure, file_format: file_format.encode())


@pytest.fixture(scope="session")
def emulator():
    from tests import bucket_emulator

    with bucket_emulator.start_emulator() as upload_counts:
        yield upload_counts


@pytest.fixture
def bucket(emulator):
    """A new prefix in a flat bucket of the emulator, at which every client then points."""
    from t5peek.common.storage import make_path

    return make_path(f"gs://tests/{uuid.uuid4().hex}")


@pytest.fixture(scope="session")
def pipeline():
    """The real en_core_web_sm: the directory in SPACY_PIPELINE, or the installed package."""
    if not (location := os.environ.get("SPACY_PIPELINE")) and not importlib.util.find_spec("en_core_web_sm"):
        pytest.skip("needs `python -m spacy download en_core_web_sm`")
    return location or "en_core_web_sm"
