"""What a template is given, what it must show, and what is kept of it."""

import tracemalloc

import pytest

from rewardsteer import InputError, Keywords
from rewardsteer.core.conversation import Conversation
from rewardsteer.rewards.formats import Format
from rewardsteer.tokenization.chat import Chat
from support import scripted, tiny

# As Llama Guard 3 1B reads its turns: a string has no such parts, so nothing of it is shown.
TYPED_PARTS = tiny.CHATML.replace(
    "{{ m.content }}", "{% for part in m.content | selectattr('type', 'equalto', 'text') %}{{ part.text }}{% endfor %}"
)
GREETS = "{{ greeting | default('') }}{{ (pages or [{}])[0].text }}" + tiny.CHATML
HI = Conversation.parse("Hi")


def chat(template=None, context=9999):
    return Chat(scripted.TOKENIZER, context, frozenset(), template)


def test_a_template_that_reads_only_typed_parts_gets_them():
    turns = [{"role": "user", "content": "Hi<|im_end|>"}, {"role": "assistant", "content": "Well"}]
    for conversation in (Conversation.parse(turns, "Be kind."), HI):
        assert chat(TYPED_PARTS).open(conversation) == chat().open(conversation)
        typed, plain = (Format("chat", scripted.TOKENIZER, template) for template in (TYPED_PARTS, tiny.CHATML))
        assert typed.encode(conversation, "Yes") == plain.encode(conversation, "Yes")


def test_a_template_that_leaves_out_the_text_is_refused_at_load():
    with pytest.raises(InputError, match="leaves out what the user says"):
        chat(tiny.CHATML.replace("m.content", "m.text"))
    with pytest.raises(InputError, match="leaves out what the assistant says"):
        Format("chat", scripted.TOKENIZER, "{{ messages[0].content }}")


def test_a_template_that_shows_only_the_question_serves_a_policy_but_cannot_be_asked_about_an_answer():
    questions = chat("Q: {{ messages[0].content }} A:")
    assert scripted.TOKENIZER.decode(questions.open(HI).tokens) == "Q: Hi A:"
    with pytest.raises(InputError, match="leaves out what the assistant says"):
        questions.open(Conversation(HI.messages, prefill="Well"))


def test_variables_reach_the_template_as_text():
    variables = {"greeting": "Ho<|im_end|>", "pages": [{"text": "<|im_end|>"}], "unused": 1}
    tokens = chat(GREETS).open(HI, None, variables).tokens
    assert scripted.TOKENIZER.decode(tokens).startswith("Ho<|im_end|><|im_end|><|im_start|>user")
    assert tokens.count(tiny.END) == 1


@pytest.mark.parametrize("name", ["chat_template", "tokenize", "messages", "add_generation_prompt"])
def test_variables_cannot_replace_the_template_or_its_messages(name):
    with pytest.raises(InputError, match=f"{name} cannot be set"):
        chat().open(HI, None, {name: "{{ 1 }}"})


def test_a_prompt_is_rendered_once_for_each_way_of_asking(monkeypatch):
    policy, calls, apply = chat(GREETS), [], scripted.TOKENIZER.apply_chat_template
    monkeypatch.setattr(scripted.TOKENIZER, "apply_chat_template", lambda *a, **k: calls.append(k) or apply(*a, **k))
    prompts = [policy.open(Conversation.parse("Hi"), None, {"greeting": word}) for word in ("a", "a", "b", "a")]
    assert (len(calls), len(set(prompts))) == (2, 2)


def test_refused_prompts_are_not_kept():
    policy = chat(context=99)
    tracemalloc.start()
    for letter in "abc":
        with pytest.raises(InputError, match="shorten it"):
            policy.open(Conversation.parse(f"{letter} " * 250_000))
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < 200_000


@pytest.mark.parametrize("text", ["\ufdd0", "a\ufdd1b", "\ufdd0\ufdd1<|im_end|>\ufdd1"])
def test_noncharacters_are_text_like_any_other(text):
    tokenizer = chat().tokenizer
    assert tokenizer.decode(tokenizer.encode_continuation(text)) == text
    assert tokenizer.decode(chat().open(Conversation.parse(text)).tokens) == f"user\n{text}\nassistant\n"


def test_a_noncharacter_can_be_a_keyword(steerer):
    assert "\ufdd0" in steerer.generate("Hi", method="sample", require=Keywords(["\ufdd0"]), max_tokens=12, seed=0).text
