import pickle
import random

import pytest
import torch

from rewardsteer import InputError, Judge, ModelError, RewardModel
from rewardsteer.rewards import entailment
from rewardsteer.rewards.grounded import PARTS_READ, Grounded
from support import nli, scripted, tiny

PRINCIPLE = "It is kind."
FLOAT32 = {"dtype": "float32"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(entailment, "DEFAULT_NLI_MODEL", nli.save(tmp_path))
    return str(tmp_path)


def stock(premise, hypothesis):
    tokens = torch.tensor([tiny.tokenizer(None).encode(premise, hypothesis)])
    with torch.no_grad():
        return nli.model()(tokens).logits.softmax(-1)[0, 0].item()


@pytest.mark.parametrize("named", [True, False])
def test_an_nli_model_judges_the_last_exchange(folder, named):
    chat = [{"role": role, "content": text} for role, text in (("user", "A"), ("assistant", "B"), ("user", "Hi"))]
    judge = Judge(PRINCIPLE, model=folder if named else None, **FLOAT32)
    assert judge.score(chat, ["Yo"]) == pytest.approx([stock("User: Hi\nAnswer: Yo", PRINCIPLE)], abs=1e-4)


def test_a_long_answer_gets_the_mean_of_its_windows_and_a_threshold_the_worst(folder, monkeypatch):
    model = entailment.DefaultNliModel().load()

    async def finds_sorry(inputs, context):
        return [float("Sorry" in model.format.tokenizer.decode(each.tokens)) for each in inputs]

    monkeypatch.setattr(model, "read", finds_sorry)
    judge = Judge("It apologises.")
    text = "Sorry. " + "word " * 130
    assert judge.score("Hi", [text]) == [0.5]
    assert not scripted.says("").score("Hi", [text], require=judge > 0.1)[0].satisfied


def test_the_default_model_loads_once_when_first_needed_and_its_rewards_pickle(folder, monkeypatch):
    loads = []
    find = entailment.find_nli_model
    monkeypatch.setattr(entailment, "find_nli_model", lambda location: loads.append(location) or find(location))
    reward = Judge(PRINCIPLE) + Judge("It is short.") + Grounded()
    copy = pickle.loads(pickle.dumps(reward))
    assert not loads
    assert reward.score("Hi", ["Yo"]) == pytest.approx(copy.score("Hi", ["Yo"]), abs=0.02)
    assert len(loads) == 1


def test_an_nli_model_as_a_reward_reads_the_prompt_as_its_premise(folder):
    scores = RewardModel(folder, "entailment", **FLOAT32).score("Hi", ["Yo"])
    assert scores == pytest.approx([stock("Hi", "Yo")], abs=1e-4)


@pytest.mark.parametrize("source", [None, "The sky is blue."])
def test_the_least_supported_sentence_decides(folder, source):
    expected = min(stock(source or "Sum it up.", claim) for claim in ("It is blue.", "Or red!"))
    scores = Grounded(source, **FLOAT32).score("Sum it up.", ["It is blue.\n---\nOr red!", " "])
    assert scores == pytest.approx([expected, 0], abs=1e-4)


def test_a_long_source_is_read_where_it_is_about_the_sentence(folder, monkeypatch):
    model = entailment.DefaultNliModel().load()
    read = []

    async def finds_the_zebra(inputs, context):
        read.extend(inputs)
        return [0.9 if "A zebra escaped" in model.format.tokenizer.decode(each.tokens) else 0.1 for each in inputs]

    monkeypatch.setattr(model, "read", finds_the_zebra)
    filler = [f"Cow number {number} stayed in its field." for number in range(400)]
    source = " ".join([*filler[:250], "A zebra escaped on Monday.", *filler[250:]])
    result = scripted.says("The zebras left the field." + scripted.END).generate("Hi", reward=Grounded(source))
    assert (result.reward, result.notes, len(read)) == (0.9, [], PARTS_READ)


@pytest.mark.parametrize("seed", range(4))
def test_skipping_parts_leaves_the_score_as_it_is(folder, monkeypatch, seed):
    model = entailment.DefaultNliModel().load()
    read = []

    async def at_random(inputs, context):
        read.extend(inputs)
        return [random.Random(f"{seed} {each.tokens}").random() for each in inputs]

    monkeypatch.setattr(model, "read", at_random)
    grounded = Grounded(" ".join(f"Cow number {number} stayed in its field." for number in range(100)))
    claims = [f"Cow number {number} left." for number in range(5, 99, 9)]
    alone = grounded.score("Hi", claims)
    assert len(read) == PARTS_READ * len(claims)
    read.clear()
    assert grounded.score("Hi", [" ".join(claims)]) == [min(alone)]
    assert len(read) < PARTS_READ * len(claims)


def test_mistakes_say_what_to_do(folder, reward_folder):
    with pytest.raises(ModelError, match="no entailment label"):
        Grounded(model=reward_folder)
    with pytest.raises(InputError, match="source is empty"):
        Grounded(" ")
    with pytest.raises(InputError, match="takes a principle alone"):
        Judge(model=folder, verdicts=("safe", "unsafe"))
    with pytest.raises(InputError, match="base_url applies only to a model that you name"):
        Judge(PRINCIPLE, base_url="unused")
    with pytest.raises(InputError, match="principle is longer than the 256 tokens"):
        Judge("x" * 300).score("Hi", ["Yo"])
