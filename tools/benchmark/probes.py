"""Times the components of `amnesic`, `consistency` and `causal` that have a speed target of their own.

    python tools/benchmark/probes.py inlp
    python tools/benchmark/probes.py search --patterns=DIRECTORY --facts=DIRECTORY
    python tools/benchmark/probes.py count --patterns=DIRECTORY --facts=DIRECTORY --corpus=FILE

docs/speed.md has the method and the current figures.
"""

import argparse
import os
import resource
import sys

import numpy as np
from harness import time_function

import t5peek


def time_inlp(flags):
    """Compares INLP with the usual loop of classifiers, on states whose variances decay as a network's do."""
    from sklearn.linear_model import SGDClassifier

    from t5peek.methods import erasure
    from t5peek.studies.amnesic_probing.probes import predict_with_probe

    generator = np.random.default_rng(0)
    width = 768
    priors = [0.4, 0.3, 0.2, 0.1]
    labels = generator.choice(len(priors), flags.states * 11 // 10, p=priors)
    states = generator.standard_normal((len(labels), width), np.float32)
    states += 0.1 * generator.standard_normal((len(priors), width), np.float32)[labels]
    rotation = np.linalg.qr(generator.normal(size=(width, width)))[0] * np.arange(1, width + 1)[:, None] ** -0.25
    fit_states, held_out_states = np.split(states @ rotation.astype(np.float32), [flags.states])
    fit_labels, held_out_labels = np.split(labels, [flags.states])
    target_accuracy = np.mean(held_out_labels == 0) + erasure.INLP_TOLERANCE

    def fit_with_t5peek():
        return erasure.fit_inlp(erasure.compute_moments(fit_states, fit_labels), held_out_states, held_out_labels)

    def fit_with_classifiers():
        basis = np.zeros((width, 0), np.float32)
        while True:
            projection = np.eye(width, dtype=np.float32) - basis @ basis.T
            classifier = SGDClassifier(early_stopping=True, n_jobs=-1, random_state=0)
            classifier.fit(fit_states @ projection, fit_labels)
            if classifier.score(held_out_states @ projection, held_out_labels) <= target_accuracy:
                return erasure.Eraser(fit_states.mean(axis=0), basis, basis)
            basis = np.linalg.qr(np.hstack([basis, classifier.coef_.T]))[0].astype(np.float32)

    timing, peer_timing = time_function(fit_with_t5peek, 2), time_function(fit_with_classifiers, 1)
    train_labels, test_labels = np.array_split(held_out_labels, 2)
    for name, outcome in {"t5peek": timing, "SGDClassifier loop": peer_timing}.items():
        eraser = outcome["result"]
        train_states, test_states = np.array_split(eraser(held_out_states), 2)
        accuracy = np.mean(predict_with_probe(train_states, train_labels, test_states) == test_labels)
        print(
            f"{name}: {outcome['seconds']:.1f} s, {eraser.direction_count} directions, "
            f"a new probe at {100 * (accuracy - np.mean(test_labels == 0)):+.1f} points over the majority class"
        )
    print(f"t5peek's speedup: {peer_timing['seconds'] / timing['seconds']:.1f}x")


def time_search(flags):
    """Compares the candidate search with transformers, which encodes a prompt once and scores all its candidates."""
    import torch
    import transformers

    from t5peek.evaluation import cloze

    model = t5peek.load(flags.model)
    relations = t5peek.relations(flags.patterns, flags.facts, limit=flags.limit)[::3]
    peer = transformers.T5ForConditionalGeneration.from_pretrained(flags.model).eval()
    t5peek.studies.consistency(model, relations)
    timing = time_function(lambda: t5peek.studies.consistency(model, relations).predictions, 1)
    query_columns = ["relation", "subject", "pattern"]
    queries = timing["result"].drop_duplicates(query_columns)
    sample = queries.sample(min(flags.peer_count, len(queries)), random_state=0)
    objects = {relation.name: relation.objects for relation in relations}

    @torch.inference_mode()
    def predict_object(relation, subject, pattern):
        token_ids, prefix_ids, stop_ids = cloze.encode_objects(model.text, objects[relation], is_cloze="[Y]" in pattern)
        encoded = peer.encoder(torch.tensor(cloze.encode_queries(model.text, [(subject, pattern)]))).last_hidden_state
        scores = torch.zeros(len(token_ids))
        for length in set(map(len, token_ids)):
            rows = [index for index, ids in enumerate(token_ids) if len(ids) == length]
            ids = torch.tensor([[0, *prefix_ids, *token_ids[index]] for index in rows])
            output = peer(encoder_outputs=(encoded.expand(len(rows), -1, -1),), decoder_input_ids=ids, use_cache=False)
            log_probs = output.logits[:, -length - 1 :].log_softmax(-1)
            stop_log_probs = log_probs[:, -1, stop_ids].logsumexp(-1)
            scores[rows] = log_probs[:, :-1].gather(2, ids[:, -length:, None]).sum((1, 2)) + stop_log_probs
        return objects[relation][scores.argmax()]

    peer_timing = time_function(lambda: [predict_object(*row) for row in sample[query_columns].to_numpy()], 1)
    rate, peer_rate = len(queries) / timing["seconds"], len(sample) / peer_timing["seconds"]
    is_equal = sample["prediction"] == peer_timing["result"]
    print(f"t5peek {rate:.0f} prompts per second on {len(queries):,}; transformers {peer_rate:.2f} on {len(sample)}")
    print(f"t5peek's speedup: {rate / peer_rate:.0f}x; {is_equal.sum()} of {len(is_equal)} predictions are equal")
    if not is_equal.all():
        sys.exit("The implementations' outputs disagree.")


def time_count(flags):
    """Measures the throughput and memory of corpus counting."""
    import joblib.externals.loky

    from t5peek.data.corpus.counting import count_corpus
    from t5peek.data.corpus.reader import list_corpus_files

    relations, files = t5peek.relations(flags.patterns, flags.facts), list_corpus_files([flags.corpus])
    timing = time_function(lambda: count_corpus(files, relations), 1)
    joblib.externals.loky.get_reusable_executor().shutdown()  # a process's peak memory is reported when it exits
    megabytes = timing["result"].files["characters"].sum() / 1e6
    rate = megabytes / timing["seconds"] / os.cpu_count()
    peak_gigabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
    print(f"{megabytes:.0f} MB in {timing['seconds']:.1f} s, including start-up: {rate:.1f} MB/s per core")
    print(f"{peak_gigabytes:.2f} GB per worker; {len(timing['result'].table):,} counts")


def main():
    cases = {"inlp": time_inlp, "search": time_search, "count": time_count}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--states", type=int, default=100_000)
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--patterns")
    parser.add_argument("--facts")
    parser.add_argument("--limit", type=int, default=40, help="the number of facts of every third relation")
    parser.add_argument("--peer_count", type=int, default=40, help="the number of prompts for transformers")
    parser.add_argument("--corpus", help="a file or a directory")
    flags = parser.parse_args()
    cases[flags.case](flags)


if __name__ == "__main__":
    main()
