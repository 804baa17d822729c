"""Counts corpus files, adds the counts of other runs and, with a model, runs `studies.causal`."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pandas as pd

from t5peek.checkpoints.files import compute_fingerprint
from t5peek.cli.command import Command
from t5peek.cli.inputs import Inputs
from t5peek.cli.shared_inputs import RelationInputs
from t5peek.common.errors import UserError
from t5peek.data.corpus.counting import COUNT_KEYS, Counts, add_counts, count_corpus
from t5peek.data.corpus.reader import DEMO_CORPUS, iterate_text_blocks, list_corpus_files
from t5peek.engine.model import Model
from t5peek.reporting.content import ReportContent
from t5peek.reporting.tables import read_table
from t5peek.runs.digests import Digest, digest_relations, digest_texts
from t5peek.runs.identity import Identity
from t5peek.runs.run_directory import RunDirectory
from t5peek.runs.step_cache import DiskStepCache
from t5peek.studies.corpus_effects.config import CausalOptions
from t5peek.studies.corpus_effects.random_weights import reserve_baseline_memory
from t5peek.studies.corpus_effects.report import CORPUS_FILE, COUNTS_FILE, build_counting_report, build_report
from t5peek.studies.corpus_effects.study import causal

_MAX_NAMED_SOURCES = 5


class CausalCommand(Command[CausalOptions]):
    """`python -m t5peek.causal`."""

    def __init__(self, options: CausalOptions) -> None:
        super().__init__(options)
        self._relation_inputs = RelationInputs(
            options, names=options.relations, limit=options.limit, anti_patterns=options.anti_patterns
        )
        self._relations = self._relation_inputs.relations
        # Anti-patterns are not counted, so runs with different ones can be added.
        terms = digest_relations([dataclasses.replace(relation, anti_patterns=()) for relation in self._relations])
        self._stored_counts = [_read_counts(path, terms) for path in options.counts or ()]

        sources = options.corpus or ([] if options.counts else [DEMO_CORPUS])
        own_directories = filter(None, [options.patterns, options.facts, options.anti_patterns, options.output_dir])
        files = list_corpus_files(sources, excluded=list(own_directories))
        # Reading each file's first block also reports an invalid format before hours of counting.
        self._files = [path for path in files if next(iterate_text_blocks(path, options.text_field), None)]
        if not self._files and not options.counts:
            raise UserError("The files of CORPUS are empty. Give some with text in them.")
        with ThreadPoolExecutor() as pool:
            digests = list(pool.map(lambda path: compute_fingerprint([path]), self._files))
        self._own_files = pd.DataFrame({"file": list(map(str, self._files)), "digest": digests, "terms": terms.current})
        self._all_files = pd.concat([*(counts.files for counts in self._stored_counts), self._own_files])
        _check_distinct_content(self._all_files)

    def check_inputs(self, inputs: Inputs) -> Identity:
        """Checks that the baseline fits in memory, and returns the identity entries of the relations and corpus."""
        if inputs.optional_plan:
            reserve_baseline_memory(inputs.plan.memory_planner)
        corpus_digest = digest_texts([*self._all_files["digest"], str(len(self._files))])
        return self._relation_inputs.check_inputs(inputs) | {"corpus_digest": corpus_digest}

    def run(self, model: Model | None, inputs: Inputs, step_cache: DiskStepCache) -> ReportContent:
        """Returns the report on the counts and, unless `model` is None, on their effects."""
        text_field = self.options.text_field
        table, files = count_corpus(self._files, self._relations, text_field=text_field, step_cache=step_cache)
        counts = add_counts([*self._stored_counts, Counts(table, files.join(self._own_files[["digest", "terms"]]))])
        if model is None:
            return build_counting_report(counts, self._describe_corpus())
        result = causal(model, self._relations, counts, step_cache=step_cache, settings=self.options)
        return build_report(result, self._describe_corpus())

    def get_report_metadata(self) -> dict[str, str]:
        """Returns the report's lines on the relations and the corpus."""
        return self._relation_inputs.metadata | {"Corpus": self._describe_corpus()}

    def _describe_corpus(self) -> str:
        sources = list(self.options.corpus or ())
        sources += [f"the files that {path} counted" for path in self.options.counts or ()]
        description = ", ".join(sources[:_MAX_NAMED_SOURCES])
        if len(sources) > _MAX_NAMED_SOURCES:
            description += f" and {len(sources) - _MAX_NAMED_SOURCES:,} more"
        return description or "the built-in, model-written corpus, on which no model was trained"


def _read_counts(path: str, terms: Digest) -> Counts:
    """Returns the counts of the run at `path`, which must have counted the relations with the digest `terms`."""
    directory = RunDirectory(path)
    directory.load_completed_summary("COUNTS", "causal", COUNTS_FILE)
    table, files = (read_table(name, directory.read_file(name)) for name in (COUNTS_FILE, CORPUS_FILE))
    if not all(map(terms.matches, files["terms"])):
        raise UserError(
            f"{path} counted other facts or patterns. Give it the same PATTERNS, FACTS, RELATIONS and LIMIT."
        )
    return Counts(table.reindex(columns=[*COUNT_KEYS, "count"]), files)


def _check_distinct_content(files: pd.DataFrame) -> None:
    duplicates = files[files.duplicated("digest", keep=False)].sort_values("digest", kind="stable")
    if not duplicates.empty:
        first, second = duplicates["file"].head(2)
        raise UserError(f"{first} and {second} have the same content, which would count twice. Drop one.")
