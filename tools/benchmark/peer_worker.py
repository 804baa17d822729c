"""Times one case with PyTorch, transformers or CTranslate2, each in its fastest setup. It does not import t5peek."""

import contextlib
import functools
import itertools
import json
import math
import os
import re
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from harness import TRAINING_BATCH_SIZE, draw_random_weight, run_worker, time_function

CORE_COUNT = os.cpu_count()


def get_device(workload):
    """Returns PyTorch's name for the device of `workload`."""
    return "cuda" if workload.platform == "gpu" else "cpu"


def load_model(workload):
    """Returns the frozen model of `workload`, with real or random weights."""
    if workload.model_directory:
        model = transformers.T5ForConditionalGeneration.from_pretrained(workload.model_directory)
    else:
        model = build_random_model(workload.shape, get_device(workload), getattr(torch, workload.dtype))
    return model.to(get_device(workload), getattr(torch, workload.dtype)).eval().requires_grad_(False)


def build_random_model(shape, device, dtype):
    """Returns a model of `shape` on `device`, with the values that t5peek's worker has, in `dtype`."""
    config = transformers.T5Config(
        **{name: shape[name] for name in ("vocab_size", "d_model", "d_kv", "d_ff", "num_heads")},
        num_layers=shape["encoder_layers"],
        num_decoder_layers=shape["decoder_layers"],
        feed_forward_proj="gated-gelu" if shape["gated"] else "relu",
        tie_word_embeddings=shape["tied_output"],
        decoder_start_token_id=0,
    )
    with torch.device("meta"):
        model = transformers.T5ForConditionalGeneration(config)
    state = {}
    for name, weight in model.state_dict().items():
        t5peek_name = to_t5peek_name(name, shape["tied_output"])
        if "bias" in t5peek_name:
            values = draw_random_weight(t5peek_name, weight.shape[::-1]).T
        else:
            values = draw_random_weight(t5peek_name, weight.shape)
        state[name] = torch.from_numpy(values).to(device, dtype)
    model.load_state_dict(state, assign=True)
    return model


def to_t5peek_name(name, is_tied):
    """Returns t5peek's name for the weight `name`. With `is_tied`, the output matrix is the embedding."""
    match = re.fullmatch(r"(\w+)\.block\.(\d+)\.layer\.(\d)\.(?:\w+\.)?(\w+)\.weight", name)
    if not match:
        if "final_layer_norm" in name:
            return f"{name.partition('.')[0]}/final_norm"
        return "output" if name == "lm_head.weight" and not is_tied else "embedding"
    stack, layer, index, leaf = match.groups()
    if leaf == "relative_attention_bias":
        return f"{stack}/{layer}/position_bias"
    sublayers = ["self_attention", "cross_attention" if stack == "decoder" else "feed_forward", "feed_forward"]
    leaf = {"layer_norm": "norm", "wi_0": "wi", "wi_1": "wi_linear"}.get(leaf, leaf)
    return f"{stack}/{layer}/{sublayers[int(index)]}/{leaf}"


def list_attentions(model):
    """Returns the attention modules of `model`, in t5peek's order: encoder, decoder, cross."""
    return [
        *(block.layer[0].SelfAttention for block in model.encoder.block),
        *(block.layer[0].SelfAttention for block in model.decoder.block),
        *(block.layer[1].EncDecAttention for block in model.decoder.block),
    ]


def pad_rows(rows, device, value=0):
    """Returns `rows` as one tensor on `device`, padded with `value`."""
    tensors = list(map(torch.tensor, rows))
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value).to(device)


def build_sorted_batches(workload, size):
    """Returns the indices of the examples of `workload`, by length, in batches of `size`."""
    order = sorted(
        range(len(workload.inputs)), key=lambda index: (len(workload.inputs[index]), len(workload.targets[index]))
    )
    return [order[start : start + size] for start in range(0, len(order), size)]


def time_after_warm_up(function, workload):
    """Times `function` on `workload`, after one call: on a few examples, or on a GPU on all, to select its kernels."""
    function(workload.take_first(8) if workload.platform == "cpu" else workload)
    return time_function(lambda: function(workload), workload.repeat_count)


def time_transformers_answer(workload):
    """Times batched greedy decoding with transformers, on a GPU at the faster of two batch sizes."""
    model = load_model(workload)

    def run_case(batch_size, workload):
        answers = [None] * len(workload.inputs)
        for batch in build_sorted_batches(workload, batch_size):
            ids = pad_rows([workload.inputs[index] for index in batch], model.device)
            rows = model.generate(
                input_ids=ids, attention_mask=ids > 0, max_new_tokens=workload.max_tokens, do_sample=False
            )
            for index, row in zip(batch, rows[:, 1:].tolist(), strict=True):
                answers[index] = row[: row.index(1) + 1] if 1 in row else row
        return answers

    batch_sizes = [32] if workload.platform == "cpu" else [1024, 2048]
    timings = [time_after_warm_up(functools.partial(run_case, size), workload) for size in batch_sizes]
    return min(timings, key=lambda timing: timing["seconds"])


