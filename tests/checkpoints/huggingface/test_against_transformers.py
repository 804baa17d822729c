"""Saves tokenizers, models and adapters with transformers and peft, and compares their outputs with t5peek's."""

import json
import random
import shutil

import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import hf_hub_download

import t5peek
from t5peek.checkpoints import read_tokenizer
from t5peek.checkpoints.huggingface.config_file import parse_config, serialize_config
from t5peek.common.errors import UserError
from t5peek.common.storage import make_path
from t5peek.engine.batching import TokenizedExample
from t5peek.nn.layers import ACTIVATIONS
from t5peek.tokenization.sentinels import decode_answer
from tests.tokenization import tokenizer_files
from tests.tokenization.tokenizer_files import SENTINELS, write_json, write_sentencepiece

pytestmark = pytest.mark.slow

QUESTIONS = ["What is the capital of Peru?", "<hl> Who? </s> é", "Où est 東京"]
ANSWERS = ["Lima", "a <hl> b", "Asia"]
FRAGMENTS = [
    *("<extra_id_0>", "<extra_id_7>", "<extra_id_100>", "</s>", "<s>", "<pad>", "<unk>", "<mask>", "<hl>", "{", "}"),
    *(
        " ",
        " ",
        "  ",
        "\n",
        "\t",
        ".",
        "?",
        "'s",
        "n't",
        "Paris",
        "the",
        "1972",
        "ﬁé",
        "e\u0301",
        "東京",
        "🙂",
        "▁",
        "\xa0",
    ),
]


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def torch():
    module = pytest.importorskip("torch")
    with module.no_grad():
        yield module


def write_flan_tokenizer(directory):
    directory.mkdir()
    for name in ("spiece.model", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download("google/flan-t5-small", name), directory)


def write_legacy_added_tokens(directory):
    write_sentencepiece(directory, {"clean_up_tokenization_spaces": True})
    write_json(directory / "added_tokens.json", {"{": 257, "<hl>": 256})
    write_json(directory / "special_tokens_map.json", {"additional_special_tokens": [*SENTINELS, "<hl>"]})


def write_added_tokens_decoder(directory):
    tokens = {
        "256": {"content": "<hl>", "special": True, "normalized": False},
        "257": {"content": "the", "special": False, "single_word": True},
    }
    write_sentencepiece(directory, {"added_tokens_decoder": tokens})


def write_trained_pipeline(directory):
    """A tokenizer that was trained with the tokenizers library: it lowercases, and appends no end token."""
    import tokenizers

    trained = tokenizers.ByteLevelBPETokenizer(lowercase=True)
    sentences = tokenizer_files.list_sentences()
    trained.train_from_iterator(sentences, vocab_size=300, special_tokens=["<pad>", "</s>"], show_progress=False)
    trained.enable_truncation(4)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>", "eos_token": "</s>"}
    write_json(directory / "tokenizer_config.json", settings)
    trained.save(str(directory / "tokenizer.json"))


TOKENIZER_WRITERS = {
    "flan": write_flan_tokenizer,
    "sentencepiece": write_sentencepiece,
    "no_sentinels": lambda path: write_sentencepiece(path, {"extra_ids": 0}),
    "sentinel_pieces": lambda path: write_sentencepiece(
        path, {"extra_ids": 0}, user_defined_symbols=tuple(f"▁{text}" for text in SENTINELS[9::-1])
    ),
    "legacy_added_tokens": write_legacy_added_tokens,
    "added_tokens_decoder": write_added_tokens_decoder,
    "bytes": tokenizer_files.write_bytes,
    "roberta": tokenizer_files.write_byte_level_bpe,
    "gpt2": lambda path: tokenizer_files.write_byte_level_bpe(path, "GPT2Tokenizer", add_prefix_space=True),
    "trained_pipeline": write_trained_pipeline,
}


def assert_tokenizers_match(directory, reference):
    actual = read_tokenizer(directory, "transformers")
    generator = random.Random(0)
    texts = ["".join(generator.choices(FRAGMENTS, k=generator.randrange(8))) for _ in range(150)]
    for text, token_ids in zip(texts, actual.encode(texts), strict=True):
        assert token_ids == reference(text).input_ids, repr(text)
    assert len(actual) == len(reference)
    for _ in range(100):
        token_ids = [token for token in generator.choices(range(len(actual)), k=8) if token != actual.special_ids.eos]
        assert decode_answer(actual, token_ids, ()) == reference.decode(token_ids, skip_special_tokens=True), token_ids


