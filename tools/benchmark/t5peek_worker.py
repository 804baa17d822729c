"""Times one case with t5peek. It imports neither TensorFlow nor gin."""

import jax
import jax.numpy as jnp
from harness import TRAINING_BATCH_SIZE, draw_random_weight, run_worker, time_function

import t5peek
from t5peek.common.step_cache import StepCache
from t5peek.engine.batching import TokenizedExample
from t5peek.engine.memory import DeviceProfile, plan_memory
from t5peek.engine.process import configure_process
from t5peek.engine.sharding import build_abstract_weights, create_mesh
from t5peek.engine.training import Trainer
from t5peek.evaluation.passes import run_cached_pass
from t5peek.methods.importance.registry import build_grad_avg
from t5peek.nn.config import T5Config
from t5peek.nn.sublayers import HEADS, list_sublayers
from t5peek.tokenization.prompts import TextCodec


def load_model(workload):
    """Returns the model of `workload`, with real or random weights."""
    if workload.model_directory:
        return t5peek.load(workload.model_directory, dtype=workload.dtype)
    configure_process()
    config = T5Config(**workload.shape)
    planner = plan_memory(config, workload.dtype, None, DeviceProfile.detect())
    mesh = create_mesh(planner.model_parallel)
    weights = {
        name: jax.device_put(draw_random_weight(name, weight.shape).astype(weight.dtype), weight.sharding)
        for name, weight in build_abstract_weights(config, mesh, workload.dtype).items()
    }
    return t5peek.Model(weights=weights, text=TextCodec(None), mesh=mesh, memory_planner=planner)


def build_examples(workload):
    """Returns the examples of `workload`, with their targets."""
    return [TokenizedExample(*pair) for pair in zip(workload.inputs, workload.targets, strict=True)]


def time_after_warm_up(function, workload):
    """Times `function`. Its first call compiles, or reads the compilation cache, so it is reported separately."""
    return {"first_seconds": time_function(function, 1)["seconds"]} | time_function(function, workload.repeat_count)


def time_answer(workload, noise_sigma=None):
    """Times greedy decoding, with noise of `noise_sigma` at q in every layer if that is set."""
    model = load_model(workload)
    examples = [TokenizedExample(token_ids) for token_ids in workload.inputs]
    sublayer_ids = list_sublayers(model.config, HEADS.sublayers) if noise_sigma else []
    sites = [t5peek.Site.in_sublayer(sublayer_id, "q") for sublayer_id in sublayer_ids]
    noise = [t5peek.Noise.at(site, sigma=noise_sigma) for site in sites]

    def decode_answers():
        answers = model.run(examples, interventions=noise, max_answer_tokens=workload.max_tokens).answers
        return [model.text.special_ids.truncate_at_eos(token_ids) for token_ids in answers]

    return time_after_warm_up(decode_answers, workload)


def time_grad_avg(workload):
    """Times the grad_avg score of every head."""
    model, examples = load_model(workload), build_examples(workload)
    measurements = {"grad_avg": build_grad_avg(HEADS, "absolute")}

    def compute_scores():
        result = run_cached_pass(model, examples, name="benchmark", step_cache=StepCache(), measurements=measurements)
        return result.scores["grad_avg"].tolist()

    return time_after_warm_up(compute_scores, workload)


def time_gradients(workload):
    """Times the gradient maps. The result is each kind of matrix's mean, raw and scaled."""
    from t5peek.studies.gradient_maps.maps import compute_gradient_maps

    model, examples = load_model(workload), build_examples(workload)

    def compute_means():
        table = compute_gradient_maps(model, examples, name="benchmark", step_cache=StepCache()).table
        return table.groupby("matrix")[["gradient", "scaled"]].mean().to_numpy().ravel().tolist()

    return time_after_warm_up(compute_means, workload)


def time_train(workload):
    """Times one epoch. The result is the loss before any step, without dropout."""
    model, examples = load_model(workload), build_examples(workload)
    loss = -model.run(examples).log_probs.sum() / sum(map(len, workload.targets))
    trainer = Trainer(model, learning_rate=1e-3, dropout=0.1, seed=0)

    def train_epoch():
        for start in range(0, len(examples), TRAINING_BATCH_SIZE):
            trainer.take_step(examples[start : start + TRAINING_BATCH_SIZE])
        jax.block_until_ready(trainer.model.weights)

    return time_after_warm_up(train_epoch, workload) | {"result": float(loss)}


def time_one_question(workload):
    """Times one call of `Model.answer` for each question."""
    model = load_model(workload)
    return time_after_warm_up(lambda: [model.answer([question])[0] for question in workload.questions], workload)


def measure_peak_flops(workload):
    """Returns, as `result`, the highest rate of large matrix products on all devices, in operations a second."""
    multiply = jax.jit(lambda x, w: jnp.matmul(x, w.T, precision="highest", preferred_element_type=jnp.float32))
    rates = []
    for rows, inner in [(512, 768), (1024, 1024), (2048, 2048)] if workload.platform == "cpu" else [(8192, 8192)]:
        x, w = (jnp.asarray(draw_random_weight("x", (size, inner)), workload.dtype) for size in (rows, 2 * inner))
        seconds = time_function(lambda x=x, w=w: multiply(x, w).block_until_ready(), 20)["seconds"]
        rates.append(4 * rows * inner**2 / seconds)
    return {"result": max(rates) * jax.device_count()}


CASES = {
    "answer": time_answer,
    "grad_avg": time_grad_avg,
    "gradients": time_gradients,
    "noise": lambda workload: time_answer(workload, noise_sigma=1e-9),  # too small to change an answer
    "train": time_train,
    "one_question": time_one_question,
    "peak_flops": measure_peak_flops,
}

if __name__ == "__main__":
    run_worker(CASES, lambda: (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use"))
