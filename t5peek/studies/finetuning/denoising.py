"""T5's pre-training objectives: span corruption and salient span masking."""

import itertools
from collections.abc import Sequence

import numpy as np

from t5peek.common.arguments import spell_setting
from t5peek.common.errors import UserError
from t5peek.common.progress import logger
from t5peek.data.entities import Span, find_salient_sentences
from t5peek.engine.batching import TokenizedExample
from t5peek.studies.finetuning.config import FinetuneSettings, SpanFormat
from t5peek.studies.finetuning.sampling import TrainingSampler
from t5peek.tokenization.limits import TRAINING_LENGTH
from t5peek.tokenization.sentinels import check_sentinel_count
from t5peek.tokenization.tokenizer import Tokenizer

NOISE_DENSITY = 0.15
MEAN_SPAN_LENGTH = 3
_ENCODING_BATCH_SIZE = 1000  # the ids of a whole corpus would not fit in memory as lists


def corrupt_spans(token_ids: Sequence[int], tokenizer: Tokenizer, generator: np.random.Generator) -> TokenizedExample:
    """Replaces random spans by sentinels.

    Args:
        token_ids: At least two, without an end token.
        tokenizer: Gives the sentinels and the end token.
        generator: Draws the spans.

    Returns:
        The corrupted input, and a target with each span after its sentinel.
    """
    masked_count = min(max(round(len(token_ids) * NOISE_DENSITY), 1), len(token_ids) - 1)
    span_count = max(round(masked_count / MEAN_SPAN_LENGTH), 1)

    def draw_lengths(total: int) -> np.ndarray:
        """Draws uniformly from the partitions of `total` into `span_count` positive lengths."""
        return np.diff([0, *sorted(1 + generator.choice(total - 1, span_count - 1, replace=False)), total])

    visible_lengths = draw_lengths(len(token_ids) - masked_count)
    masked_lengths = draw_lengths(masked_count)
    tokens = iter(token_ids)
    inputs = [*tokenizer.start_ids]
    target = [*tokenizer.start_ids]
    for index in range(span_count):
        sentinel = tokenizer.sentinel_ids[index]
        inputs += [*itertools.islice(tokens, visible_lengths[index]), sentinel]
        target += [sentinel, *itertools.islice(tokens, masked_lengths[index])]
    return TokenizedExample([*inputs, tokenizer.special_ids.eos], [*target, tokenizer.special_ids.eos])


def mask_span(sentence: str, span: Span, tokenizer: Tokenizer, span_format: SpanFormat) -> TokenizedExample:
    """Returns `sentence` with the characters of `span` masked in `span_format`, and those characters as the target."""
    start, end = span
    before, masked, after = sentence[:start], sentence[start:end], sentence[end:]
    if span_format == "released":
        return TokenizedExample(*tokenizer.encode([f"nem: {before}_X_{after}", masked]))
    return TokenizedExample(*tokenizer.encode([f"{before.rstrip()} <extra_id_0>{after}", f"<extra_id_0> {masked}"]))


def create_span_corruption_sampler(
    passages: Sequence[str], tokenizer: Tokenizer, settings: FinetuneSettings
) -> TrainingSampler:
    """Returns a sampler of `passages`, concatenated and split into sequences of `settings.sequence_length` tokens."""
    encoded = itertools.chain.from_iterable(
        map(tokenizer.encode_content, itertools.batched(passages, _ENCODING_BATCH_SIZE))
    )
    token_ids = np.fromiter(itertools.chain.from_iterable(encoded), np.int32)
    if len(token_ids) < 2:
        raise UserError("The corpus has fewer than two tokens. Give a file with text in it.")
    length = settings.sequence_length
    span_count = max(round(round(min(length, len(token_ids)) * NOISE_DENSITY) / MEAN_SPAN_LENGTH), 1)
    remedy = f"Choose another {spell_setting('objective')}, or lower {spell_setting('sequence_length')}."
    check_sentinel_count(tokenizer, span_count, "Span corruption", remedy)
    sequences = [token_ids[start : start + length] for start in range(0, len(token_ids) - 1, length)]
    return TrainingSampler(
        sequences, lambda sequence, generator: corrupt_spans(sequence.tolist(), tokenizer, generator), settings.seed
    )


def create_salient_span_sampler(
    passages: Sequence[str], tokenizer: Tokenizer, settings: FinetuneSettings
) -> TrainingSampler:
    """Returns a sampler of the sentences of `passages` that have named entities or dates. It masks one of those."""
    if settings.span_format == "sentinel":
        check_sentinel_count(tokenizer, 1, "This span format", f"Set {spell_setting('span_format')} to 'released'.")
    sentences = sorted(find_salient_sentences(passages, settings.spacy))
    encoded = tokenizer.encode([sentence for sentence, _ in sentences])
    items = [item for item, token_ids in zip(sentences, encoded, strict=True) if len(token_ids) < TRAINING_LENGTH]
    if not items:
        raise UserError("No sentence of the corpus has a named entity or a date. Give another corpus.")
    if len(items) < len(sentences):
        logger.info(f"Leaving out {len(sentences) - len(items):,} sentences of {TRAINING_LENGTH} tokens or more.")

    def create_example(item: tuple[str, list[Span]], generator: np.random.Generator) -> TokenizedExample:
        sentence, spans = item
        return mask_span(sentence, spans[generator.integers(len(spans))], tokenizer, settings.span_format)

    return TrainingSampler(items, create_example, settings.seed)
