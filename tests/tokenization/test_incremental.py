"""A reading that is resumed equals a whole decode, and decodes only what is new."""

import random

import pytest

from rewardsteer.core.conversation import Conversation
from rewardsteer.tokenization.chat import Chat
from support import tiny
from support.tokenizers import sentencepiece, word_level, wordpiece

KINDS = {"bytes": tiny.tokenizer, "sentencepiece": sentencepiece, "wordpiece": wordpiece, "words": word_level}


def whole(chat, prompt, tokens):
    decode = chat.tokenizer.decode
    text = decode(prompt.anchor + tokens)[len(decode(prompt.anchor)) :]
    if not text.lstrip().startswith("<think>"):
        return text, "", False
    thoughts, closed, answer = text.lstrip().removeprefix("<think>").partition("</think>")
    return answer.lstrip(), thoughts.strip().rstrip("\ufffd").strip(), not closed


def pieces(pretrained, rng):
    """Characters of several tokens, any token at all, and long runs of one."""
    ordinary = [token for token in range(len(pretrained)) if "think" not in pretrained.convert_ids_to_tokens(token)]
    while True:
        yield from pretrained.encode(rng.choice(["🙂日本", " a b", "é.", "  ", "\ufffd"]), add_special_tokens=False)
        yield from rng.choices(ordinary, k=rng.randrange(3))
        yield from [rng.choice(ordinary)] * rng.choice([0] * 9 + [20])


@pytest.mark.parametrize("thinks", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_growing_and_cutting_back_equal_a_whole_decode(kind, thinks):
    pretrained, rng = KINDS[kind](), random.Random(0)
    pretrained.add_tokens(["<think>", "</think>"])
    chat, source = Chat(pretrained, 9999, frozenset()), pieces(pretrained, rng)
    prompt = chat.open(Conversation.parse("a"))
    think, end_think = pretrained.convert_tokens_to_ids(["<think>", "</think>"])
    for _ in range(20):
        tokens, reading = (think,) * thinks, None
        for _ in range(60):
            if rng.random() < 0.1:
                tokens = tokens[: rng.randint(0, len(tokens))]
            tokens += tuple(next(source) for _ in range(rng.choice([0, 1, 1, 1, 3, 40])))
            tokens += (end_think,) * (rng.random() < 0.05)
            reading = chat.read(prompt, tokens, reading)
            assert (reading.text, reading.thoughts, reading.in_thought) == whole(chat, prompt, tokens)


@pytest.mark.parametrize("start", ["", "<think>" + "hmm " * 100 + "</think>"])
def test_a_step_decodes_no_more_for_a_long_answer_than_for_a_short_one(start, monkeypatch):
    pretrained, counts = tiny.tokenizer(), []
    chat = Chat(pretrained, 9999, frozenset())
    decode = chat.tokenizer.decode
    monkeypatch.setattr(chat.tokenizer, "decode", lambda tokens: counts.append(len(tokens)) or decode(tokens))
    prompt, tokens = chat.open(Conversation.parse("a")), tuple(pretrained.encode(start + "né 🙂" * 150))
    reading = None
    for length in [*range(len(tokens)), len(tokens) - 300, len(tokens) - 500]:
        counts.clear()
        reading = chat.read(prompt, tokens[:length], reading)
        assert sum(counts) <= 40
    assert reading.answer_start == len(pretrained.encode(start))