def time_one_question(workload):
    """Times one call of `generate` for each question."""
    model, tokenizer = load_model(workload), transformers.AutoTokenizer.from_pretrained(workload.model_directory)

    def answer_question(question):
        ids = model.generate(
            **tokenizer(question, return_tensors="pt").to(model.device), max_new_tokens=workload.max_tokens
        )
        return tokenizer.decode(ids[0], skip_special_tokens=True, clean_up_tokenization_spaces=False)

    answer_question(workload.questions[0])
    return time_function(lambda: [answer_question(question) for question in workload.questions], workload.repeat_count)


def build_translator(workload, model):
    """Converts the current weights of `model`, and returns a function from a workload to its answers."""
    import ctranslate2

    class Converter(ctranslate2.converters.TransformersConverter):
        def load_model(self, *_, **__):
            return model

    directory = Path(workload.scratch_directory, "ctranslate2")
    Converter(workload.model_directory).convert(str(directory), force=True)
    pieces = json.loads((directory / "shared_vocabulary.json").read_text())
    ids = {piece: index for index, piece in reversed(list(enumerate(pieces)))}  # the spare rows repeat the sentinels
    engine = ctranslate2.Translator(
        str(directory), get_device(workload), compute_type="float32", inter_threads=CORE_COUNT, intra_threads=1
    )

    torch.set_num_threads(CORE_COUNT)  # CTranslate2 has just set the OpenMP thread count that PyTorch also uses

    def translate(workload):
        batches = CORE_COUNT * math.ceil(len(workload.inputs) / (CORE_COUNT * 128))  # equally many for each core
        results = engine.translate_batch(
            [[pieces[token] for token in row] for row in workload.inputs],
            max_batch_size=math.ceil(len(workload.inputs) / batches),
            beam_size=1,
            min_decoding_length=0,
            max_decoding_length=workload.max_tokens,
            return_end_token=True,
        )
        return [[ids[piece] for piece in result.hypotheses[0]] for result in results]

    return translate


def time_ctranslate2_answer(workload):
    """Times batched greedy decoding with CTranslate2."""
    return time_after_warm_up(build_translator(workload, load_model(workload)), workload)


def compute_losses(model, workload, batch):
    """Returns the mean token cross-entropy of each example in `batch`."""
    ids, labels = (
        pad_rows([side[index] for index in batch], model.device) for side in (workload.inputs, workload.targets)
    )
    embed = model.get_input_embeddings()
    shifted = torch.nn.functional.pad(labels[:, :-1], (1, 0))
    logits = model(
        inputs_embeds=embed(ids).requires_grad_(torch.is_grad_enabled()),
        decoder_inputs_embeds=embed(shifted).requires_grad_(torch.is_grad_enabled()),
        attention_mask=ids > 0,
        use_cache=False,
    ).logits
    tokens = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1).float(), labels.flatten(), ignore_index=0, reduction="none"
    )
    return tokens.view(labels.shape).sum(dim=1) / (labels > 0).sum(dim=1)


def build_scoring_batches(workload):
    """Returns batches sorted by question length within classes of target length, which minimises padding."""
    length_classes = [max(len(target) - 1, 3).bit_length() for target in workload.targets]
    order = sorted(range(len(workload.inputs)), key=lambda index: (length_classes[index], len(workload.inputs[index])))
    size = 32 if workload.platform == "cpu" else 512
    classes = [list(group) for _, group in itertools.groupby(order, length_classes.__getitem__)]
    return [part.tolist() for members in classes for part in np.array_split(members, math.ceil(len(members) / size))]


def compute_grad_avg(model, workload):
    """Returns the scores. Hooks compute each example's weight gradient from a layer's input and output gradient."""
    heads = model.config.num_heads
    sums = torch.zeros(len(list_attentions(model)), heads, dtype=torch.float64, device=model.device)
    chunk_size = 4 if workload.platform == "cpu" else 128

    def add_gradient(row, x, gradient):
        for x_chunk, gradient_chunk in zip(x.split(chunk_size), gradient.split(chunk_size), strict=True):
            weights = torch.bmm(gradient_chunk.transpose(1, 2), x_chunk).view(len(x_chunk), heads, -1)
            sums[row] += weights.abs_().mean(dim=-1, dtype=torch.float32).sum(dim=0)

    def create_hook(row):
        def hook(_, arguments, output):
            x = arguments[0].detach()
            output.register_hook(lambda gradient: add_gradient(row, x, gradient))

        return hook

    with contextlib.ExitStack() as hooks:
        for row, attention in enumerate(list_attentions(model)):
            for projection in (attention.q, attention.k, attention.v):
                hooks.enter_context(projection.register_forward_hook(create_hook(row)))
        for batch in build_scoring_batches(workload):
            compute_losses(model, workload, batch).sum().backward()
    return (sums / len(workload.inputs)).flatten().tolist()


def time_grad_avg(workload):
    """Times the grad_avg score of every head, in batches."""
    model = load_model(workload)
    return time_after_warm_up(lambda workload: compute_grad_avg(model, workload), workload)


