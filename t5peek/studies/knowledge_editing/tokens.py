"""Validates edits and converts them, and the calibration text, to token ids."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from t5peek.common.arguments import spell_setting
from t5peek.common.errors import UserError
from t5peek.common.hashing import hash_content
from t5peek.common.input_warnings import warn_about_input
from t5peek.data.corpus.reader import iterate_text_blocks, list_corpus_files
from t5peek.data.edits import Edit, load_general_text, load_subjects, load_templates
from t5peek.data.questions.metrics import is_exact_match, normalize_squad
from t5peek.data.relations import fill_pattern
from t5peek.methods.editing.examples import SubjectExample
from t5peek.methods.editing.statistics import Calibration
from t5peek.studies.causal_tracing.subjects import find_subject_tokens
from t5peek.studies.knowledge_editing.config import EditSettings
from t5peek.tokenization.limits import check_answer_length, check_input_length
from t5peek.tokenization.prompts import TextCodec
from t5peek.tokenization.sentinels import find_cloze_sentinel, list_stop_ids, replace_mask_token

_RELATIONS_PER_SUBJECT = 5
_WORDINGS_PER_KIND = 2
_PASSAGE_TOKENS = 63
_PLACEHOLDER_SUBJECT = "Mary Anning"
_REFERENCE_PATTERNS = (
    "Where was [X] born?",
    "[X]'s job is what?",
    "When was [X] founded?",
    "Who wrote [X]?",
    "To what country does [X] belong?",
    "In which language is [X]?",
    "Name the father of [X].",
    "[X] falls in what category?",
)


def mark_subject(text: TextCodec, question: str, subject: str) -> SubjectExample:
    """Returns `question` in the prompt of `text`, with the positions of `subject`, which are empty if it is absent."""
    tokenizer = text.required_tokenizer
    [inputs] = text.encode_questions([question])
    check_input_length(inputs, "the question", text.max_input_tokens)
    positions = find_subject_tokens(inputs, subject, replace_mask_token(question, tokenizer), tokenizer)
    return SubjectExample(tuple(inputs), positions)


def tokenize_edit(text: TextCodec, question: str, subject: str, answer: str) -> SubjectExample:
    """Returns the token ids of an edit that gives `answer`. Raises `UserError` if the model cannot be taught it."""
    tokenizer = text.required_tokenizer
    example = mark_subject(text, question, subject)
    if not example.subject:
        raise UserError(f"the subject {subject!r:.60} is not in {question!r:.80}. Give complete words of the question.")
    [target] = tokenizer.encode([answer])
    check_answer_length(target, "the new answer")
    [content] = tokenizer.encode_content([answer])
    has_special_tokens = tokenizer.unknown_id in content or not tokenizer.skipped_tokens.keys().isdisjoint(content)
    if has_special_tokens or not is_exact_match(tokenizer.decode(content), [answer], normalize_squad):
        raise UserError(
            f"the model's vocabulary cannot write {answer!r:.60}, which it reads as {tokenizer.decode(content)!r:.60}. "
            "Spell the answer without those characters."
        )
    if (sentinel := find_cloze_sentinel(tokenizer, example.inputs)) is not None:
        target = [*tokenizer.start_ids, sentinel, *content, list_stop_ids(tokenizer, sentinel)[0]]
    return example._replace(target=tuple(target))


def tokenize_edits(text: TextCodec, edits: Sequence[Edit], settings: EditSettings) -> dict[SubjectExample, Edit]:
    """Validates edits.

    Args:
        text: The model's tokenizer and prompt.
        edits: The edits.
        settings: Has `skip_invalid` and `erased_answer`.

    Returns:
        The valid edits by their token ids, in the order of `edits`. Repeated rows count once.

    Raises:
        UserError: An edit is invalid or contradicts another, and `skip_invalid` is False; or none is valid.
    """
    unknown_id = text.required_tokenizer.unknown_id
    text.fill_prompt("")  # a prompt that needs other columns is no row's fault
    problems: list[str] = []
    by_question: dict[str, list[tuple[SubjectExample, Edit]]] = collections.defaultdict(list)
    for edit in edits:
        try:
            example = tokenize_edit(text, edit.question, edit.subject, edit.new_answer or settings.erased_answer)
        except UserError as error:
            problems.append(f"{edit.origin}: {error}")
        else:
            by_question[get_question_key(text, example.inputs)].append((example, edit))

    valid_edits: dict[SubjectExample, Edit] = {}
    repeated_origins = []
    for (example, edit), *others in by_question.values():
        if conflict := next((other for other_example, other in others if other_example.target != example.target), None):
            problems.append(
                f"{conflict.origin} contradicts {edit.origin}: both ask {edit.question!r:.80}, and their new answers "
                f"are {conflict.new_answer!r:.60} and {edit.new_answer!r:.60}. Keep one."
            )
            continue
        valid_edits[example] = edit
        for other_example, other in others:
            if other_example.inputs == example.inputs:
                repeated_origins.append(other.origin)
            else:
                valid_edits.setdefault(other_example, other)

    if problems and not (settings.skip_invalid and valid_edits):
        others_note = f" There are {len(problems) - 1:,} more such problems." if len(problems) > 1 else ""
        remedy = f" {spell_setting('skip_invalid')}=True leaves out such rows." if valid_edits else ""
        raise UserError(f"{problems[0]}{others_note}{remedy}")
    if problems:
        count = len(edits) - len(valid_edits) - len(repeated_origins)
        warn_about_input(f"{count:,} of {len(edits):,} edits are invalid, and are left out.", problems)
    if repeated_origins:
        warn_about_input(f"{len(repeated_origins):,} edits repeat earlier ones, and are left out.", repeated_origins)
    if origins := [edit.origin for example, edit in valid_edits.items() if unknown_id in example.subject_ids]:
        warn_about_input(
            f"{len(origins):,} subjects have characters outside the model's vocabulary, so their edits also apply to "
            "names that differ only in such characters.",
            origins,
        )
    return valid_edits


def get_question_key(text: TextCodec, inputs: Sequence[int]) -> str:
    """Returns a text that is equal for `inputs` that differ only in letter case, spacing or final punctuation."""
    return " ".join(text.required_tokenizer.decode(inputs).casefold().split()).rstrip("?. ")


def read_corpus_tokens(text: TextCodec, settings: EditSettings) -> list[list[int]]:
    """Returns the start of the corpus of `settings` as short inputs for `text`. The rest of it is not read."""
    tokenizer = text.required_tokenizer

    def iterate_passages() -> Iterator[list[int]]:
        for path in list_corpus_files(settings.corpus or ()):
            for block in iterate_text_blocks(path, settings.text_field):
                for token_ids in tokenizer.encode_content(block.splitlines()):
                    for start in range(0, len(token_ids), _PASSAGE_TOKENS):
                        yield [*token_ids[start : start + _PASSAGE_TOKENS], tokenizer.special_ids.eos]

    passages = []
    token_count = 0
    for passage in iterate_passages():
        passages.append(passage)
        token_count += len(passage)
        if token_count >= settings.corpus_tokens:
            break
    if settings.corpus and not passages:
        raise UserError(f"{spell_setting('corpus')} has no text. Give a file with a passage on each line.")
    return passages


def build_calibration(text: TextCodec, passages: Sequence[Sequence[int]]) -> Calibration:
    """Returns the built-in questions in the prompt of `text`, and the built-in general text with `passages`."""
    built_in = _tokenize_built_in_text(text)
    return dataclasses.replace(built_in, passages=[*built_in.passages, *passages])


@functools.lru_cache(maxsize=1)  # it takes seconds, which a loop over single edits would repeat
def _tokenize_built_in_text(text: TextCodec) -> Calibration:
    @functools.cache
    def mark_pattern(pattern: str, subject: str = _PLACEHOLDER_SUBJECT) -> SubjectExample:
        return mark_subject(text, fill_pattern(pattern, subject, ""), subject)

    references = [mark_pattern(pattern) for pattern in _REFERENCE_PATTERNS]
    if not all(reference.subject for reference in references):
        raise UserError("The model's tokenizer cannot read the built-in English questions that editing needs.")
    templates = load_templates()
    questions, relations = [], []
    use_counts: collections.Counter[int] = collections.Counter()
    for subject, subject_type in load_subjects("fitting").items():
        subject_ids = mark_pattern(_REFERENCE_PATTERNS[0], subject).subject_ids
        if not subject_ids:
            continue
        candidates = sorted(shuffle_by_hash(range(len(templates)), subject), key=use_counts.__getitem__)
        fitting = [index for index in candidates if templates[index].subject_type == subject_type]
        relation_indices = fitting[: _RELATIONS_PER_SUBJECT - 1]
        relation_indices.append(next(index for index in candidates if index not in relation_indices))
        use_counts.update(relation_indices)
        patterns = [
            pattern
            for index in relation_indices
            for wordings in (templates[index].fitting, templates[index].list_noun_wordings())
            for pattern in shuffle_by_hash(wordings, subject)[:_WORDINGS_PER_KIND]
        ]
        # Splicing token ids keeps a subject's tokens the same in every wording.
        questions.append([mark_pattern(pattern).replace_subject(subject_ids) for pattern in patterns])
        relations.append(relation_indices)
    return Calibration(questions, np.array(relations), references, text.encode(load_general_text()))


def shuffle_by_hash[Item: (int, str)](items: Iterable[Item], salt: str) -> list[Item]:
    """Returns `items` in a pseudorandom order that depends only on their values and on `salt`."""
    return sorted(items, key=functools.partial(hash_content, 0, salt))
