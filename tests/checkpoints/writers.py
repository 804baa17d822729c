"""Writes tiny checkpoints in each format, independently of the code under test."""

import json
import re
from pathlib import Path

import numpy as np
import safetensors.numpy

from t5peek.nn.parameters import get_parameter_shapes

ADAPTED_WEIGHT = "encoder/0/feed_forward/wo"


def make_random_parameters(config, seed=0):
    """Returns standard normal weights for `config`, by canonical name."""
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in get_parameter_shapes(config).items()}


def _fold_heads(name, value):
    """Returns `value` with its heads and kv axes merged."""
    if value.ndim < 3:
        return value
    return value.reshape(len(value), -1) if name.endswith("/o") else value.reshape(-1, value.shape[-1])


def convert_to_hugging_face(config, parameters):
    """Returns the state dict of transformers' `T5ForConditionalGeneration`, without the tied copies."""
    modules = {
        "self_attention": "SelfAttention",
        "cross_attention": "EncDecAttention",
        "feed_forward": "DenseReluDense",
    }
    tensors = {}
    for name, value in parameters.items():
        match name.split("/"):
            case ["embedding"]:
                module = "shared"
            case ["output"]:
                module = "lm_head"
            case [stack, "final_norm"]:
                module = f"{stack}.final_layer_norm"
            case [stack, layer, "position_bias"]:
                module = f"{stack}.block.{layer}.layer.0.SelfAttention.relative_attention_bias"
            case [stack, layer, sublayer, weight]:
                index = min(list(modules).index(sublayer), 1 if stack == "encoder" else 2)
                weight = {"wi": "wi_0", "wi_linear": "wi_1"}.get(weight, weight) if config.gated else weight
                leaf = "layer_norm" if weight == "norm" else f"{modules[sublayer]}.{weight}"
                module = f"{stack}.block.{layer}.layer.{index}.{leaf}"
        tensors[f"{module}.weight"] = np.ascontiguousarray(
            value.T if "position_bias" in name else _fold_heads(name, value)
        )
    return tensors


def write_hugging_face_config(directory, config, **overrides):
    """Writes `config.json`, with the settings in `overrides` replaced."""
    assert config.shared_position_bias, "transformers' T5 has one position bias table per stack"
    activation = "gelu_new" if (config.activation, config.gated) == ("gelu", False) else config.activation
    settings = {
        "model_type": "t5",
        "vocab_size": config.vocab_size,
        "d_model": config.d_model,
        "d_kv": config.d_kv,
        "d_ff": config.d_ff,
        "num_heads": config.num_heads,
        "num_layers": config.encoder_layers,
        "num_decoder_layers": config.decoder_layers,
        "feed_forward_proj": f"gated-{activation}" if config.gated else activation,
        "tie_word_embeddings": config.tied_output,
        "relative_attention_num_buckets": config.position_buckets,
        "relative_attention_max_distance": config.position_max_distance,
        "layer_norm_epsilon": config.norm_epsilon,
    }
    if config.scaled_output != config.tied_output:
        settings["scale_decoder_outputs"] = config.scaled_output
    Path(directory).mkdir(parents=True, exist_ok=True)
    Path(directory, "config.json").write_text(json.dumps(settings | overrides))


def write_hugging_face(directory, config, parameters):
    """Writes `config.json` and `model.safetensors`, and returns the directory."""
    write_hugging_face_config(directory, config)
    safetensors.numpy.save_file(convert_to_hugging_face(config, parameters), Path(directory, "model.safetensors"))
    return directory


def write_lora_adapter(directory, parameters, **settings):
    """Writes an adapter of rank 2 and alpha 6 for `ADAPTED_WEIGHT` of `parameters`, and returns the merged weight."""
    weight = parameters[ADAPTED_WEIGHT]
    rng = np.random.default_rng(0)
    down = rng.normal(size=(2, weight.shape[1])).astype(np.float32)
    up = rng.normal(size=(weight.shape[0], 2)).astype(np.float32)
    module = "base_model.model.encoder.block.0.layer.1.DenseReluDense.wo"
    Path(directory).mkdir(parents=True, exist_ok=True)
    tensors = {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
    safetensors.numpy.save_file(tensors, Path(directory, "adapter_model.safetensors"))
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 6} | settings
    Path(directory, "adapter_config.json").write_text(json.dumps(settings))
    return weight + 3 * up @ down


