"""The questions on which edits are evaluated. The editor sees none but the edited ones."""

import collections
import math
import re
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from t5peek.data import DEMO_TASK, load_questions
from t5peek.data.edits import Edit, RelationTemplates, load_subjects, load_templates
from t5peek.data.relations import fill_pattern
from t5peek.studies.knowledge_editing.edit_log import LogEntry
from t5peek.studies.knowledge_editing.tokens import get_question_key, shuffle_by_hash
from t5peek.tokenization.limits import check_input_length
from t5peek.tokenization.prompts import TextCodec

Kind = Literal["edited", "paraphrase", "earlier", "removed", "same_subject", "other_subject", "unrelated"]
LOCALITY_KINDS: tuple[Kind, ...] = ("same_subject", "other_subject", "unrelated")

_PREFERRED_COUNT = 50  # of built-in questions of each kind, in all
_MAX_PER_EDIT = 4
_MAX_UNRELATED = 200


class Probe(NamedTuple):
    """One question to evaluate.

    Attributes:
        kind: How it relates to its edit.
        edit_id: That edit's id in the log, or 0 for a built-in unrelated question.
        question: Without the prompt.
        inputs: Its token ids.
        is_built_in: False if it is from the user's file.
    """

    kind: Kind
    edit_id: int
    question: str
    inputs: Sequence[int]
    is_built_in: bool


def build_probes(
    text: TextCodec, edits: dict[int, Edit], earlier: Sequence[LogEntry], removed: Sequence[LogEntry]
) -> list[Probe]:
    """Lists the questions to evaluate. Built-in ones stand in for a kind of locality question that no edit has.

    Args:
        text: The model's tokenizer and prompt.
        edits: The new edits, by id.
        earlier: The logged edits that stay in effect.
        removed: Those that are taken out.

    Returns:
        The probes, without the locality questions that are themselves edited or a paraphrase of an edit.
    """
    probes: list[Probe] = []

    def add_probes(kind: Kind, edit_id: int, questions: Sequence[str], *, is_built_in: bool = False) -> None:
        for question, inputs in zip(questions, text.encode_questions(questions), strict=True):
            origin = edits[edit_id].origin if edit_id in edits else "The edit log"
            check_input_length(inputs, f"{origin}: the question {question!r:.40}", text.max_input_tokens)
            probes.append(Probe(kind, edit_id, question, inputs, is_built_in))

    for edit_id, edit in edits.items():
        add_probes("edited", edit_id, [edit.question])
        add_probes("paraphrase", edit_id, [question for question in edit.paraphrases if question != edit.question])
    for entry in earlier:
        add_probes("earlier", entry.id, [entry.question])
    for entry in removed:
        add_probes("removed", entry.id, [entry.question])
    edited_keys = {get_question_key(text, probe.inputs) for probe in probes}

    relations_by_subject: dict[str, list[RelationTemplates]] = collections.defaultdict(list)
    facts: list[Edit | LogEntry] = [*edits.values(), *earlier, *removed]
    for fact in facts:
        relations_by_subject[fact.subject.casefold()] += _guess_relations(fact.question, fact.subject)
    count = min(math.ceil(_PREFERRED_COUNT / max(len(edits), 1)), _MAX_PER_EDIT)
    for kind in LOCALITY_KINDS:
        if any(getattr(edit, kind) for edit in edits.values()):
            for edit_id, edit in edits.items():
                add_probes(kind, edit_id, getattr(edit, kind))
        elif kind == "unrelated":
            unrelated_count = min(count * max(len(edits) + len(removed), 2), _MAX_UNRELATED)
            add_probes(kind, 0, _list_unrelated(relations_by_subject)[:unrelated_count], is_built_in=True)
        else:
            list_questions = _list_same_subject if kind == "same_subject" else _list_other_subject
            for edit_id, edit in edits.items():
                questions = shuffle_by_hash(list_questions(edit, relations_by_subject), edit.question)
                add_probes(kind, edit_id, questions[:count], is_built_in=True)
    return [
        probe
        for probe in probes
        if probe.kind not in LOCALITY_KINDS or get_question_key(text, probe.inputs) not in edited_keys
    ]


def _guess_relations(question: str, subject: str) -> list[RelationTemplates]:
    """Goes by keywords. The gates' own notion of a relation would drop the very questions on which they fail."""
    words = re.findall(r"\w+", question.casefold().replace(subject.casefold(), " "))
    return [
        relation for relation in load_templates() if any(word.startswith(tuple(relation.keywords)) for word in words)
    ]


def _list_same_subject(edit: Edit, relations_by_subject: dict[str, list[RelationTemplates]]) -> list[str]:
    edited_relations = relations_by_subject[edit.subject.casefold()]
    subject_types = {relation.subject_type for relation in edited_relations}
    others = [relation for relation in load_templates() if relation not in edited_relations]
    fitting = [relation for relation in others if relation.subject_type in subject_types] or others
    return [fill_pattern(pattern, edit.subject, "") for relation in fitting for pattern in relation.evaluation]


def _list_other_subject(edit: Edit, relations_by_subject: dict[str, list[RelationTemplates]]) -> list[str]:
    subject_types = {relation.subject_type for relation in _guess_relations(edit.question, edit.subject)}
    pattern = re.compile(rf"(?<!\w){re.escape(edit.subject)}(?!\w)", re.IGNORECASE)
    return [
        pattern.sub(subject, edit.question)
        for subject, subject_type in load_subjects("evaluation").items()
        if subject.casefold() not in relations_by_subject and (subject_type in subject_types or not subject_types)
    ]


def _list_unrelated(subjects: Iterable[str]) -> list[str]:
    questions = shuffle_by_hash([example.question for example in load_questions(DEMO_TASK)], "")
    return [question for question in questions if not any(map(question.casefold().__contains__, subjects))]
