"""Convert a SmolLM2 checkpoint from safetensors to an 8-bit GGUF file, with no torch."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from .._errors import ConfigurationError

FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
_SMOLLM_VOCABULARY = 49152


def convert(repository: Path, target: Path) -> None:
    whole = all((repository / name).is_file() for name in FILES)
    config = _read(repository / "config.json") if whole else {}
    if (config.get("model_type"), config.get("vocab_size")) != ("llama", _SMOLLM_VOCABULARY):
        raise ConfigurationError(
            "Only SmolLM2 models are converted. For any other, pass the path of its GGUF file."
        )
    target.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(target, "llama")
    try:
        _add_sizes(writer, config)
        _add_tokenizer(writer, repository, config)
        _add_weights(writer, repository / "model.safetensors", config)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _add_sizes(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def _add_tokenizer(writer: gguf.GGUFWriter, repository: Path, config: Any) -> None:
    tokenizer = _read(repository / "tokenizer.json")
    vocabulary = tokenizer["model"]["vocab"]
    merges = tokenizer["model"]["merges"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    control = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in control else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    template = _read(repository / "tokenizer_config.json").get("chat_template")
    if template:
        writer.add_chat_template(template)


def _add_weights(writer: gguf.GGUFWriter, path: Path, config: Any) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, weights in _tensors(path):
        count = heads.get(name.split(".")[-2])
        if count:
            # Rotary pairs are a head's two halves in the checkpoint, and neighbours in llama.cpp.
            halves = weights.reshape(count, 2, -1, weights.shape[1])
            weights = halves.swapaxes(1, 2).reshape(weights.shape)
        renamed = names.get_name(name, try_suffixes=(".weight",))
        if renamed is None:
            raise ConfigurationError(f"The checkpoint has a tensor that llama.cpp lacks: {name}.")
        if weights.ndim == 1:
            writer.add_tensor(renamed, weights)
        else:
            kind = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(renamed, gguf.quantize(weights, kind), raw_dtype=kind)


def _tensors(path: Path) -> Iterator[tuple[str, NDArray[np.float32]]]:
    # Read by hand: the safetensors package cannot hand BF16 to numpy.
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        base = file.tell()
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if entry["dtype"] != "BF16":
                raise ConfigurationError(f"Only BF16 weights are converted, not {entry['dtype']}.")
            start, end = entry["data_offsets"]
            file.seek(base + start)
            top_halves = np.frombuffer(file.read(end - start), "<u2").astype(np.uint32)
            yield name, (top_halves << 16).view(np.float32).reshape(entry["shape"])
