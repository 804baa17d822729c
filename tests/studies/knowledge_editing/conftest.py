import numpy as np
import pytest

import t5peek
from t5peek.data.edits import load_general_text, load_subjects
from t5peek.methods.editing.examples import BatchShape
from t5peek.studies.knowledge_editing import tokens
from tests import tiny
from tests.checkpoints.writers import write_hugging_face, write_hugging_face_config


def choose_shape(model, examples, max_slots):
    return BatchShape(2, 32, (64, 16)) if examples[0].target else BatchShape(32, 64, (1024, 0))


@pytest.fixture(scope="session")
def cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module", autouse=True)
def isolate_editing(cache_directory):
    """Uses a new statistics cache, a quarter of the built-in subjects, and few batch shapes to compile."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("t5peek.methods.editing.statistics.CACHE_DIRECTORY", cache_directory)
        subjects = dict(list(load_subjects("fitting").items())[::4])
        patch.setattr(tokens, "load_subjects", lambda _: subjects)
        patch.setattr(tokens, "load_general_text", lambda: load_general_text()[:8])
        patch.setattr(BatchShape, "choose", choose_shape)
        yield


@pytest.fixture(scope="session")
def editable_directory(tmp_path_factory):
    """The tiny encoder, with a decoder that writes one token, read from the encoder states with the most of feature 1.

    A random decoder depends too little on any one state to be taught an answer through it.
    """
    directory = tiny.write_model_directory(tmp_path_factory.mktemp("editable"))
    weights = tiny.make_weights()
    for name in weights:
        if name.startswith("decoder") and name.endswith(("/o", "/wo", "/q", "/k")):
            weights[name][:] = 0
    prefix = "decoder/0/cross_attention"
    weights[f"{prefix}/q"][:, 0, 0] = -0.3
    weights[f"{prefix}/k"][:, 0, 1] = 1
    weights[f"{prefix}/v"][:] = np.eye(32, 24).reshape(8, 4, 24)
    weights[f"{prefix}/o"][1:] = np.eye(24, 32).reshape(24, 8, 4)[1:]
    # Feature 0 is negative only at the decoder's start token, and selects the end token everywhere else.
    weights["embedding"][:, 0] = 3
    weights["embedding"][0] = -0.1 * np.eye(24)[0]
    weights["output"] *= 4 / np.linalg.norm(weights["output"], axis=1, keepdims=True)
    weights["output"][:, 0] = 0
    weights["output"][tiny.EOS_ID] = 30 * np.eye(24)[0]
    write_hugging_face(directory, tiny.CONFIG, weights)
    write_hugging_face_config(directory, tiny.CONFIG, t5peek={"tokenization": "seqio"})
    return directory


@pytest.fixture(scope="session")
def model(editable_directory):
    return t5peek.load(editable_directory)
