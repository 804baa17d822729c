"""Writes small tokenizers in the layouts in which models are published, without transformers."""

import functools
import io
import json

import sentencepiece
import tokenizers

import t5peek

SENTINELS = [f"<extra_id_{index}>" for index in range(100)]


def list_sentences():
    """Returns the training text of every tokenizer."""
    return [f"{example.question} {example.target}" for example in t5peek.questions()]


def write_json(path, content):
    """Writes `content` to `path`, and creates its directory."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


@functools.cache
def train_sentencepiece(**options):
    """Returns a `spiece.model` of 156 pieces. `options` override those of the trainer."""
    model = io.BytesIO()
    options = {"vocab_size": 156, "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1} | options
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(list_sentences()), model_writer=model, num_threads=1, minloglevel=2, **options
    )
    return model.getvalue()


def write_sentencepiece(directory, settings=None, **options):
    """Writes a `spiece.model` with the trainer's `options`, and `settings` as its `tokenizer_config.json`."""
    write_json(directory / "tokenizer_config.json", {"tokenizer_class": "T5Tokenizer"} | (settings or {}))
    (directory / "spiece.model").write_bytes(train_sentencepiece(**options))


def write_bytes(directory):
    """Writes ByT5's tokenizer."""
    write_json(directory / "tokenizer_config.json", {"tokenizer_class": "ByT5Tokenizer"})


def write_byte_level_bpe(directory, tokenizer_class="RobertaTokenizer", **settings):
    """Writes CodeT5's layout: `vocab.json` of 384 tokens, with <pad> <s> </s> first, and `merges.txt`."""
    trained = tokenizers.ByteLevelBPETokenizer()
    special_tokens = ["<pad>", "<s>", "</s>", "<unk>", "<mask>", *SENTINELS[19::-1]]
    trained.train_from_iterator(list_sentences(), vocab_size=384, special_tokens=special_tokens, show_progress=False)
    write_json(directory / "tokenizer_config.json", {"tokenizer_class": tokenizer_class} | settings)
    write_json(directory / "special_tokens_map.json", {"additional_special_tokens": SENTINELS[:20]})
    trained.save_model(str(directory))
