import pytest

from tests import tiny


@pytest.fixture(scope="package")
def examples():
    return tiny.make_examples(5)


@pytest.fixture(scope="module")
def cached_run(tiny_model, examples):
    """The logits and the full cache of `examples`."""
    return tiny_model.run_with_cache(*zip(*examples, strict=True))


@pytest.fixture(scope="module")
def cache(cached_run):
    return cached_run[1]