def write_shards(directory, name, tensors, save, shard_count=3):
    """Writes `tensors` to `shard_count` files with `save`, and their index."""
    weight_map = {key: f"{index % shard_count}-{name}" for index, key in enumerate(tensors)}
    for shard in set(weight_map.values()):
        save({key: value for key, value in tensors.items() if weight_map[key] == shard}, Path(directory, shard))
    Path(directory, f"{name}.index.json").write_text(json.dumps({"weight_map": weight_map}))


def save_flax(tensors, path):
    """Saves a PyTorch-style state dict as a Flax msgpack file."""
    from flax import serialization, traverse_util

    leaves = {}
    for name, value in tensors.items():
        module = name.removesuffix(".weight")
        if module == "shared" or "relative_attention_bias" in module:
            leaves[f"{module}.embedding"] = value
        else:
            leaves[f"{module}.kernel" if value.ndim == 2 else name] = value.T
    Path(path).write_bytes(serialization.msgpack_serialize(traverse_util.unflatten_dict(leaves, sep=".")))


def save_torch(tensors, path, *, zipped):
    """Saves like the conversions from TensorFlow: column-major kernels, and one storage for the tied weights."""
    import torch

    state = {name: torch.from_numpy(np.asfortranarray(value)) for name, value in tensors.items()}
    if "shared.weight" in state:
        padded = torch.cat([torch.zeros(3), state["shared.weight"].flatten()])
        state["shared.weight"] = padded[3:].view(state["shared.weight"].shape)
        state["encoder.embed_tokens.weight"] = state["decoder.embed_tokens.weight"] = state["shared.weight"]
    torch.save(state, path, _use_new_zipfile_serialization=zipped)


def convert_to_mesh_tensorflow(config, parameters):
    """Returns the weights with Mesh TensorFlow's names and axis order."""
    tensors = {}
    for name, value in convert_to_hugging_face(config, parameters).items():
        name = re.sub(r"(block|layer)\.(\d+)", lambda match: f"{match[1]}_{int(match[2]):03}", name).replace(".", "/")
        name = name.replace("norm/weight", "norm/scale").replace("lm_head", "decoder/logits")
        name = name.replace("shared/weight", "shared/embedding")
        name = name.replace("/weight", "" if "Attention" in name else "/kernel")
        tensors[name] = value if name == "shared/embedding" else value.T
    return tensors


def write_mesh_tensorflow(directory, config, parameters, step=10):
    """Writes `model.ckpt-<step>` with TensorFlow, and its gin file. Returns the directory."""
    import tensorflow as tf

    tensors = convert_to_mesh_tensorflow(config, parameters)
    tensors |= {"global_step": np.int64(step), "shared/embedding_slot_vr": np.zeros(3, np.float32)}
    tf.raw_ops.SaveV2(
        prefix=f"{directory}/model.ckpt-{step}",
        tensor_names=list(tensors),
        shape_and_slices=[""] * len(tensors),
        tensors=[tf.constant(value) for value in tensors.values()],
    )
    activation = [config.activation, "linear"] if config.gated else config.activation
    Path(directory, "operative_config.gin").write_text(
        f"import a_module_that_must_not_be_imported\nheads = {config.num_heads}\n"
        f"encoder/SelfAttention.num_heads = %heads\nDenseReluDense.activation = \\\n    {activation!r}\n"
        f"decoder/Unitransformer.shared_embedding_and_softmax_weights = {config.tied_output}\n"
    )
    return directory


