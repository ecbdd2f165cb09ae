"""Tiny random models and a byte tokenizer, which need no network."""

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
START, END, THINK, END_THINK = 256, 257, 258, 259
VOCABULARY = 260

_COMMON = {"vocab_size": VOCABULARY, "bos_token_id": START, "eos_token_id": END, "initializer_range": 0.15}
_LLAMA = _COMMON | {
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "pad_token_id": None,
}
_CLASSIC = _COMMON | {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
_LLAMA4 = {"head_dim": 16, "intermediate_size_mlp": 64, "num_local_experts": 2, "no_rope_layers": [0, 0]}
_LLAMA4 |= {"floor_scale": 32, "attn_scale": 2.0}
_UNTIED = _LLAMA | {"tie_word_embeddings": False}
_WINDOWED = _UNTIED | {"head_dim": 32, "sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA4 = {"num_hidden_layers": 4, "layer_types": _WINDOWED["layer_types"] * 2, "num_kv_shared_layers": 2}
_GEMMA4 |= {"global_head_dim": 64, "vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8}
_LONG = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [2.0, 3.0, 5.0, 9.0]}
_LONG |= {"factor": 25.6}
_DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32, "linear_num_key_heads": 2}
_DELTA_NET |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_MAMBA2 = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16}

POOLED = {
    "llama": (tf.LlamaConfig, _LLAMA),
    "mistral": (tf.MistralConfig, _LLAMA | {"sliding_window": 16}),
    "qwen3": (tf.Qwen3Config, _LLAMA | {"head_dim": 24}),
    "gemma": (tf.GemmaConfig, _LLAMA | {"head_dim": 16, "tie_word_embeddings": False}),
    "gemma2": (
        tf.Gemma2Config,
        _LLAMA
        | {"head_dim": 16, "sliding_window": 16, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4}
        | {"tie_word_embeddings": False},
    ),
    "gpt2": (tf.GPT2Config, _CLASSIC),
    "opt": (tf.OPTConfig, _CLASSIC | {"ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.15, "pad_token_id": END}),
    "gpt-neox": (tf.GPTNeoXConfig, _CLASSIC | {"intermediate_size": 64}),
    "mixtral": (tf.MixtralConfig, _LLAMA | {"num_local_experts": 3}),
}
# On the pool too, each with a kind of layer that those above lack.
SPECIAL = {
    "sinks": (tf.GptOssConfig, _WINDOWED | {"num_local_experts": 2, "num_experts_per_tok": 1}),
    "gemma3": (tf.Gemma3TextConfig, _WINDOWED),
    "gemma4": (tf.Gemma4TextConfig, _WINDOWED | _GEMMA4),
    "long-rope": (tf.Phi3Config, _LLAMA | {"rope_parameters": _LONG, "original_max_position_embeddings": 40}),
    "hybrid": (tf.Lfm2Config, _UNTIED | {"layer_types": ["conv", "full_attention"]}),
    "qwen3.5": (tf.Qwen3_5TextConfig, _UNTIED | _DELTA_NET),
    "bamba": (tf.BambaConfig, _UNTIED | _MAMBA2 | {"attn_layer_indices": [1]}),
}
STOCK = {
    "falcon-alibi": (tf.FalconConfig, _CLASSIC | {"alibi": True}),
    "bloom": (tf.BloomConfig, _CLASSIC),
    "dynamic-rope": (tf.LlamaConfig, _LLAMA | {"rope_parameters": _DYNAMIC}),
    "mamba": (tf.MambaConfig, _COMMON | {"hidden_size": 32, "num_hidden_layers": 2, "pad_token_id": END}),
    "jamba": (tf.JambaConfig, _UNTIED | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}),
    "llama4": (tf.Llama4TextConfig, _LLAMA | _LLAMA4),
}
# Whether Falcon reaches the attention interface depends on the version of transformers.
ARCHITECTURES = POOLED | SPECIAL | STOCK | {"falcon": (tf.FalconConfig, _CLASSIC)}
ENCODERS = {
    "bert": (tf.BertConfig, _CLASSIC | {"intermediate_size": 64, "max_position_embeddings": 64}),
    "roberta": (tf.RobertaConfig, _CLASSIC | {"intermediate_size": 64, "max_position_embeddings": 66}),
}


def tokenizer(template=CHATML):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    inner.add_tokens(["<think>", "</think>"])
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<|im_start|>", eos_token="<|im_end|>", chat_template=template
    )


def _build(auto_class, name, changes):
    kind, settings = (ARCHITECTURES | ENCODERS)[name]
    torch.manual_seed(0)
    # Only eager attention has Gemma 2's soft cap.
    return auto_class.from_config(kind(**settings | changes), attn_implementation="eager").eval()


def policy(name="llama", **changes):
    return _build(tf.AutoModelForCausalLM, name, changes)


def classifier(name="llama", **changes):
    return _build(tf.AutoModelForSequenceClassification, name, {"num_labels": 1} | changes)


def save(model, folder, template=CHATML):
    model.save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return str(folder)
