"""The migration from run format 1, which release 0.1.0 wrote. It is applied on reading; the files stay unchanged.

Format 1 hashed the `repr` of several classes. Those texts are spelt out here, so the classes are free to change.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from t5peek.checkpoints import Checkpoint, native
from t5peek.data import Relation, Treebank

_RENAMED_KEYS = {
    "other gin": "extra_gin_statements",
    "the checkpoint": "checkpoint_digest",
    "the vocabulary": "vocabulary_digest",
    "the questions": "questions_digest",
    "the Task's name": "task_name",
    "the questions to score or train on": "scoring_or_training_questions_digest",
    "the maps": "maps_digest",
    "the spaCy pipeline": "spacy_pipeline_digest",
    "the corpus": "corpus_digest",
    "the sentences": "sentences_digest",
    "the patterns and facts": "patterns_and_facts_digest",
    "the training relations": "training_relations_digest",
    "the predictions": "predictions_digest",
    "the pruning run": "pruning_run_digest",
}

# By command: the macros whose default has changed or that are new, with the value that reproduces format 1.
DEFAULTS: dict[str, dict[str, Any]] = {
    "amnesic": {"MODEL": "google/flan-t5-base", "MODES": ["masked", "unmasked"], "GRAMMAR": "independent"},
    "export": {"ROUND": None},  # always stored
    "finetune": {"CONSISTENCY_WEIGHT": 0.5, "CONSISTENCY_CONTROL": False, "SPAN_FORMAT": "sentinel"},
    "gradients": {"TARGET": "first", "TYPE_SHUFFLE": True, "TYPE_AGREEMENT": True},
    "importance": {"TARGET": "first", "BY_TYPE": False},
    "noise": {"TARGET": "first"},
    "prune": {"TARGET": "first"},
    "trace": {"NOISE_SEEDS": 3},
}
for _command in ("answer", "export", "finetune", "gradients", "importance", "noise", "prune"):
    DEFAULTS.setdefault(_command, {})["METRICS"] = ["exact_match", "f1"]
COMMON_DEFAULTS = {"TOKENIZATION": "seqio", "MAX_ANSWER_TOKENS": 32}  # of every command that has the macro

_CONFIG_TEXT = (
    "T5Config(vocab_size={vocab_size}, d_model={d_model}, d_kv={d_kv}, d_ff={d_ff}, num_heads={num_heads}, "
    "encoder_layers={encoder_layers}, decoder_layers={decoder_layers}, activation='{activation}', gated={gated}, "
    "tied_output={tied_output}, scaled_output={scaled_output}, shared_position_bias={shared_position_bias}, "
    "position_buckets={position_buckets}, position_max_distance={position_max_distance}, norm_epsilon={norm_epsilon})"
)


def migrate_entries(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the entries of a format 1 `run.json` under their current keys, with the settings that it lacks."""
    return DEFAULTS.get(entries["command"], {}) | {_RENAMED_KEYS.get(key, key): value for key, value in entries.items()}


def digest_lines(lines: Iterable[str]) -> str:
    """Returns the format 1 digest of `lines`."""
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def digest_checkpoint(checkpoint: Checkpoint) -> str:
    """Returns the format 1 digest of `checkpoint`."""
    config_text = _CONFIG_TEXT.format(**native.serialize_config(checkpoint.config))
    return digest_lines([f"{config_text} {checkpoint.weights_fingerprint}"])


def digest_relations(relations: Sequence[Relation]) -> str:
    """Returns the format 1 digest of `relations`."""

    def format_relation(relation: Relation) -> str:
        facts = [f"Fact(subject={fact.subject!r}, object={fact.object!r})" for fact in relation.facts]
        facts_text = f"({facts[0]},)" if len(facts) == 1 else f"({', '.join(facts)})"
        return (
            f"Relation(name={relation.name!r}, patterns={tuple(relation.patterns)}, facts={facts_text}, "
            f"anti_patterns={tuple(relation.anti_patterns)}, objects={tuple(relation.objects)})"
        )

    return digest_lines(map(format_relation, relations))


def digest_treebanks(treebanks: Sequence[Treebank]) -> str:
    """Returns the format 1 digest of `treebanks`."""

    def format_treebank(treebank: Treebank) -> str:
        sentences = ", ".join(
            f"Sentence(words={sentence.words}, labels={sentence.labels}, attached={sentence.attached})"
            for sentence in treebank.sentences
        )
        return f"({tuple(treebank.properties)}, [{sentences}])"

    return digest_lines(map(format_treebank, treebanks))


def digest_maps(scores_by_name: Mapping[str, list[float]]) -> str:
    """Returns the format 1 digest of `scores_by_name`."""
    return digest_lines(f"{name} {scores}" for name, scores in scores_by_name.items())


def digest_predictions(predictions: pd.DataFrame) -> str:
    """Returns the format 1 digest of `predictions`."""
    return digest_lines([predictions.to_json()])
