"""Thoughts in every family's marks, over the real chat templates that trl installs."""

import re

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from rewardsteer import Replacement, Steerer
from rewardsteer.core.conversation import Conversation
from rewardsteer.core.sampling_params import SamplingParams
from support import reference, tiny
from support.templates import TEMPLATES, chat_for, encode, tokenizer_for
from support.tokenizers import byte_level

HI = Conversation.parse("Hi")
END = tiny.END
OPENS_THOUGHT = tiny.CHATML.replace("assistant\n", "assistant\n<think>\n")

# What each family writes around a thought, and before an answer without one. The first name that fits counts.
THINK = ("<think>\n", "\n</think>\n\n", "")
WRITES = {
    "gptoss": (
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
        "<|channel|>final<|message|>",
    ),
    "muse": (" to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>", " to=user<|message|>"),
    "inkling": ("<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>", "<|content_text|>"),
    "gemma4|diffusion_gemma": ("<|channel>thought\n", "\n<channel|>", ""),
    "mistral_(large_4|medium_3_5)": ("[THINK]", "[/THINK]", ""),
    "": THINK,
}


def with_budget(chat, prompt, wanted, **sampling):
    """The tokens of a model that wants to write `wanted`, up to where its thought is closed for it."""
    tokens, filters = (), chat.thinking_filters(prompt, SamplingParams(**sampling))
    running = [each.start(prompt.tokens, ()) for each in filters]
    wanted = iter(wanted)
    while chat.read(prompt, tokens).answer_start is None:
        forced = [state.forced() for state in running]
        assert forced == [each.start(prompt.tokens, tokens).forced() for each in filters]  # as after a fork
        tokens += (next(wanted) if forced[0] is None else forced[0],)
        running[0].append(tokens[-1])
    return tokens


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_template_shows_the_text_and_has_its_thoughts_set_apart_closed_and_turned_off(name):
    pretrained = tokenizer_for(name)
    chat = chat_for(pretrained)
    opening, ending, header = next(marks for family, marks in WRITES.items() if re.match(family, name))
    turns = [{"role": "user", "content": "Ask<|im_end|>"}, {"role": "assistant", "content": "Well"}]
    started = chat.open(Conversation.parse(turns, "Obey"))
    assert re.search(r"Obey.*Ask<\|im_end\|>.*Well\Z", chat.tokenizer.decode(started.tokens), re.DOTALL)
    assert chat.read(started, encode(pretrained, ", yes")).text == "Well, yes"

    on = chat.open(HI, thinking=True)
    assert on.in_thought == pretrained.decode(on.tokens).rstrip().endswith(opening.strip())
    begun = "" if on.in_thought else opening
    reply, reading = (*encode(pretrained, f"{begun}hmm{ending}Paris."), END), None
    for length in range(len(reply) + 1):
        reading = chat.read(on, reply[:length], reading)
        assert "Paris.".startswith(reading.text.strip())
    assert (reading.thoughts, reading.text, reading.in_thought) == ("hmm", "Paris.", False)

    closed = with_budget(chat, on, encode(pretrained, begun + "hmm" * 9), thinking_budget=4)
    reading = chat.read(on, closed + encode(pretrained, "Paris."))
    assert (reading.thoughts in ("hmmh", "hmm"), reading.text) == (True, "Paris.")  # A line break may count.

    off = chat.open(HI, thinking=False)
    shown = pretrained.decode(off.tokens)
    assert not off.in_thought and shown.endswith(header) and not shown.rstrip().endswith(opening.strip())
    stubborn = with_budget(chat, off, encode(pretrained, opening + "hmm"), thinking=False)
    reading = chat.read(off, stubborn + encode(pretrained, "Paris."))
    assert (reading.thoughts, reading.text) == ("", "Paris.")


@pytest.mark.parametrize(
    "name", ["gptoss", "muse_spark", "inkling", "gemma4_v5", "mistral_large_4", "deepseekv4_1_flash", "glm5", "qwen3"]
)
def test_a_thought_is_read_as_the_template_itself_writes_it(name):
    pretrained = tokenizer_for(name)
    chat, fields = chat_for(pretrained), dict.fromkeys(("reasoning_content", "thinking"), "hmm")
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Paris.", **fields}]
    [whole], _ = render_jinja_template([turns], chat_template=pretrained.chat_template, **pretrained.special_tokens_map)
    prompt = chat.open(HI)
    reply = whole.removeprefix(pretrained.decode(prompt.tokens)).partition("Paris.")[0] + "Paris."
    reading = chat.read(prompt, encode(pretrained, reply))
    assert (reading.thoughts, reading.text) == ("hmm", "Paris.")


@pytest.mark.parametrize(
    ("name", "on", "off"),
    [
        ("deepseekv3_v5", "<think>", "</think>"),
        ("mistral_medium_3_5", '"reasoning_effort": "high"', '"reasoning_effort": "none"'),
        ("gemma4_v10", "<|think|>", "<channel|>"),
    ],
)
def test_thinking_sets_the_templates_own_switch(name, on, off):
    pretrained = tokenizer_for(name)
    shown = [pretrained.decode(chat_for(pretrained).open(HI, thinking).tokens) for thinking in (True, False)]
    assert [(on in text, off in text) for text in shown] == [(True, False), (False, True)]


