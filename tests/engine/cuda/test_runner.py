"""The GPU's path, on the CPU with stand-ins for CUDA. `rewardsteer doctor` checks it on a GPU."""

import json
import os
import random
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch

from rewardsteer import RewardModel, Steerer
from rewardsteer.backends import workers
from rewardsteer.backends.checkpoint import Checkpoint
from rewardsteer.engine.cuda import bucket, capture, selection
from rewardsteer.engine.cuda.bucket import Bucket, round_up
from rewardsteer.engine.kv_pool import PoolLayer
from rewardsteer.engine.model import PooledModel, private_copy
from support import cuda, reference, tiny
from support.attention import DEVICE, random_step

pytest.importorskip("triton")
if DEVICE.type == "cuda":
    pytest.skip("the stand-ins need Triton's interpreter", allow_module_level=True)
from rewardsteer.engine.cuda import attention, kernels, runner

FASTEST = "cuda graphs, compiled layers, triton"


@pytest.fixture
def captures(monkeypatch):
    """Load models on the GPU's path, with few and small buckets. Gives the stream of each capture."""

    def on_cuda(model, classifier):
        score = model.score.weight if classifier else None
        return selection.cuda_runner(model, lambda: PooledModel(private_copy(model), score))

    torch._dynamo.reset()
    monkeypatch.setattr(runner, "COMPILER", "eager")
    monkeypatch.setattr(runner, "PLAN_SIZE", 4096)
    monkeypatch.setattr(runner.GraphRunner, "max_tokens", 8)
    monkeypatch.setattr(runner.GraphRunner, "max_rows", 8)
    monkeypatch.setattr(bucket, "LONG_CONTEXT", 14)
    monkeypatch.setattr(bucket, "SPLITS", 2)
    monkeypatch.setattr(attention, "kernels", cuda.quick_kernels())
    monkeypatch.setattr(Checkpoint, "load_packed", Checkpoint.load)
    monkeypatch.setattr(workers, "proven_runner", on_cuda)
    return cuda.fake_cuda(monkeypatch)


@pytest.fixture
def no_compiling(monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "compile", lambda *_, **__: None)


def steerer_for(model, tokenizer):
    return Steerer(model, tokenizer=tokenizer, chat_template="{{ messages[-1].content }}")


def check_answers(steerer, model, tokenizer, prompts=("Hi",), length=2):
    expected = [reference.greedy(model, tokenizer.encode(prompt), length, use_cache=False) for prompt in prompts]
    assert [result.token_ids for result in steerer.batch(prompts, temperature=0, max_tokens=length)] == expected


def small():
    return tiny.policy(num_hidden_layers=1, num_key_value_heads=1)


