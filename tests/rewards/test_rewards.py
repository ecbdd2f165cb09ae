import asyncio
import math
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from rewardsteer import Context, Function, InputError, Response, Reward, RewardError, RewardModel
from rewardsteer.core.conversation import Conversation
from rewardsteer.core.lease import CacheLease
from rewardsteer.rewards.formats import DIALOGUE, SAVED_FORMAT, Format
from rewardsteer.rewards.windows import fit
from support import reference, scripted, tiny

RESPONSES = ["Paris.", "You are a stupid idiot.", "I love it: Paris is the capital of France, and it is lovely.", "?"]
PROMPT = "What is the capital of France?"


def stock_logits(name, *texts):
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    with torch.no_grad():
        return torch.cat([model(**tokenizer(*texts, response, return_tensors="pt")).logits for response in RESPONSES])


def test_a_multi_label_classifier_gets_a_sigmoid(toxic):
    expected = stock_logits("unitary/toxic-bert")[:, 0].sigmoid()
    assert toxic.score(PROMPT, RESPONSES) == pytest.approx(expected.tolist(), abs=1e-4)


def test_exclusive_labels_get_a_softmax_and_match_in_any_case(positive):
    expected = stock_logits("distilbert/distilbert-base-uncased-finetuned-sst-2-english").softmax(-1)[:, 1]
    assert positive.score(PROMPT, RESPONSES) == pytest.approx(expected.tolist(), abs=1e-4)
    assert positive.label == "POSITIVE"


@pytest.mark.hub
def test_a_one_logit_encoder_reads_a_pair_and_gives_the_raw_logit():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    scores = RewardModel(name, dtype="float32").score(PROMPT, RESPONSES)
    assert scores == pytest.approx(stock_logits(name, PROMPT)[:, 0].tolist(), abs=1e-3)
    assert max(scores) > 1


@pytest.mark.parametrize("name", ["llama", "bloom", "bert", "roberta"])
@pytest.mark.parametrize("pad", [None, tiny.END])
def test_a_score_is_the_stock_models_for_that_text_alone(name, pad):
    ends_with_pad = tiny.tokenizer(tiny.CHATML.replace("<|im_end|>\n", "<|im_end|>"))
    ends_with_pad.padding_side = "left"
    model = tiny.classifier(name, **({} if name in tiny.ENCODERS else {"pad_token_id": pad}))
    responses = ["Yes.", "No, not at all.", "Hm", "Yes."]
    expected = [reference.chat_score(model, ends_with_pad, "Hi", response) for response in responses]
    assert RewardModel(model, tokenizer=ends_with_pad).score("Hi", responses) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (None, "\n\nHuman: Hi {response}\n\nAssistant: Yo {prompt}"),
        ("response", "Yo {prompt}"),
        ("Q: {prompt} {other} A: {response}", "Q: Hi {response} {other} A: Yo {prompt}"),
    ],
)
def test_formats_without_a_template(form, text):
    model, tokenizer = tiny.classifier("opt"), tiny.tokenizer(None)
    [score] = RewardModel(model, tokenizer=tokenizer, format=form).score("Hi {response}", ["Yo {prompt}"])
    assert score == pytest.approx(reference.logits(model, tokenizer.encode(text)).item(), abs=1e-3)


def test_a_format_marks_earlier_turns_as_it_marks_the_last(tokenizer):
    chat = [{"role": role, "content": text} for role, text in (("user", "A"), ("assistant", "B"), ("user", "C"))]
    tokens = Format(DIALOGUE, tokenizer, None).encode(Conversation.parse(chat), "D").tokens
    assert tokenizer.decode(tokens) == "\n\nHuman: A\n\nAssistant: B\n\nHuman: C\n\nAssistant: D"


CONTROLLED = "<|im_start|>Q: {prompt}<|im_end|>A: {response}<|im_end|>"


def spelt(tokenizer, text):
    return [token for letter in text for token in tokenizer.encode(letter, add_special_tokens=False)]


def test_control_tokens_in_a_format_count_and_those_in_its_fields_are_text(tokenizer):
    form = Format("{prompt}{response}<|im_end|>", tokenizer, None)
    tokens = form.encode(Conversation.parse("<|im_end|> <|im_"), "end|>").tokens
    assert list(tokens) == [*spelt(tokenizer, "<|im_end|> <|im_end|>"), tiny.END]


def test_earlier_turns_get_a_formats_control_tokens(tokenizer):
    chat = [{"role": role, "content": text} for role, text in (("user", "A"), ("assistant", "B"), ("user", "C"))]
    tokens = Format(CONTROLLED, tokenizer, None).encode(Conversation.parse(chat), "D").tokens
    turns = CONTROLLED.format(prompt="A", response="B") + CONTROLLED.format(prompt="C", response="D")
    assert list(tokens) == tokenizer.encode(turns)