def convert_to_t5x(config, parameters, stacked=False):
    """Returns the weights with T5X's names, and each kernel's input axes first."""
    tensors = {}
    for name, value in parameters.items():
        kernel = _fold_heads(name, value).T
        if stacked and value.ndim == 3:
            kernel = value.transpose(1, 2, 0) if name.endswith("/o") else value.transpose(2, 0, 1)
        match name.split("/"):
            case ["embedding"]:
                tensors["token_embedder/embedding"] = value
            case ["output"]:
                tensors["decoder/logits_dense/kernel"] = kernel
            case [stack, "final_norm"]:
                tensors[f"{stack}/{stack}_norm/scale"] = value
            case [stack, layer, "position_bias"]:
                scope = stack if config.shared_position_bias else f"{stack}/layers_{layer}"
                tensors[f"{scope}/relpos_bias/rel_embedding"] = value
            case [stack, layer, sublayer, weight]:
                module = {"feed_forward": "mlp"}.get(sublayer, "attention" if stack == "encoder" else sublayer)
                if weight == "norm":
                    tensors[f"{stack}/layers_{layer}/pre_{module}_layer_norm/scale"] = value
                else:
                    names = {"q": "query", "k": "key", "v": "value", "o": "out", "wi_linear": "wi_1"}
                    weight = "wi_0" if weight == "wi" and config.gated else names.get(weight, weight)
                    module = module.replace("cross", "encoder_decoder")
                    tensors[f"{stack}/layers_{layer}/{module}/{weight}/kernel"] = kernel
    if not stacked:
        return tensors
    groups = {}
    for name, value in tensors.items():
        groups.setdefault(re.sub(r"(\w+)/layers_\d+", r"\1/\1", name), []).append(value)
    return {name: tensors[name] if name in tensors else np.stack(group, axis=1) for name, group in groups.items()}


def write_t5x_config(directory, config):
    """Writes a partial `config.gin`."""
    activations = (config.activation, "linear") if config.gated else (config.activation,)
    Path(directory).mkdir(parents=True, exist_ok=True)
    Path(directory, "config.gin").write_text(
        f"network.T5Config.mlp_activations = {activations!r}\n"
        f"network.T5Config.logits_via_embedding = {config.tied_output}\n"
        f"network.T5Config.num_decoder_layers = {config.decoder_layers}\n"
    )


def write_t5x(directory, config, parameters, step=10, *, version=3, stacked=False):
    """Writes vectors into the index, and every other array as two zarr chunks. Returns the directory."""
    import tensorstore
    from flax import serialization, traverse_util

    write_t5x_config(directory, config)
    leaves = convert_to_t5x(config, parameters, stacked)
    for name, value in leaves.items():
        if value.ndim > 1:
            if version == 2 and value.dtype.name == "bfloat16":
                value = value.view(np.uint16)
            key = f"target.{name.replace('/', '.')}"
            metadata = {"chunks": [-(-len(value) // 2), *value.shape[1:]], "compressor": {"id": "gzip"}}
            store = {"driver": "file", "path": f"{directory}/checkpoint_{step}/{key}"}
            spec = {"driver": "zarr", "kvstore": store, "metadata": metadata}
            tensorstore.open(spec, create=True, dtype=value.dtype, shape=value.shape).result().write(value).result()
            location = {"kvstore": {"driver": "gcs", "bucket": "elsewhere", "path": key}}
            leaves[name] = spec | (location if version == 3 else {"kvstore": {"driver": "gfile"}, "path": key})
    optimizer = {"target": traverse_util.unflatten_dict(leaves, sep="/"), "state": {"step": np.int32(step)}}
    index = serialization.msgpack_serialize({"version": version, "optimizer": optimizer})
    Path(directory, f"checkpoint_{step}", "checkpoint").write_bytes(index)
    return directory


def write_orbax(directory, config, parameters, step=10, *, ocdbt):
    """Writes a T5X checkpoint with Orbax. Returns the directory."""
    import orbax.checkpoint as ocp
    from flax import traverse_util

    write_t5x_config(directory, config)
    target = traverse_util.unflatten_dict(convert_to_t5x(config, parameters), sep="/")
    checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=ocdbt))
    checkpointer.save(
        Path(directory, f"checkpoint_{step}", "state"), {"target": target, "state": {"step": np.int32(step)}}
    )
    Path(directory, f"checkpoint_{step}", "commit_success.txt").touch()
    return directory
