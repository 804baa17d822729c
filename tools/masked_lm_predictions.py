"""Writes a masked language model's ParaRel predictions, for `python -m t5peek.consistency --gin.PREDICTIONS=...`.

    python tools/masked_lm_predictions.py PATTERNS FACTS bert.jsonl

Needs PyTorch and transformers. The prediction is the likeliest of the relation's objects at the one mask.
"""

import argparse
import json
from collections import defaultdict
from itertools import product
from pathlib import Path

import torch
import transformers
from tqdm import tqdm

from t5peek.data.relations import PREDICTION_COLUMNS, fill_pattern, load_relations

TOKENS_PER_BATCH = 2048


def predict_masked_tokens(model, tokenizer, texts: list[str], candidates: list[int]) -> list[int]:
    """Returns, for each of `texts`, the index in `candidates` of the likeliest token at its mask."""
    encoded = tokenizer(texts)["input_ids"]
    by_length = defaultdict(list)
    for row, ids in enumerate(encoded):
        by_length[len(ids)].append(row)
    best_indices = [0] * len(texts)
    for length, rows in by_length.items():
        for batch in torch.tensor(rows).split(max(TOKENS_PER_BATCH // length, 1)):
            ids = torch.tensor([encoded[row] for row in batch])
            states = model.base_model(ids).last_hidden_state[ids == tokenizer.mask_token_id]
            for row, choice in zip(batch.tolist(), model.cls(states)[:, candidates].argmax(-1).tolist(), strict=True):
                best_indices[row] = choice
    return best_indices


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns")
    parser.add_argument("facts")
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", default="google-bert/bert-base-cased", help="a BERT, by hub name or directory")
    parser.add_argument("--relations", nargs="+", help="only these")
    options = parser.parse_args()

    relations = load_relations(options.patterns, options.facts, names=options.relations)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.BertForMaskedLM.from_pretrained(options.model).eval()
    candidates = [tokenizer(list(relation.objects), add_special_tokens=False)["input_ids"] for relation in relations]
    for relation, tokens in zip(relations, candidates, strict=True):
        multi_token_objects = [name for name, ids in zip(relation.objects, tokens, strict=True) if len(ids) != 1]
        if multi_token_objects:
            parser.error(
                f"{multi_token_objects[0]!r} in {relation.name} is not one token, so one mask cannot stand for it"
            )

    with options.output.open("x", encoding="utf-8") as output, torch.inference_mode():
        for relation, tokens in zip(tqdm(relations, unit="relation"), candidates, strict=True):
            queries = list(product(relation.subjects, relation.patterns))
            texts = [fill_pattern(pattern, subject, tokenizer.mask_token) for subject, pattern in queries]
            best_indices = dict(
                zip(queries, predict_masked_tokens(model, tokenizer, texts, [ids[0] for ids in tokens]), strict=True)
            )
            for fact, pattern in product(relation.facts, relation.patterns):
                row = (relation.name, *fact, pattern, relation.objects[best_indices[fact.subject, pattern]])
                print(json.dumps(dict(zip(PREDICTION_COLUMNS, row, strict=True))), file=output)


if __name__ == "__main__":
    main()
