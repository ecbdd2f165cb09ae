"""Tiny tokenizers of each kind."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from support import tiny


def byte_level(template=tiny.CHATML, think_tokens=True):
    """The tiny models' tokenizer. Without `think_tokens` it spells the think tags with ordinary tokens."""
    whole = tiny.tokenizer(template)
    if think_tokens:
        return whole
    description = json.loads(whole.backend_tokenizer.to_str())
    description["added_tokens"] = [token for token in description["added_tokens"] if token["special"]]
    inner = Tokenizer.from_str(json.dumps(description))
    return PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template, **whole.special_tokens_map)


def sentencepiece():
    """Like Llama 2's: a space marker, byte fallback, and a BOS that the tokenizer adds."""
    words = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    inner = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, [("▁", "a")], byte_fallback=True))
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    inner.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    inner.add_special_tokens(["<s>", AddedToken("</s>", lstrip=True, rstrip=True)])
    template = "<s>{% for m in messages %}[{{ m.role }}] {{ m.content }} </s> {% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=template)


def wordpiece():
    """Like BERT's: pieces that join the word before, and no space before a full stop."""
    words = ["[UNK]", "[SEP]", "a", "b", "##a", "##é", ".", "n't", "do", "not"]
    inner = Tokenizer(models.WordPiece({word: n for n, word in enumerate(words)}, unk_token="[UNK]"))
    inner.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    inner.decoder = decoders.WordPiece()
    return PreTrainedTokenizerFast(tokenizer_object=inner, unk_token="[UNK]", sep_token="[SEP]")


def word_level():
    """Whole words and no decoder, so that spaces join them."""
    inner = Tokenizer(models.WordLevel({"<unk>": 0, "a": 1, "b": 2, "日本": 3}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=inner, unk_token="<unk>")
