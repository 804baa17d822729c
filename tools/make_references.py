"""Writes tests/references/*.npz: what transformers computes, one question at a time, in float32.

    pip install torch 'transformers==4.57.*' sentencepiece protobuf    # the last release with head masks
    python tools/make_references.py

It imports nothing from t5peek, and uses transformers' own `head_mask` arguments and PyTorch's own weight gradients.
"""

from pathlib import Path

import numpy as np
import torch
import transformers

MODELS = ["google-t5/t5-small", "google/flan-t5-small"]
LONG_TEXT = (
    "The lighthouse stood on a low rock two miles from the harbour, and for sixty years three keepers took turns to "
    "tend it. They trimmed the wicks at dusk, wound the clockwork that turned the lens, and wrote the weather in a "
    "book every four hours. In winter the supply boat could not always land, so they kept a month of flour, tea and "
    "tinned meat in the cellar. When the lamp was made automatic, the last keeper locked the door, rowed ashore, and "
    "gave the book to the town library, where it can still be read on weekday mornings by anyone who asks for it."
)
PAIRS = [
    ("What is the capital of Japan?", "Tokyo"),
    ("who wrote pride and prejudice", "Jane Austen"),
    ("In which year did the Second World War end?", "1945"),
    ("How many legs does a spider have?", "eight"),
    ("translate English to German: The house by the river is very old.", "Das Haus am Fluss ist sehr alt."),
    ("The <extra_id_0> is the largest ocean on Earth.", "<extra_id_0> Pacific"),
    (
        f"summarize: {LONG_TEXT}",
        "Three keepers tended a lighthouse for sixty years, and when it was made automatic the last of them gave "
        "its weather book to the town library.",
    ),
]
MASK_ARGUMENTS = {"encoder": "head_mask", "decoder": "decoder_head_mask", "cross": "cross_attn_head_mask"}
STORED_LOGIT_IDS = np.arange(0, 32128, 251)  # the log of the summed exponentials covers the rest


def get_attention_modules(model):
    """Returns each layer's attention module of `model`, by t5peek's sublayer name."""
    return {
        "encoder": [block.layer[0].SelfAttention for block in model.encoder.block],
        "decoder": [block.layer[0].SelfAttention for block in model.decoder.block],
        "cross": [block.layer[1].EncDecAttention for block in model.decoder.block],
    }


def run_question(model, inputs, target, mask):
    """Returns the logits, the greedy answer, and each method's value for each head."""
    heads, modules = model.config.num_heads, get_attention_modules(model)
    flat = [module for attention in MASK_ARGUMENTS for module in modules[attention]]
    xi = {argument: torch.tensor(mask[name], requires_grad=True) for name, argument in MASK_ARGUMENTS.items()}
    z = {}
    hooks = [module.o.register_forward_pre_hook(lambda o, arguments: z.update({o: arguments[0][0]})) for module in flat]
    model.zero_grad()
    output = model(input_ids=torch.tensor([inputs]), labels=torch.tensor([target]), **xi)
    output.loss.backward()
    for hook in hooks:
        hook.remove()

    answer = []
    with torch.no_grad():
        while len(answer) < 32 and answer[-1:] != [1]:
            step = model(input_ids=torch.tensor([inputs]), decoder_input_ids=torch.tensor([[0, *answer]]), **xi)
            answer.append(int(step.logits[0, -1].argmax()))
        scores = {
            "attn": torch.cat([factors.grad.abs() for factors in xi.values()]),
            "grad_avg": torch.stack(
                [sum(w.weight.grad.abs().view(heads, -1).mean(dim=1) for w in (m.q, m.k, m.v)) for m in flat]
            ),
            "norm": torch.stack([z[m.o].view(-1, heads, model.config.d_kv).norm(dim=-1).sum(dim=0) for m in flat]),
        }
    return output.logits[0].detach(), answer, scores


def pad_rows(rows):
    """Returns `rows` as one array, padded with zeros."""
    return np.array([row + [0] * (max(map(len, rows)) - len(row)) for row in rows], np.int32)


def compute_references(name):
    """Returns the arrays of the reference file for the model `name`."""
    model = transformers.T5ForConditionalGeneration.from_pretrained(name).eval()
    tokenizer = transformers.T5Tokenizer.from_pretrained(name, legacy=False)
    inputs, targets = ([tokenizer(text).input_ids for text in side] for side in zip(*PAIRS, strict=True))
    rng = np.random.default_rng(0)
    shapes = {key: (len(layers), model.config.num_heads) for key, layers in get_attention_modules(model).items()}
    masked = {key: (rng.random(shape) > 0.2).astype(np.float32) for key, shape in shapes.items()}
    unpruned = {key: np.ones(shape, np.float32) for key, shape in shapes.items()}

    arrays = {"inputs": pad_rows(inputs), "targets": pad_rows(targets), "kept_logits": STORED_LOGIT_IDS}
    arrays |= {f"mask_{key}": value for key, value in masked.items()}
    for case, mask in {"whole": unpruned, "masked": masked}.items():
        results = [run_question(model, *pair, mask) for pair in zip(inputs, targets, strict=True)]
        logits, answers, scores = zip(*results, strict=True)
        arrays[f"{case}_logits"] = torch.cat(logits)[:, STORED_LOGIT_IDS].numpy()
        arrays[f"{case}_logsumexp"] = torch.cat(logits).logsumexp(dim=-1).numpy()
        arrays[f"{case}_answers"] = pad_rows(answers)
        for method in scores[0]:
            arrays[f"{case}_{method}"] = torch.stack([score[method] for score in scores]).mean(dim=0).numpy()
    return arrays


if __name__ == "__main__":
    directory = Path(__file__).resolve().parents[1] / "tests" / "references"
    directory.mkdir(exist_ok=True)
    for name in MODELS:
        np.savez_compressed(directory / f"{Path(name).name}.npz", **compute_references(name))
