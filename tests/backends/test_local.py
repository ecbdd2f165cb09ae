"""Local models that are trained in place, watched while they decode, or shared between requests."""

import asyncio
import time

import pytest
import torch
from peft import LoraConfig, get_peft_model

from rewardsteer import ModelError, RewardModel, Steerer
from rewardsteer.backends.base import Row
from rewardsteer.core import event_loop
from rewardsteer.core.decoding import Decoding
from rewardsteer.core.lease import CacheLease
from support import reference, tiny


def train(model, **options):
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 0.05, **options)
    model(torch.tensor([[1, 2, 3]])).logits.square().sum().backward()
    optimizer.step()


def replace_layer(model):
    model.model.layers[0].mlp.down_proj = torch.nn.Linear(64, 48, bias=False)


CHANGES = {
    "optimizer": train,
    "fused optimizer": lambda model: train(model, fused=True),
    "state dict": lambda model: model.load_state_dict({name: -value for name, value in model.state_dict().items()}),
    "data": lambda model: model.model.layers[0].mlp.up_proj.weight.data.mul_(-2),
    "new data": lambda model: setattr(model.model.norm.weight, "data", torch.randn(48)),
    "layer": replace_layer,
}


def greedy(steerer, model, tokenizer):
    expected = reference.greedy(model, reference.chat_ids(tokenizer, "Hi"), 12)
    assert steerer.generate("Hi", temperature=0, max_tokens=12).token_ids == expected
    return expected


@pytest.mark.parametrize("change", CHANGES)
def test_a_policy_follows_its_model(change, tokenizer):
    model = tiny.policy()
    steerer = Steerer(model, tokenizer=tokenizer)
    before = greedy(steerer, model, tokenizer)
    CHANGES[change](model)
    assert greedy(steerer, model, tokenizer) != before
    worker = steerer.backend.worker
    greedy(steerer, model, tokenizer)
    assert steerer.backend.worker is worker


def test_a_policy_follows_its_adapter(tokenizer):
    model = get_peft_model(tiny.policy(), LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
    steerer = Steerer(model, tokenizer=tokenizer)
    base = greedy(steerer, model, tokenizer)
    train(model)
    trained = greedy(steerer, model, tokenizer)
    model.add_adapter("other", LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    assert greedy(steerer, model, tokenizer) == trained != base
    model.set_adapter("other")
    assert greedy(steerer, model, tokenizer) != trained
    with model.disable_adapter():
        assert greedy(steerer, model, tokenizer) == base


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_a_reward_follows_its_model(name, tokenizer):
    model = tiny.classifier(name)
    reward = RewardModel(model, tokenizer=tokenizer)
    before = reward.score("Hi", ["Yes."])
    train(model)
    assert reward.score("Hi", ["Yes."]) == RewardModel(model, tokenizer=tokenizer).score("Hi", ["Yes."]) != before


def test_training_during_a_search_fails_that_search_alone(tokenizer):
    model = tiny.policy()
    steerer = Steerer(model, tokenizer=tokenizer)
    stream = steerer.stream("Hi", min_tokens=900, max_tokens=900)
    next(stream)
    model.load_state_dict(model.state_dict())
    with pytest.raises(ModelError, match="weights changed during this request"):
        list(stream)
    greedy(steerer, model, tokenizer)


async def generate(steerer, watchers, length):
    rows = [Row((1, number), Decoding(length), watch) for number, watch in enumerate(watchers)]
    with CacheLease() as lease:
        return await steerer.backend.generate(rows, lease, lease.policy)


def test_a_watcher_sees_every_token_and_stops_its_row(steerer):
    seen = []
    whole, stopped = event_loop.run(generate(steerer, [lambda new: seen.append(new), lambda new: len(new) > 2], 200))
    assert seen[-1] == whole.tokens and all(new == whole.tokens[: len(new)] for new in seen)
    assert 3 <= len(stopped.tokens) < 200


@pytest.mark.parametrize("length", [1, 900])
def test_a_watchers_exception_fails_its_request(length, steerer):
    with pytest.raises(ZeroDivisionError):
        event_loop.run(generate(steerer, [None, lambda _: 1 / 0], length))


def test_a_busy_loop_gets_one_look_for_all_rows_and_tokens(steerer):
    looks = []

    async def block_the_loop():
        task = asyncio.ensure_future(generate(steerer, [looks.append] * 16, 20))
        await asyncio.sleep(0)
        while steerer.backend.engine.call(lambda: steerer.backend.worker._is_stepping):
            time.sleep(0.01)  # noqa: ASYNC251
        await task

    event_loop.run(block_the_loop())
    assert [len(tokens) for tokens in looks] == [20] * 16


@pytest.mark.parametrize("other", ["the same model", "a pooled model", "another stock model"])
def test_a_long_request_on_the_stock_backend_lets_a_short_one_by(other, steerer, tokenizer):
    model = tiny.policy("bloom")
    stock = Steerer(model, tokenizer=tokenizer)
    others = {"the same model": stock, "a pooled model": steerer}
    second = others.get(other) or Steerer(tiny.policy("mamba"), tokenizer=tokenizer)

    async def race():
        started = asyncio.Event()
        long = asyncio.ensure_future(generate(stock, [lambda _: started.set()], 300))
        await started.wait()
        short = await generate(second, [None], 10)
        assert not long.done()
        return await long, short

    assert event_loop.run(race()) == (
        event_loop.run(generate(stock, [None], 300)),
        event_loop.run(generate(second, [None], 10)),
    )
