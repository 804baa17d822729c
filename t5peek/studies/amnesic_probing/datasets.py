"""The items of amnesic probing, which are labelled words or questions: their states, and the model's accuracy."""

import abc
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from t5peek.common.arguments import spell_setting
from t5peek.common.hashing import hash_content
from t5peek.common.step_cache import StepCache
from t5peek.data import Questions, Treebank
from t5peek.engine.activations import ActivationIndex, read_states
from t5peek.engine.batching import TokenizedExample
from t5peek.engine.model import Model
from t5peek.evaluation.evaluator import Evaluator
from t5peek.evaluation.examples import tokenize_questions
from t5peek.evaluation.settings import EvaluationSettings
from t5peek.methods.erasure import Eraser, Labels, States
from t5peek.studies.amnesic_probing import readout
from t5peek.studies.amnesic_probing.config import LAST_LAYER, MODES
from t5peek.studies.amnesic_probing.layer_names import get_layer_site
from t5peek.tokenization.limits import check_input_length
from t5peek.tokenization.prompts import TextCodec
from t5peek.tokenization.sentinels import check_sentinel_count
from t5peek.tokenization.tokenizer import Tokenizer

# The splits. Erasers are fitted on FIT. HELD_OUT stops INLP and trains the probes, which are tested on TEST.
FIT, HELD_OUT, TEST = range(3)
_SPLIT_CYCLE = (FIT, FIT, HELD_OUT, TEST)


class ErasureOutcome(NamedTuple):
    """The model's behaviour on the evaluated items. The variants are the clean model and then each eraser.

    Attributes:
        is_correct: `[variants, items]`.
        divergences: `[variants, items]`, the KL divergence from the clean distribution; NaN for questions.
        later_states: By eraser and later layer, the states of the items outside `FIT`.
        final_states: By eraser, the decoder's final states of all tokens, with `keep_final_states`.
    """

    is_correct: Bool[np.ndarray, "variants items"]
    divergences: Float[np.ndarray, "variants items"]
    later_states: Sequence[Sequence[States]] = ()
    final_states: Sequence[States] = ()


class ProbingDataset(abc.ABC):
    """Labelled items under one model.

    Attributes:
        mode: `masked`, `unmasked` or `questions`.
        items: One row for each item, with its `split` and its `cluster`, which is its sentence or question.
        labels: One row for each item, and one column for each property.
        is_evaluated: `[items]`, whether the model's accuracy is measured on the item.
    """

    mode: str
    items: pd.DataFrame
    labels: pd.DataFrame
    is_evaluated: Bool[np.ndarray, " items"]

    @abc.abstractmethod
    def get_states(self, layer: str) -> States:
        """Returns the clean states at `layer`, `[items, d_model]`."""

    @abc.abstractmethod
    def evaluate_erasers(self, layer: str, erasers: Sequence[Eraser]) -> ErasureOutcome:
        """Returns the behaviour of the clean model, and of the model with each of `erasers` at `layer`."""


def _assign_splits(keys: Sequence[Any], seed: int) -> dict[Any, tuple[int, int]]:
    """Returns the cluster and the split of each distinct key. Clusters are numbered in a random order."""
    shuffled = sorted(set(keys), key=lambda key: hash_content(seed, key))
    return {key: (cluster, _SPLIT_CYCLE[cluster % len(_SPLIT_CYCLE)]) for cluster, key in enumerate(shuffled)}


def list_supported_modes(tokenizer: Tokenizer) -> tuple[str, ...]:
    """Returns the modes that `tokenizer` allows. The masked mode needs a sentinel."""
    return tuple(mode for mode in MODES if mode != "masked" or tokenizer.sentinel_ids)