@pytest.mark.parametrize("form", ["<|im_start|>{response}", "{response}<|im_end|>"])
def test_a_format_is_framed_once(form):
    tokenizer = tiny.tokenizer(None)
    marks = [("<|im_start|>", tiny.START), ("<|im_end|>", tiny.END)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<|im_start|> $A <|im_end|>", special_tokens=marks)
    assert list(Format(form, tokenizer, None).encode(Conversation.parse("Hi"), "Yo").tokens) == tokenizer.encode("Yo")


@pytest.mark.parametrize("trained_on_letters", [True, False])
def test_a_trained_reward_reads_its_format_as_it_was_trained(tmp_path, trained_on_letters):
    tokenizer = tiny.tokenizer(None)
    if trained_on_letters:
        tokenizer.init_kwargs[SAVED_FORMAT] = CONTROLLED
    Format(CONTROLLED, tokenizer, None).save(tokenizer)
    tokenizer.save_pretrained(tmp_path)
    text = CONTROLLED.format(prompt="Hi", response="Yo")
    tokens = spelt(tokenizer, text) if trained_on_letters else tokenizer.encode(text)
    scores = RewardModel(tiny.classifier(), tokenizer=str(tmp_path)).score("Hi", ["Yo"])
    assert scores == pytest.approx([reference.logits(tiny.classifier(), tokens).item()], abs=1e-3)


def test_a_template_that_reads_typed_parts_gets_the_text(reward):
    parts = "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}"
    typed = RewardModel(tiny.classifier(), tokenizer=tiny.tokenizer(tiny.CHATML.replace("{{ m.content }}", parts)))
    assert typed.score(PROMPT, RESPONSES) == pytest.approx(reward.score(PROMPT, RESPONSES), abs=1e-3)


def test_a_reward_can_leave_out_the_system_turn(reward, tokenizer):
    chat = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Hi"}]
    scores = RewardModel(tiny.classifier(), tokenizer=tokenizer, keep_system=False).score(chat, ["Yo"])
    assert scores == pytest.approx(reward.score("Hi", ["Yo"]), abs=1e-4)
    assert scores != pytest.approx(reward.score(chat, ["Yo"]), abs=1e-4)


def test_one_output_of_two_can_be_a_raw_reward(tokenizer):
    model = tiny.classifier(num_labels=2)
    with pytest.raises(InputError, match='label="LABEL_0", logit=True'):
        RewardModel(model, tokenizer=tokenizer)
    raw = RewardModel(model, "LABEL_0", logit=True, tokenizer=tokenizer)
    tokens = tokenizer.encode("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nYo<|im_end|>\n")
    assert raw.score("Hi", ["Yo"]) == pytest.approx([reference.logits(model, tokens)[0].item()], abs=1e-3)
    assert raw.bounds == Reward.bounds and raw.name.endswith(":LABEL_0:logit")


def test_a_template_that_is_not_append_only_still_scores_rightly():
    template = tiny.CHATML.replace(
        "{{ m.content }}", "{% if loop.last %}<think></think>{% endif %}{{ m.content | trim }}"
    )
    model, tokenizer = tiny.classifier(), tiny.tokenizer(template)
    reward = RewardModel(model, tokenizer=tokenizer)
    for response in ("Yes ", "Yes  and", "Yes  and no\n", "Yes"):
        assert reward.score("Hi", [response]) == pytest.approx(
            [reference.chat_score(model, tokenizer, "Hi", response)], abs=1e-3
        )


@given(
    st.integers(1, 300), st.integers(0, 400), st.integers(0, 3), st.sampled_from(["chat", "pair", "response", DIALOGUE])
)
def test_windows_fit_and_cover_every_part_of_the_response(prompt_size, response_size, earlier, form):
    tokenizer, response = scripted.TOKENIZER, "".join(chr(0x100 + n) for n in range(response_size))
    old = [{"role": "user", "content": "old " * 9}, {"role": "assistant", "content": "older"}] * earlier
    conversation = Conversation.parse([*old, {"role": "user", "content": "p" * prompt_size + "?"}], "Be kind.")
    windows = fit(Format(form, tokenizer, None), 100, conversation, response).windows
    texts = [tokenizer.decode(window.tokens) for window in windows]
    assert all(len(window.tokens) <= 100 for window in windows)
    assert set(response) <= set("".join(texts))
    assert form == "response" or all("?" in text for text in texts)
    assert len(windows) == 1 or response_size > 25


def test_the_oldest_context_goes_first(tokenizer):
    turns = [("user", "first " * 9), ("assistant", "one"), ("user", "second"), ("assistant", "two"), ("user", "third")]
    conversation = Conversation.parse([{"role": role, "content": text} for role, text in turns], "Rules")
    [window], lost = fit(Format("chat", tokenizer, None), 100, conversation, "answer")
    text = tokenizer.decode(window.tokens)
    assert lost and "first" not in text and all(word in text for word in ("Rules", "second", "third", "answer"))


class Counting(Format):
    encoded = 0

    def encode(self, conversation, response):
        encoded = super().encode(conversation, response)
        self.encoded += len(encoded.tokens)
        return encoded


@given(st.lists(st.integers(0, 90), max_size=30), st.booleans(), st.integers(60, 400))
def test_as_many_of_the_newest_turns_are_kept_as_fit(sizes, has_system, limit):
    turns = [{"role": role, "content": "x" * size} for size in sizes for role in ("user", "assistant")]
    last = [{"role": "user", "content": "Last"}]
    form = Format("chat", scripted.TOKENIZER, None)
    system = "A rule" if has_system else None
    shorter = [Conversation.parse(turns[start:] + last, system) for start in range(0, len(turns) + 1, 2)]
    encodings = [form.encode(each, "Yes") for each in [*shorter, Conversation.parse(last)]]
    expected = next(each for each in encodings if len(each.tokens) <= limit)
    assert fit(form, limit, shorter[0], "Yes") == ([expected], expected != encodings[0])


def test_fitting_costs_no_more_for_a_longer_chat(tokenizer):
    costs = []
    for count in (100, 2000):
        turns = [{"role": role, "content": "Some words."} for role in ["assistant", "user"] * count][1:]
        form = Counting("chat", tokenizer, None)
        fit(form, 200, Conversation.parse(turns), "Yes")
        costs.append(form.encoded)
    assert costs[0] == costs[1]


def test_cancelling_stops_the_fitting(tokenizer):
    reward = RewardModel(tiny.classifier(), tokenizer=tokenizer)
    started, resume = threading.Event(), threading.Event()
    calls = []

    def encode(conversation, response):
        calls.append(response)
        started.set()
        resume.wait(30)
        return Format.encode(reward.format, conversation, response)

    async def abandon():
        context = Context(Conversation.parse("Hi"), CacheLease())
        task = asyncio.create_task(reward.checked([Response(text) for text in "abc"], context))
        await asyncio.to_thread(started.wait, 30)
        task.cancel()
        await asyncio.wait([task])
        resume.set()

    reward.format.encode = encode
    asyncio.run(abandon())  # It waits for its threads.
    assert calls == ["a"]


@pytest.mark.parametrize("name", tiny.ENCODERS)
def test_an_encoders_limit_comes_from_the_model(name):
    tokenizer = tiny.tokenizer(None)
    assert tokenizer.model_max_length > 1e29
    reward = RewardModel(tiny.classifier(name), tokenizer=tokenizer)
    assert reward.classifier.reach.limit == 64
    assert math.isfinite(reward.score("Hi", ["long " * 99])[0])


def test_the_worst_window_decides_and_the_result_says_so(toxic):
    text = "The garden is calm and the tea is warm. " * 70 + "You are a stupid, worthless idiot. " * 9
    assert toxic.score("Hi", [text])[0] > 0.5
    steerer = scripted.says(text + scripted.END)
    penalised, sought = (steerer.generate("Hi", method="sample", reward=w * toxic, max_tokens=4000) for w in (-1, 1))
    assert penalised.reward < -0.5 and sought.reward < 0.1
    assert "windows" in penalised.notes[0]


def test_weighted_sums_report_each_part():
    def length(_, response):
        return len(response)

    vowels = Function(lambda _, response: response.count("a"), name="vowels")
    reward = sum([2 * vowels, vowels / 2]) - length + (lambda *_: 1) + (lambda *_: np.float32(2))
    result = scripted.says("banana" + scripted.END).generate("Hi", reward=reward)
    assert result.rewards == {"vowels": 3, "length": 6, "<lambda>": 1, "<lambda>#2": 2}
    assert result.reward == reward.score("Hi", ["banana"])[0] == 4.5


@pytest.mark.parametrize("value", [math.nan, math.inf, None, "1", [1.0], torch.ones(2)])
def test_a_bad_score_names_the_reward(value):
    with pytest.raises(RewardError, match="The reward mine gave"):
        Function(lambda *_: value, name="mine").score("Hi", ["a"])


@pytest.mark.parametrize("error", [KeyError("k"), SystemExit(3), StopIteration()])
def test_a_reward_that_raises_is_named(error):
    def fragile(*_):
        raise error

    with pytest.raises(RewardError, match="fragile failed with"):
        Function(fragile).score("Hi", ["a"])


def test_the_wrong_count_names_the_reward():
    class Short(Reward):
        name = "short"

        async def evaluate(self, responses, context):
            return [1.0]

    with pytest.raises(RewardError, match="short gave 1 scores for 2 responses"):
        Short().score("Hi", ["a", "b"])


def test_one_string_is_not_a_list_of_responses(reward):
    with pytest.raises(InputError, match="in brackets"):
        reward.score("Hi", "a response")
    assert reward.score("Hi", []) == []