def test_buckets_are_few_waste_little_and_hold_every_step():
    assert all(count <= round_up(count) <= max(count + 7, 1.25 * count) for count in range(1, 2049))
    every, rng = Bucket.every(2048, 512), random.Random(0)
    assert len(set(every)) == len(every) == 50
    for runs, sizes in [(1, [1]), (9, [1]), (512, [1]), (1, [2048]), (512, [1, 4]), (120, [17]), (3, [2])]:
        step, _ = random_step(rng, runs, 600 // runs, sizes)
        step.outputs = [0] * rng.choice([runs, 512])
        chosen = Bucket.of(step, 512)
        assert chosen in every and chosen.rows >= len(step.outputs)
        assert len(chosen.lay_out(step)) == chosen.paths_at + sum(len(run.path) for run in step.runs)


def test_replays_give_the_stock_answer_and_no_request_compiles_or_captures(captures, tokenizer, monkeypatch):
    compiled = []
    monkeypatch.setattr(runner, "COMPILER", lambda graph, _: compiled.append(graph) or graph)
    monkeypatch.setattr(attention, "kernels", kernels)
    model = tiny.policy("gemma2", num_key_value_heads=1)
    steerer = steerer_for(model, tokenizer)
    after_loading = len(compiled), len(captures)
    check_answers(steerer, model, tokenizer, ["Hi", "Past the window now."], 3)
    assert steerer.backend.path == FASTEST
    assert (len(compiled), len(captures)) == after_loading and 1 <= len(compiled) <= 4


def test_replays_give_the_stock_reward(captures, no_compiling, tokenizer):
    model = tiny.classifier("mistral", num_hidden_layers=1, num_key_value_heads=1)
    reward = RewardModel(model, tokenizer=tokenizer, format="response")
    expected = [model(torch.tensor([tokenizer.encode(text)])).logits.item() for text in ("Yes.", "Yes, I do.")]
    assert reward.classifier.path == FASTEST
    assert reward.score("Hi", ["Yes.", "Yes, I do."]) == pytest.approx(expected, abs=1e-3)


def test_no_two_living_models_capture_on_one_stream(captures):
    kept = capture.Graphs(DEVICE)
    for graphs in [kept, *(None,) * 40]:
        (graphs or capture.Graphs(DEVICE)).capture("key", lambda: None)
    assert captures.count(captures[0]) == 1


def fail(*_, **__):
    raise RuntimeError("injected")


def empty_graphs(monkeypatch):
    monkeypatch.setattr(torch.cuda, "graph", lambda *_, **__: nullcontext())


def replays_that_stop_working(monkeypatch):
    replay = cuda.FakeGraph.replay
    monkeypatch.setattr(cuda.FakeGraph, "replay", lambda graph: (replay(graph), graph.operators.clear()))


def a_failing_compiler(monkeypatch):
    monkeypatch.setattr(runner, "COMPILER", fail)


def a_wrong_compiler(monkeypatch):
    monkeypatch.setattr(runner, "COMPILER", lambda graph, _: lambda *inputs: [-out for out in graph(*inputs)])


def a_failing_split_kernel(monkeypatch):
    monkeypatch.setattr(attention.kernels, "merge", None)


def kernels_that_keep_an_address(monkeypatch):
    resize = PoolLayer.resize

    def forgetful(layer, slots):
        resize(layer, slots)
        if slots > 1:
            vars(layer).setdefault("kept", layer.cells)
        layer.address.fill_(getattr(layer, "kept", layer.cells).data_ptr())

    monkeypatch.setattr(PoolLayer, "resize", forgetful)


def no_triton(monkeypatch):
    find = selection.importlib.util.find_spec
    monkeypatch.setattr(selection.importlib.util, "find_spec", lambda *name: None if "triton" in name else find(*name))


@pytest.mark.parametrize(
    ("fault", "path", "warning"),
    [
        (empty_graphs, "compiled layers, triton", "replay does not give the step's logits"),
        (replays_that_stop_working, "triton", "differs from the stock model's"),
        (a_failing_compiler, "cuda graphs, triton", "compiling failed"),
        (a_wrong_compiler, "cuda graphs, triton", "differs from the stock model's"),
        (a_failing_split_kernel, "torch", "a trial step failed"),
        (kernels_that_keep_an_address, "torch", "differs from plain torch's"),
        (no_triton, "torch", "Triton is not installed"),
    ],
)
def test_a_fault_at_load_costs_only_what_it_must(fault, path, warning, captures, tokenizer, request, caplog):
    if "compiler" not in fault.__name__:
        request.getfixturevalue("no_compiling")
    fault(request.getfixturevalue("monkeypatch"))
    model = small()
    steerer = steerer_for(model, tokenizer)
    assert steerer.backend.path == path and warning in caplog.text
    check_answers(steerer, model, tokenizer)


@pytest.mark.parametrize(
    ("name", "reason"), [("mixtral", "experts"), ("qwen3.5", "recurrent layers"), ("long-rope", "long RoPE")]
)
def test_a_model_that_cannot_have_graphs_says_why(name, reason, captures, tokenizer, caplog):
    model = tiny.policy(name)
    steerer = steerer_for(model, tokenizer)
    assert (steerer.backend.path, captures) == ("triton", []) and f"it has {reason}" in caplog.text
    check_answers(steerer, model, tokenizer, ["A prompt that reaches forty tokens soon"], 3)


@pytest.mark.parametrize("fails", [False, True])
def test_a_plan_that_outgrows_its_buffer_is_captured_again(fails, captures, no_compiling, tokenizer, monkeypatch):
    model = small()
    steerer, after_loading = steerer_for(model, tokenizer), len(captures)
    steerer.backend.worker.runner._plan = steerer.backend.worker.runner._plan[:80]
    if fails:
        monkeypatch.setattr(torch.cuda, "graph", fail)
    check_answers(steerer, model, tokenizer, ["A prompt with a longer path."])
    assert steerer.backend.path == ("compiled layers, triton" if fails else FASTEST)
    assert fails or len(captures) > after_loading


@pytest.mark.parametrize("splits", [1, 4])
def test_padding_rows_are_zero(splits, monkeypatch):
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    q = torch.ones(1, 1, 8, 16, device=DEVICE)
    attend = attention.TritonAttention(torch.zeros(99, dtype=torch.int32, device=DEVICE), Bucket(8, 8, 1, splits))
    torch.use_deterministic_algorithms(True)  # With this, torch fills uninitialised memory with NaN.
    try:
        assert not attend(PoolLayer(q), q, q, q, 1.0, None, None).any()
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3", "gemma2", "gemma3", "gemma4", "gpt2", "opt", "gpt-neox"])
def test_a_forward_pass_reads_no_value_on_the_host(name):
    """On the meta device, tensors have no values to read."""
    model = PooledModel(tiny.policy(name).to("meta"), None)
    assert selection._rungs_for(model.model, model.pool)[0] == selection.RUNGS
    step, _ = random_step(random.Random(0), 3, 5, [1, 4])
    step.outputs = [0, 1]
    assert runner.GraphRunner(model, compiles=False, captures=False).run(step).shape == (2, tiny.VOCABULARY)


def test_the_kernels_compile_for_real_gpus_within_their_shared_memory(tmp_path):
    limits = {75: 64 * 1024, 86: 99 * 1024, 90: 227 * 1024}
    cases = [
        (75, "float16", (16, 2, 256), (8, 8, 1, 4)),
        (86, "float32", (16, 2, 256), (8, 8, 1, 1)),
        (90, "bfloat16", (32, 8, 128), (64, 64, 16, 1)),
    ]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-P", cuda.__file__, json.dumps(cases)]
    needs = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    assert all(0 < need <= limits[case[0]] for case, need in zip(cases, needs, strict=True))