def build_word_examples(
    treebank: Treebank, text: TextCodec, mode: str, *, max_words: int, seed: int
) -> tuple[list[TokenizedExample], pd.DataFrame, pd.DataFrame]:
    """Samples words and tokenises their sentences. Duplicates of a sentence share a split.

    Args:
        treebank: The sentences.
        text: The model's tokenizer and input limit.
        mode: `masked` gives an example for each word, and `unmasked` one for each sentence.
        max_words: The maximum sample size.
        seed: Of the sample and the splits.

    Returns:
        The examples, and the `items` and `labels` of `ProbingDataset`. `items` also has each word's `example`, the
        position of its first token in the `encoder` and the `decoder`, and its `token_count`.
    """
    tokenizer = text.required_tokenizer
    is_masked = mode == "masked"
    splits = _assign_splits([tuple(sentence.words) for sentence in treebank.sentences], seed)
    sentences = sorted(treebank.sentences, key=lambda sentence: (splits[tuple(sentence.words)], repr(sentence.labels)))
    all_words = ((row, word) for row, sentence in enumerate(sentences) for word in range(len(sentence.words)))
    if is_masked:  # each word needs its own pass, so sampling across sentences costs nothing more
        words = list(all_words)
        words = sorted(words[index] for index in np.random.default_rng(seed).permutation(len(words))[:max_words])
    else:
        words = list(itertools.islice(all_words, max_words))

    examples, rows, labels = [], [], []
    if is_masked:
        check_sentinel_count(tokenizer, 1, "The masked mode", f"Set {spell_setting('modes')} to 'unmasked'.")
    start_ids = [*tokenizer.start_ids]
    for sentence_index, sentence_words in itertools.groupby(words, key=lambda word: word[0]):
        sentence = sentences[sentence_index]
        word_ids = tokenizer.encode_words(sentence.words, sentence.attached)
        ids = [*start_ids, *itertools.chain(*word_ids), tokenizer.special_ids.eos]
        starts = np.cumsum([len(start_ids), *map(len, word_ids)])
        check_input_length(ids, f"{sentence.origin or sentence.words[:9]}: the sentence", text.max_input_tokens)
        if not is_masked:
            examples.append(TokenizedExample(ids, ids[:-1]))
        for _, word in sentence_words:
            start, stop = starts[word : word + 2]
            if is_masked:
                sentinel = tokenizer.sentinel_ids[0]
                target = [*start_ids, sentinel, *word_ids[word]]
                examples.append(TokenizedExample([*ids[:start], sentinel, *ids[stop:]], target))
            decoder_start = len(start_ids) + 1 if is_masked else start
            rows.append((len(examples) - 1, start, decoder_start, stop - start, *splits[tuple(sentence.words)]))
            labels.append([sentence.labels[name][word] for name in treebank.properties])
    items = pd.DataFrame(rows, columns=["example", "encoder", "decoder", "token_count", "cluster", "split"])
    return examples, items, pd.DataFrame(labels, columns=treebank.properties, dtype=object)


class WordProbingDataset(ProbingDataset):
    """A word's state is that of its first token. A word is correct if all its tokens are, teacher-forced.

    Args:
        model: The model.
        treebank: As in `build_word_examples`, like `mode`, `max_words` and `seed`.
        layers: The layers that `get_states` supports. One pass reads all of them.
    """

    def __init__(
        self, model: Model, treebank: Treebank, mode: str, layers: Sequence[str], *, max_words: int, seed: int
    ) -> None:
        self.mode = mode
        self._model = model
        self._layers = layers
        self.examples, self.items, self.labels = build_word_examples(
            treebank, model.text, mode, max_words=max_words, seed=seed
        )
        self.is_evaluated = self.items["split"].to_numpy() == TEST
        # These arrays have an entry for each token of each word.
        self._word_indices = np.repeat(np.arange(len(self.items)), self.items["token_count"])
        self._is_test_token = self.is_evaluated[self._word_indices]
        offsets = np.arange(len(self._word_indices)) - np.searchsorted(self._word_indices, self._word_indices)
        self._token_examples, starts = self.items[["example", "decoder"]].to_numpy()[self._word_indices].T
        self._token_positions = starts + offsets
        pairs = zip(self._token_examples, self._token_positions, strict=True)
        self._targets = np.array([self.examples[example].target[position] for example, position in pairs])
        # Where each evaluated word starts among the test tokens.
        self._test_word_starts = np.flatnonzero(offsets[self._is_test_token] == 0)

    def get_states(self, layer: str) -> States:
        """Returns the clean states at `layer`, `[words, d_model]`."""
        return self._clean_states[self._layers.index(layer)]

    def evaluate_erasers(
        self,
        layer: str,
        erasers: Sequence[Eraser],
        later_layers: Sequence[str] = (),
        *,
        keep_final_states: bool = False,
    ) -> ErasureOutcome:
        """Runs the clean model, and the model under each eraser.

        Args:
            layer: Where to erase.
            erasers: Applied one at a time.
            later_layers: Where to read `later_states`.
            keep_final_states: Whether to run all words, and not only the evaluated ones, for `final_states`.

        Returns:
            The behaviour and the requested states.
        """
        is_read = self._is_test_token | keep_final_states
        clean_states = self._clean_states[-1]
        if layer == LAST_LAYER:
            erased = [[eraser(clean_states[is_read])] for eraser in erasers]
        else:
            indices = [self._index_words(later, self.items["split"].to_numpy() != FIT) for later in later_layers]
            indices.append(self._index_tokens(is_read))
            variants = [[(get_layer_site(layer, self._model.config), eraser.to_hook())] for eraser in erasers]
            erased = read_states(self._model, self.examples, indices, variants, f"{self.mode}: erasing at {layer}")
        final_states = [states.pop() for states in erased]
        test_states = [clean_states[self._is_test_token]]
        test_states += [states[self._is_test_token[is_read]] for states in final_states]
        is_correct, divergences = readout.grade_states(
            self._output_matrix, test_states, self._targets[self._is_test_token]
        )
        is_word_correct = np.logical_and.reduceat(is_correct, self._test_word_starts, axis=1)
        return ErasureOutcome(is_word_correct, divergences[:, self._test_word_starts], erased, final_states)

    def run_selectivity_control(
        self, final_states: States, labels: Labels, *, step_count: int, seed: int
    ) -> np.ndarray:
        """Runs `readout.run_selectivity_control`, tuned on the words that are not evaluated.

        Args:
            final_states: `[tokens, d_model]`, from `ErasureOutcome`.
            labels: `[words]`, from 0.
            step_count: The number of updates.
            seed: Of the tuning.

        Returns:
            `[evaluated words]`, whether each is correct.
        """
        train, test = (
            readout.LabelledTokens(final_states[rows], self._targets[rows], labels[self._word_indices[rows]])
            for rows in (~self._is_test_token, self._is_test_token)
        )
        is_correct = readout.run_selectivity_control(self._output_matrix, train, test, step_count=step_count, seed=seed)
        return np.logical_and.reduceat(is_correct, self._test_word_starts)

    def _index_words(self, layer: str, words: np.ndarray | slice = slice(None)) -> ActivationIndex:
        site = get_layer_site(layer, self._model.config)
        return ActivationIndex(site, *self.items[["example", site.stack]].to_numpy()[words].T)

    def _index_tokens(self, tokens: np.ndarray | slice = slice(None)) -> ActivationIndex:
        site = get_layer_site(LAST_LAYER, self._model.config)
        return ActivationIndex(site, self._token_examples[tokens], self._token_positions[tokens])

    @functools.cached_property
    def _clean_states(self) -> list[States]:
        """The words' states at each layer, followed by the final states of all their tokens."""
        indices = [*map(self._index_words, self._layers), self._index_tokens()]
        return read_states(self._model, self.examples, indices, [[]], f"{self.mode}: reading states")[0]

    @functools.cached_property
    def _output_matrix(self) -> readout.OutputMatrix:
        return readout.get_output_matrix(self._model)


