"""Runs `studies.find_circuit` from the command line."""

from t5peek.cli.command import Command
from t5peek.cli.inputs import Inputs
from t5peek.cli.shared_inputs import RelationInputs
from t5peek.common.hashing import digest_json
from t5peek.engine.model import Model
from t5peek.reporting.content import ReportContent
from t5peek.runs.identity import Identity
from t5peek.runs.step_cache import DiskStepCache
from t5peek.studies.circuit_discovery.config import CircuitOptions
from t5peek.studies.circuit_discovery.pairs import load_pair_source
from t5peek.studies.circuit_discovery.report import build_report
from t5peek.studies.circuit_discovery.study import find_circuit, plan_circuit_search


class CircuitCommand(Command[CircuitOptions]):
    """`python -m t5peek.circuit`."""

    def __init__(self, options: CircuitOptions) -> None:
        super().__init__(options)
        if options.patterns or options.facts or options.relations:
            relation_inputs = RelationInputs(options, names=options.relations, limit=options.limit)
            self._source = load_pair_source(relation_inputs.relations)
            self._metadata = relation_inputs.metadata
        else:
            self._source = load_pair_source(options.pairs, options.limit)
            self._metadata = {"Pairs": f"from {options.pairs or 'the built-in, model-written list of capitals'}"}

    def check_inputs(self, inputs: Inputs) -> Identity:
        """Checks the pairs against the model plan of `inputs`, and returns their identity entry."""
        _, pairs = plan_circuit_search(inputs.plan, self._source, self.options)
        self._metadata["First prompt"] = inputs.plan.text.decode([pairs[0].tokens.clean])[0]
        return {"pairs_digest": digest_json([[pair.texts, pair.tokens, pair.group] for pair in pairs])}

    def run(self, model: Model, inputs: Inputs, step_cache: DiskStepCache) -> ReportContent:
        """Returns the report on the circuit of the pairs in `model`."""
        result = find_circuit(model, self._source, step_cache=step_cache, settings=self.options)
        return build_report(result, self.options.drawn_edges)

    def get_report_metadata(self) -> dict[str, str]:
        """Returns the report's lines on the pairs."""
        return self._metadata
