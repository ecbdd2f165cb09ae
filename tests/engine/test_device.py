"""A device's thread and budget, under forks, dropped models and shortages of memory."""

import gc
import multiprocessing
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rewardsteer import ModelError, Steerer
from rewardsteer.engine import device
from rewardsteer.engine.device import Engine, fastest_dtype
from rewardsteer.engine.kv_pool import KVPool, PoolLayer
from rewardsteer.engine.thread import DeviceThread, without_cudnn_attention
from support import tiny

forks = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")

FORKING_PROGRAM = """
import multiprocessing, sys, torch
from rewardsteer import Steerer

def answers(_=None):
    torch.ones(300, 300).mm(torch.ones(300, 300))
    models = steerer, Steerer(sys.argv[1], dtype="float32")
    return [model.generate("Hi " * 50, seed=1, max_tokens=8).token_ids for model in models]

torch.set_num_threads(2)
steerer = Steerer(sys.argv[1], dtype="float32")
expected = answers()
stream = steerer.stream("Go on", min_tokens=900, max_tokens=900)
next(stream)
torch.ones(300, 300).mm(torch.ones(300, 300))
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map_async(answers, range(2)).get(60) == [expected] * 2
assert answers() == expected
stream = steerer.stream("Python exits while this runs", min_tokens=900, max_tokens=900)
next(stream)
"""


@forks
def test_a_child_forked_during_a_search_uses_old_and_new_models(policy_folder):
    done = subprocess.run([sys.executable, "-c", FORKING_PROGRAM, policy_folder], capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()


def test_a_forked_child_is_told_why_it_cannot_use_a_gpu():
    thread = DeviceThread(torch.device("cuda", 0))
    thread.restart_in_child()
    with pytest.raises(ModelError, match=r"forked process cannot use its parent's cuda:0: .*spawn"):
        thread.call(lambda: None)


def test_giving_way_runs_what_waits_and_nothing_that_comes_later():
    thread, order = DeviceThread(torch.device("cpu")), []

    def short():
        order.append("short")
        thread.post(lambda: order.append("later"))
        thread.give_way()

    def long():
        thread.post(short)
        thread.give_way()
        order.append("long")

    thread.call(long)
    thread.call(lambda: None)
    assert order == ["short", "long", "later"]


def test_four_long_documents_asked_about_in_turn_stay_cached(tokenizer):
    steerer = Steerer(tiny.policy(max_position_embeddings=2048), tokenizer=tokenizer)
    documents = [letter * 1700 for letter in "abcd"]
    for question in ("Who?", "Why?"):
        stats = [steerer.generate(f"{text} {question}", max_tokens=2).stats for text in documents]
    assert all(one.policy_reused > 0.95 * one.prompt_tokens for one in stats)


@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_a_dropped_model_is_freed_without_the_collector(name, tmp_path, caplog):
    caplog.set_level("ERROR", "rewardsteer")  # A captured warning would keep its traceback.
    steerer = Steerer(tiny.save(tiny.policy(name), tmp_path), dtype="float32")
    engine, worker = steerer.backend.engine, steerer.backend.worker
    model = weakref.ref(worker.runner.model.model if name == "llama" else worker.model)
    gc.disable()
    try:
        steerer.generate("Hi", max_tokens=2)
        del steerer
        for _ in range(20):  # The loop's thread may hold the search a little longer.
            engine.call(lambda: torch.ones(200, 200).svd())
        assert model() is None and worker not in Engine.all_tenants()
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_a_later_model_gets_the_pools_memory_and_shrinks_the_budget(name, steerer, tokenizer, monkeypatch):
    worker, sizes = steerer.backend.worker, []
    steerer.generate("Hi", max_tokens=2)
    before = worker.limit
    model = tiny.policy(name)
    model.register_forward_pre_hook(lambda *_: sizes.append(worker.pool_bytes))
    with monkeypatch.context() as patch:
        patch.setattr(device, "HOST_SHARE", device.HOST_SHARE / 100)
        later = Steerer(model, tokenizer=tokenizer)
        assert set(sizes) == {0} and 0 < worker.limit < before / 10
    del later
    steerer.backend.engine.set_budget(None)


def test_a_search_goes_on_while_another_model_loads(steerer, tokenizer):
    options = {"seed": 1, "min_tokens": 300, "max_tokens": 300}
    expected = steerer.generate("Hi", **options).token_ids
    stream = steerer.stream("Hi", **options)
    next(stream)
    with ThreadPoolExecutor() as threads:
        threads.submit(Steerer, tiny.policy(), tokenizer=tokenizer)
        assert [*stream][-1].result.token_ids == expected


def test_a_pool_that_cannot_grow_keeps_its_slots_and_gives_back_the_rest(monkeypatch):
    pool = KVPool([PoolLayer(torch.zeros(1, 2, 1, 4)) for _ in range(3)])
    pool.resize(5)
    cells = [layer.cells.normal_().clone() for layer in pool.layers]
    monkeypatch.setattr(pool.layers[2], "resize", lambda slots: torch.empty(0 if slots == 6 else 2**60))
    assert not pool.try_growing(50)
    for layer, before in zip(pool.layers, cells, strict=True):
        assert torch.equal(layer.cells, before) and layer.address.item() == layer.cells.data_ptr()


@pytest.mark.parametrize(
    ("capability", "model_type", "dtype"),
    [((9, 0), "gemma2", "bfloat16"), ((7, 5), "llama", "float16"), ((7, 5), "gemma3_text", "float32")],
)
def test_a_gpus_default_dtype(capability, model_type, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert fastest_dtype(torch.device("cuda"), model_type) == getattr(torch, dtype)


def test_cudnn_attention_is_off_for_a_gpus_tasks_alone(monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    thread = DeviceThread(torch.device("cuda", 0))
    assert not thread.call(torch.backends.cuda.cudnn_sdp_enabled)
    thread._stop()
    assert torch.backends.cuda.cudnn_sdp_enabled()
    with without_cudnn_attention():
        with without_cudnn_attention():
            pass
        assert not torch.backends.cuda.cudnn_sdp_enabled()