class QuestionProbingDataset(ProbingDataset):
    """A question's state is the mean over its tokens. It is correct if the generated answer is an exact match.

    Args:
        model: The model.
        questions: With answers and their types.
        settings: The answer length, and the seed of the splits.
    """

    mode = "questions"

    def __init__(self, model: Model, questions: Questions, settings: EvaluationSettings) -> None:
        self._model = model
        self._settings = settings
        texts = questions.list_keys(model.text)
        splits = _assign_splits(texts, settings.seed)
        order = sorted(range(len(texts)), key=lambda row: splits[texts[row]])
        self.questions = questions.select(order)
        self.items = pd.DataFrame([splits[texts[row]] for row in order], columns=["cluster", "split"])
        types = [example.type or "no entity" for example in self.questions]
        self.labels = pd.DataFrame({"answer_type": types}, dtype=object)
        self.is_evaluated = self.items["split"].to_numpy() != FIT  # TEST alone has too few correct answers

    def get_states(self, layer: str) -> States:
        """Returns the clean states at `layer`, `[questions, d_model]`."""
        tokenized = tokenize_questions(self._model, self.questions, needs_answers=True)
        examples = [TokenizedExample(example.inputs) for example in tokenized]
        index = ActivationIndex(get_layer_site(layer, self._model.config), np.arange(len(examples)), positions=None)
        return read_states(self._model, examples, [index], [[]], "questions: reading states")[0][0]

    def evaluate_erasers(self, layer: str, erasers: Sequence[Eraser]) -> ErasureOutcome:
        """Returns the correct answers of the clean model, and of the model with each of `erasers` at `layer`."""
        site = get_layer_site(layer, self._model.config)
        questions = self.questions.select(np.flatnonzero(self.is_evaluated))
        evaluator = Evaluator(self._model, questions, self._settings, StepCache(), "amnesic")
        variants = [evaluator.get_baseline_correct()]
        variants += [evaluator.compute_exact_match("erased", None, [(site, eraser.to_hook())]) for eraser in erasers]
        return ErasureOutcome(np.array(variants), np.full(np.shape(variants), np.nan))
