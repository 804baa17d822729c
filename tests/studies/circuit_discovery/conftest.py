import pytest

from t5peek.engine.batching import Buckets
from t5peek.studies.circuit_discovery import pair_batches


@pytest.fixture(scope="module", autouse=True)
def share_pair_batch_shapes():
    """Gives all batches of four pairs one shape, so that the tests reuse each other's programs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pair_batches, "_BUCKETS", Buckets.fix_sizes(32, 192))
        yield