@pytest.mark.filterwarnings("ignore:This sequence already has")
@pytest.mark.parametrize("name", TOKENIZER_WRITERS)
def test_tokenizer_matches_as_published_and_after_adding_tokens(name, transformers, tmp_path):
    TOKENIZER_WRITERS[name](tmp_path / "published")
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path / "published")
    assert_tokenizers_match(tmp_path / "published", reference)

    reference.add_tokens(["<mask>", "Paris"])
    reference.add_special_tokens({"extra_special_tokens": ["<hl>"]}, replace_extra_special_tokens=False)
    reference.save_pretrained(tmp_path / "saved")
    assert_tokenizers_match(tmp_path / "saved", transformers.AutoTokenizer.from_pretrained(tmp_path / "saved"))


def save_model(directory, transformers, torch, model_type="t5", write_tokenizer=write_sentencepiece, **settings):
    write_tokenizer(directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    shutil.rmtree(directory)
    tokenizer.save_pretrained(directory)
    sizes = {"vocab_size": 384, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_heads": 4, "num_layers": 2}
    config = transformers.AutoConfig.for_model(model_type, **sizes | {"decoder_start_token_id": 0} | settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    for parameter in model.parameters():
        parameter.add_(0.3 * torch.randn_like(parameter))
    model.save_pretrained(directory)
    return model


def assert_outputs_match(model, reference, tokenizer, torch, *, compares_answers=True):
    examples = [TokenizedExample(*model.text.encode(pair)) for pair in zip(QUESTIONS, ANSWERS, strict=True)]
    log_probs = model.run(examples).log_probs
    answers = model.answer(QUESTIONS, max_answer_tokens=8) if compares_answers else None
    for index, question in enumerate(QUESTIONS):
        inputs = tokenizer(question, return_tensors="pt").input_ids
        labels = tokenizer(ANSWERS[index], return_tensors="pt").input_ids
        assert inputs[0].tolist() == examples[index].inputs
        expected = -reference(input_ids=inputs, labels=labels).loss.item() * labels.numel()
        assert log_probs[index] == pytest.approx(expected, abs=1e-3)
        if compares_answers:
            [generated] = reference.generate(input_ids=inputs, max_new_tokens=8)[:, 1:].tolist()
            assert answers[index] == tokenizer.decode(generated, skip_special_tokens=True)


def load_reference(directory, transformers):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(directory).eval()
    return model, transformers.AutoTokenizer.from_pretrained(directory)


MODEL_SETTINGS = {
    "mt5": {"model_type": "mt5", "eos_token_id": [1, *range(100, 156)]},
    "umt5": {"model_type": "umt5"},
    "byt5": {"write_tokenizer": tokenizer_files.write_bytes, "tie_word_embeddings": False, "num_decoder_layers": 1},
    "codet5": {"write_tokenizer": tokenizer_files.write_byte_level_bpe, "eos_token_id": 2, "decoder_start_token_id": 5},
}


@pytest.mark.parametrize("name", MODEL_SETTINGS)
def test_family_matches_and_survives_both_export_formats(name, transformers, torch, tmp_path):
    save_model(tmp_path / "source", transformers, torch, **MODEL_SETTINGS[name])
    model = t5peek.load(tmp_path / "source")
    reference, tokenizer = load_reference(tmp_path / "source", transformers)
    assert_outputs_match(model, reference, tokenizer, torch)

    t5peek.save(model, tmp_path / "native")
    t5peek.save(t5peek.load(tmp_path / "native"), tmp_path / "export", format="huggingface")
    exported, exported_tokenizer = load_reference(tmp_path / "export", transformers)
    assert (type(exported), type(exported_tokenizer)) == (type(reference), type(tokenizer))
    assert_outputs_match(model, exported, exported_tokenizer, torch)
    reloaded = t5peek.load(tmp_path / "export")
    assert (reloaded.config, reloaded.text.special_ids) == (model.config, model.text.special_ids)
    assert reloaded.text.tokenizer.digest == model.text.tokenizer.digest


@pytest.fixture(scope="module")
def base_directory(transformers, torch, tmp_path_factory):
    directory = tmp_path_factory.mktemp("models") / "base"
    save_model(directory, transformers, torch)
    return directory


@pytest.mark.parametrize(
    "seeds",  # of each stored matrix: those with one seed are equal
    [
        {"decoder.embed_tokens": 0},
        {"decoder.embed_tokens": 0, "lm_head": 1},
        {"shared": 0, "encoder.embed_tokens": 1, "decoder.embed_tokens": 1, "lm_head": 1},
        {"shared": 0, "decoder.embed_tokens": 1},
        {"encoder.embed_tokens": 0, "decoder.embed_tokens": 1, "lm_head": 2},
    ],
    ids=str,
)
def test_stored_embeddings_are_tied_as_transformers_ties_them(seeds, base_directory, transformers, torch, tmp_path):
    directory = shutil.copytree(base_directory, tmp_path / "model")
    tensors = safetensors.numpy.load_file(directory / "model.safetensors")
    shape = tensors.pop("shared.weight").shape
    for module, seed in seeds.items():
        tensors[f"{module}.weight"] = np.random.default_rng(seed).normal(size=shape).astype(np.float32)
    safetensors.numpy.save_file(tensors, directory / "model.safetensors")
    model = t5peek.load(directory)
    t5peek.save(model, tmp_path / "export", format="huggingface")
    for path in (directory, tmp_path / "export"):
        assert_outputs_match(model, *load_reference(path, transformers), torch, compares_answers=False)


def test_every_activation_without_parameters_matches(transformers, torch, tmp_path):
    from transformers.activations import ACT2FN

    path = make_path(tmp_path / "config.json")
    x = np.linspace(-12, 12, 97, dtype=np.float32)
    for name in ACT2FN.keys() - {"prelu", "xielu"}:
        for projection in (name, f"gated-{name}"):
            write_json(path, {"model_type": "t5", "feed_forward_proj": projection})
            config = parse_config(path)
            for settings in (json.loads(path.read_text()), serialize_config(config)):
                reference = transformers.T5Config(**settings)
                expected = ACT2FN[reference.dense_act_fn](torch.tensor(x)).numpy()
                np.testing.assert_allclose(ACTIVATIONS[config.activation](x), expected, atol=1e-5, err_msg=projection)
                assert config.gated == reference.is_gated_act


ADAPTER_SETTINGS = {
    "default": {},
    "patterns": {"use_rslora": True, "rank_pattern": {"v": 2}, "alpha_pattern": {r"^decoder\..*\.q": 3}},
    "dora": {"use_dora": True, "target_modules": ["q", "wo", "relative_attention_bias"]},
    "output": {"target_modules": ["wi", "lm_head"]},
    "embeddings": {"target_modules": ["embed_tokens", "o"]},
    "saved_modules": {"modules_to_save": ["embed_tokens", "lm_head", "final_layer_norm"]},
    "trainable_tokens": {"trainable_token_indices": [1, 3, 9]},
    "resized": {},
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ADAPTER_SETTINGS)
def test_adapter_gives_the_function_that_peft_trained(name, base_directory, transformers, torch, tmp_path):
    peft = pytest.importorskip("peft")
    base, tokenizer = load_reference(base_directory, transformers)
    if name == "resized":
        base.resize_token_embeddings(400, mean_resizing=False)
    adapted = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=4, **ADAPTER_SETTINGS[name])).eval()
    for parameter in adapted.parameters():
        parameter.add_(0.2 * torch.randn_like(parameter) * parameter.requires_grad)
    adapted.save_pretrained(tmp_path, safe_serialization=name != "default")
    assert_outputs_match(t5peek.load(tmp_path), adapted, tokenizer, torch, compares_answers=False)


def test_other_adapter_type_is_rejected_by_name(base_directory, transformers, tmp_path):
    peft = pytest.importorskip("peft")
    base, _ = load_reference(base_directory, transformers)
    peft.get_peft_model(base, peft.IA3Config(task_type="SEQ_2_SEQ_LM")).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="adapter type IA3 is not supported"):
        t5peek.load(tmp_path)


def test_trainer_output_opens_its_last_step(base_directory, transformers, torch, tmp_path):
    reference, tokenizer = load_reference(base_directory, transformers)
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=2, save_steps=1, learning_rate=0.1, use_cpu=True, report_to=[], disable_tqdm=True
    )
    rows = [{"input_ids": [5, 6, 1], "labels": [7, 1]}] * 8
    with torch.enable_grad():
        transformers.Trainer(reference, arguments, train_dataset=rows, processing_class=tokenizer).train()
    assert_outputs_match(t5peek.load(tmp_path), reference.eval(), tokenizer, torch, compares_answers=False)