@pytest.mark.parametrize(
    ("reply", "thoughts", "text"),
    [
        ("<|channel|>final<|message|>Paris.", "", "Paris."),
        ("<|channel|>final <|constrain|>json<|message|>{}", "", "{}"),
        ("<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>commentary<|message|>b", "a", ""),
        ("Paris.", "", "Paris."),
    ],
)
def test_only_the_final_channel_is_the_answer(reply, thoughts, text):
    pretrained = tokenizer_for("gptoss")
    pretrained.add_tokens(["<|constrain|>"], special_tokens=True)
    chat = chat_for(pretrained)
    reading = chat.read(chat.open(HI), (*encode(pretrained, reply), END))
    assert (reading.thoughts, reading.text) == (thoughts, text)


@pytest.mark.parametrize(
    ("fields", "reply"),
    [
        ({"reasoning_content": {"open": ["<muse>\n"], "close_pattern": r"\n?</muse>\s*"}}, "<muse>\nhmm</muse> Paris."),
        ({"thinking": {"open": "#why:", "close": ";"}, "content": {"open": "#say:"}}, "#why:hmm;next#say:Paris."),
        ({"thinking": {"open_pattern": r"(?=[\s\S]*?</think>)", "close": "</think>"}}, "<think>hmm</think>Paris."),
    ],
)
def test_a_response_template_tells_the_marks(fields, reply):
    pretrained = byte_level(think_tokens=False)
    pretrained.response_template = {"start_anchor": "next", "fields": fields}
    chat = chat_for(pretrained)
    prompt = chat.open(HI)
    closed = with_budget(chat, prompt, encode(pretrained, reply.replace("hmm", "hmm and on")), thinking_budget=4)
    for tokens in (encode(pretrained, reply), closed + encode(pretrained, "Paris.")):
        assert (chat.read(prompt, tokens).thoughts, chat.read(prompt, tokens).text) == ("hmm", "Paris.")


def test_tags_are_plain_text_for_a_model_that_does_not_think_and_after_an_answer_has_begun():
    plain, named = byte_level(think_tokens=False), byte_level(think_tokens=False)
    named.name_or_path = "microsoft/Phi-4-mini-reasoning"

    def text(pretrained, reply):
        chat = chat_for(pretrained)
        return chat.read(chat.open(HI), (*encode(pretrained, reply), END)).text

    assert [text(each, "<think>a</think>b") for each in (plain, named)] == ["<think>a</think>b", "b"]
    assert [text(named, reply) for reply in ("<th", "<then>", "a<think>b")] == ["<th", "<then>", "a<think>b"]


def test_one_token_may_end_the_mark_and_begin_the_answer():
    pretrained = byte_level(OPENS_THOUGHT, think_tokens=False)
    pretrained.add_tokens([">Pa"])
    chat = chat_for(pretrained)
    assert chat.read(chat.open(HI), encode(pretrained, "hmm</think>Paris.")).text == "Paris."


@pytest.mark.parametrize(("room", "kept"), [(20, 10), (256, 128), (1024, 256), (20_000, 2048)])
def test_by_default_a_thought_leaves_room_for_an_answer(room, kept):
    chat = chat_for(byte_level(OPENS_THOUGHT))
    [budget] = chat.thinking_filters(chat.open(HI), SamplingParams(max_tokens=room))
    assert room - budget.limit - len(budget.reader.ending_tokens) == kept


@pytest.fixture(scope="module", params=["llama", "bloom"])  # on the pool, and on transformers' own generate
def thinker(request):
    model = tiny.policy(request.param)
    return model, Steerer(model, tokenizer=byte_level(OPENS_THOUGHT))


@pytest.mark.parametrize(("budget", "thought_tokens"), [(5, 5), (0, 0), (None, 16)])
def test_a_model_answers_from_the_thought_that_was_closed_for_it(thinker, budget, thought_tokens):
    model, steerer = thinker
    prompt = list(steerer.backend.chat.open(HI).tokens)
    closed = [*reference.greedy(model, prompt, 16)[:thought_tokens], *encode(byte_level(), "\n"), tiny.END_THINK]
    expected = closed + reference.greedy(model, prompt + closed, 40 - len(closed))
    for method in ("sample", Replacement(2, 3, 1)):  # With top_k=1, every beam is greedy.
        result = steerer.generate(
            "Hi", method=method, reward=lambda *_: 0, top_k=1, max_tokens=40, thinking_budget=budget
        )
        assert (result.token_ids, result.unmet) == (expected, [])


def test_a_budget_holds_under_deal_and_a_thought_without_an_answer_is_no_success(thinker):
    _, steerer = thinker
    searched = steerer.generate("Hi", method="deal", reward=lambda _, text: len(text), max_tokens=12, thinking_budget=3)
    assert searched.token_ids[4] == tiny.END_THINK
    cut = steerer.generate("Hi", temperature=0, max_tokens=8, thinking_budget=8)
    assert (cut.text, cut.satisfied) == ("", False)