def time_serial_grad_avg(workload):
    """Times the paper's procedure: one backward pass for each question, into the weights' gradients."""
    model = load_model(workload).requires_grad_(True)

    def run_case(workload):
        total = 0
        for index in range(len(workload.inputs)):
            model.zero_grad()
            ids, labels = (
                torch.tensor([side[index]], device=model.device) for side in (workload.inputs, workload.targets)
            )
            model(input_ids=ids, labels=labels).loss.backward()
            rows = [
                sum(w.weight.grad.abs().view(model.config.num_heads, -1).float().mean(dim=1) for w in (a.q, a.k, a.v))
                for a in list_attentions(model)
            ]
            total += torch.cat(rows).double()
        return (total / len(workload.inputs)).tolist()

    return time_after_warm_up(run_case, workload)


def time_serial_gradients(workload):
    """Times the paper's procedure for every attention and feed-forward matrix, raw and scaled."""
    model = load_model(workload)
    weights_by_matrix = {}
    for name, weight in model.named_parameters():
        if ".block." in name and weight.ndim == 2 and "bias" not in name:
            weights_by_matrix.setdefault(to_t5peek_name(name, False).rpartition("/")[2], []).append(
                weight.requires_grad_(True)
            )

    def run_case(workload):
        total = torch.zeros(len(weights_by_matrix), 2, dtype=torch.float64)
        for index in range(len(workload.inputs)):
            model.zero_grad()
            ids, labels = (
                torch.tensor([side[index]], device=model.device) for side in (workload.inputs, workload.targets)
            )
            model(input_ids=ids, labels=labels).loss.backward()
            for row, (_, weights) in zip(total, sorted(weights_by_matrix.items()), strict=True):
                for weight in weights:
                    raw = weight.grad.abs_().mean(dtype=torch.float32)
                    scaled = weight.grad.mul_(weight.detach()).abs_().mean(dtype=torch.float32)
                    row += torch.stack([raw, scaled]).cpu() / len(weights)
        return (total / len(workload.inputs)).flatten().tolist()

    return time_after_warm_up(run_case, workload)


def time_train(workload):
    """Times one epoch with t5peek's batches and Adafactor. The result is the loss before any step, without dropout."""
    model = load_model(workload)
    batches = [
        range(len(workload.inputs))[start : start + TRAINING_BATCH_SIZE]
        for start in range(0, len(workload.inputs), TRAINING_BATCH_SIZE)
    ]
    with torch.no_grad():
        sums = [
            compute_losses(model, workload, batch).cpu() * torch.tensor([len(workload.targets[i]) for i in batch])
            for batch in batches
        ]
    model.train().requires_grad_(True)
    optimizer = transformers.optimization.Adafactor(model.parameters(), lr=1e-3, relative_step=False)

    def take_step(batch):
        ids = pad_rows([workload.inputs[index] for index in batch], model.device)
        labels = pad_rows([workload.targets[index] for index in batch], model.device, -100)
        loss = model(input_ids=ids, attention_mask=ids > 0, labels=labels, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    take_step(batches[0])
    timing = time_function(lambda: [take_step(batch) for batch in batches], workload.repeat_count)
    return timing | {"result": float(torch.cat(sums).sum() / sum(map(len, workload.targets)))}


def time_prune(workload):
    """Times five rounds, least important first.

    CTranslate2 has no masks, so each round converts the model with the masked heads' output weights zeroed. That time
    is reported separately and subtracted.
    """
    model = load_model(workload)
    heads, modules = model.config.num_heads, list_attentions(model)
    is_active = np.ones(len(modules) * heads, bool)
    pools = np.split(np.arange(len(is_active)), np.cumsum([len(model.encoder.block), len(model.decoder.block)]) * heads)
    conversion_seconds = 0.0
    answers = []
    for round_index in range(6):
        start = time.perf_counter()
        translate = build_translator(workload, model)
        conversion_seconds += time.perf_counter() - start
        answers.append(translate(workload))
        del translate
        if round_index == 5:
            with torch.no_grad():  # the targets' log-probabilities, which the earlier rounds get from scoring
                for batch in build_scoring_batches(workload):
                    compute_losses(model, workload, batch)
            break
        scores = np.where(is_active, compute_grad_avg(model, workload), -1)
        for pool in pools:
            is_active[pool[np.argsort(scores[pool], kind="stable")[: round((round_index + 1) * 0.1 * len(pool))]]] = (
                False
            )
        for attention, is_kept in zip(modules, is_active.reshape(-1, heads), strict=True):
            attention.o.weight.view(-1, heads, model.config.d_kv)[:, ~is_kept] = 0
    return {"conversion_seconds": conversion_seconds, "result": {"answers": answers, "is_active": is_active.tolist()}}


CASES = {
    "transformers_answer": time_transformers_answer,
    "ctranslate2_answer": time_ctranslate2_answer,
    "one_question": time_one_question,
    "grad_avg": time_grad_avg,
    "serial_grad_avg": time_serial_grad_avg,
    "serial_gradients": time_serial_gradients,
    "train": time_train,
    "prune": time_prune,
}

if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    run_worker(CASES, lambda: torch.cuda.is_available() and torch.cuda.max_memory_allocated())
