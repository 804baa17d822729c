from hypothesis import given, settings
from hypothesis import strategies as st

from t5peek.data.seqio_tasks.split_overlap import do_splits_overlap

bounds = st.none() | st.integers(0, 8)
expressions = st.lists(st.tuples(st.sampled_from(["train", "test"]), bounds, bounds), min_size=1, max_size=2)


def format_expression(parts):
    return " + ".join(f"{name}[{start}:{stop}]".replace("None", "").removesuffix("[:]") for name, start, stop in parts)


def list_examples(parts):
    return {(name, row) for name, start, stop in parts for row in range(10)[start:stop]}


@settings(derandomize=True, deadline=None)
@given(expressions, expressions)
def test_index_slices_are_exact(first, second):
    assert do_splits_overlap(format_expression(first), format_expression(second)) == bool(
        list_examples(first) & list_examples(second)
    )


def test_relative_slices_count_as_entire_split():
    assert all(do_splits_overlap(other, "train[:5]") for other in ("train[90%:]", "train[-3:]", "all"))
    assert not do_splits_overlap("test[90%:]", "train")
