"""Inputs besides the model and the questions that several commands read."""

from collections.abc import Sequence

from t5peek.cli.inputs import Inputs
from t5peek.cli.options import RelationOptions
from t5peek.data import load_relations
from t5peek.data.entities import digest_pipeline
from t5peek.data.relations import list_unmatched_relations
from t5peek.evaluation.cloze import check_relations
from t5peek.runs.digests import digest_relations
from t5peek.runs.identity import Identity


def compute_spacy_identity(pipeline: str | None, *, is_needed: bool) -> Identity:
    """Returns the identity entry of the spaCy `pipeline`. Raises `UserError` if it `is_needed` and is missing."""
    return {"spacy_pipeline_digest": digest_pipeline(pipeline) if is_needed else None}


class RelationInputs:
    """Reads the relations that a command's options name.

    Args:
        options: Names the directories of patterns and facts.
        names: The relations to read, or None for all.
        limit: The maximum number of facts of each relation.
        anti_patterns: The directory of anti-patterns.

    Attributes:
        relations: The relations.
        metadata: The report's lines on them, by label. `check_inputs` adds one.
    """

    def __init__(
        self,
        options: RelationOptions,
        *,
        names: Sequence[str] | None,
        limit: int | None,
        anti_patterns: str | None = None,
    ) -> None:
        self.relations = load_relations(options.patterns, options.facts, anti_patterns, names=names, limit=limit)
        fact_count = sum(len(relation.facts) for relation in self.relations)
        source = options.facts or "the built-in, model-written example"
        self.metadata = {"Facts": f"{fact_count:,} in {len(self.relations)} relations, from {source}"}
        unmatched_names = [] if names else list_unmatched_relations(options.patterns, options.facts)
        if unmatched_names:
            self.metadata["Not run"] = f"{', '.join(unmatched_names)}: in only one of PATTERNS and FACTS"
        incomplete_names = ", ".join(relation.name for relation in self.relations if not relation.anti_patterns)
        if anti_patterns and incomplete_names:
            self.metadata["Without anti-patterns"] = f"{incomplete_names}: left out of the test that swaps one in"

    def check_inputs(self, inputs: Inputs, key: str = "patterns_and_facts_digest") -> Identity:
        """Checks that the model, if there is one, can read the relations' text.

        Args:
            inputs: Has the model plan.
            key: The name of the identity entry.

        Returns:
            The relations' identity entry.
        """
        if inputs.optional_plan:
            self.metadata["Text coverage of the facts"] = check_relations(inputs.plan.text, self.relations)
        return {key: digest_relations(self.relations)}
