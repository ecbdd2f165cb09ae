"""A real llama.cpp server, on weights written from a transformers Llama."""

import json
import re
import shutil
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

import gguf
import psutil
import pytest

PROGRAM = shutil.which("llama-server")
needs_llama_cpp = pytest.mark.skipif(PROGRAM is None, reason="llama-server is not on the PATH")


def write_gguf(model, tokenizer, path):
    """In float32, so that the server computes what the model does."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    sizes = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "rope_freq_base": config.rope_parameters["rope_theta"],
        "layer_norm_rms_eps": config.rms_norm_eps,
    }
    tokens = tokenizer.convert_ids_to_tokens(range(config.vocab_size))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"] or [["~", "~"]]  # It wants one.
    added = tokenizer.get_added_vocab()
    vocabulary = {
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "smollm",
        "token_list": tokens,
        "token_types": [gguf.TokenType.CONTROL if token in added else gguf.TokenType.NORMAL for token in tokens],
        "token_merges": list(map(" ".join, merges)),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "add_bos_token": False,
        "chat_template": tokenizer.chat_template,
    }
    for key, value in (sizes | vocabulary).items():
        getattr(writer, f"add_{key}")(value)
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, not halves.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, (".weight",)), weight.detach().float().numpy())
    for part in ("header", "kv_data", "tensors"):
        getattr(writer, f"write_{part}_to_file")()
    writer.close()
    return path


@contextmanager
def llama_server(weights, *options, as_router=False):
    source = ("--models-dir", weights.parent) if as_router else ("-m", weights)
    command = [PROGRAM, *source, "--host", "127.0.0.1", "--port", 0, "-np", 4, "-c", 4096, "--no-webui"]
    command += ["-fa", "off", "-ctk", "f32", "-ctv", "f32", *options]
    log = weights.with_name(f"{time.monotonic_ns()}.log")
    with log.open("w") as file, subprocess.Popen(list(map(str, command)), stdout=file, stderr=file) as process:
        try:
            process.url = _ready(process, log)
            yield process
        finally:
            if process.poll() is None:
                for each in [*psutil.Process(process.pid).children(), process]:  # A router starts one for each model.
                    each.kill()


def _ready(process, log):
    for _ in range(1200):
        assert process.poll() is None, log.read_text(errors="replace")
        if found := re.search(r"listening on (http://\S+)", log.read_text(errors="replace")):
            with suppress(OSError), urllib.request.urlopen(f"{found[1]}/health"):
                return found[1]
        time.sleep(0.05)
    raise TimeoutError(log.read_text(errors="replace"))
