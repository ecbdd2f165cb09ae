"""Every method on every kind of server, against the same model run here."""

import json
import math
import random
from contextlib import ExitStack

import pytest

from rewardsteer import (
    ARGS,
    BannedWords,
    Choice,
    DeAL,
    Endpoint,
    InputError,
    JsonSchema,
    Judge,
    Keywords,
    MaxWords,
    ModelError,
    Regex,
    RewardModel,
    ServerError,
    Steerer,
)
from rewardsteer.backends.base import Row
from rewardsteer.backends.remote.dialect import Dialect, Piece
from rewardsteer.backends.remote.row import RemoteRow
from rewardsteer.core import event_loop
from rewardsteer.core.decoding import Decoding
from rewardsteer.core.lease import CacheLease, Usage
from rewardsteer.core.penalties import Penalties
from support import mock_servers, tiny
from support.llama_server import llama_server, needs_llama_cpp, write_gguf

MOCKS = {"vllm": mock_servers.Vllm, "sglang": mock_servers.Sglang}
METHODS = ["sample", "best-of-n:n=3", "replacement:period=5", "darwin:period=5", "deal:k=3,lookahead=3", "args:k=4"]


@pytest.fixture(scope="module")
def tiny_weights(tmp_path_factory):
    return write_gguf(tiny.policy(), tiny.tokenizer(), tmp_path_factory.mktemp("gguf") / "tiny.gguf")


@pytest.fixture(scope="module", params=[*MOCKS, pytest.param("llama.cpp", marks=needs_llama_cpp)])
def url(request):
    with ExitStack() as stack:
        if request.param in MOCKS:
            yield stack.enter_context(MOCKS[request.param](tiny.policy())).url
        else:
            yield stack.enter_context(llama_server(request.getfixturevalue("tiny_weights"), "-t", 1)).url


@pytest.fixture(scope="module")
def remote(url, policy_folder):
    return Steerer(policy_folder, base_url=url)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_runs_and_streams_what_it_returns(remote, reward, method):
    options = {"method": method, "reward": reward, "max_tokens": 14, "min_tokens": 9, "seed": 1}
    *updates, last = remote.stream("Hello", **options)
    result = remote.generate("Hello", **options)
    assert "".join(update.text for update in updates) == last.result.text == result.text
    assert 9 <= len(result.token_ids) <= 14 and result.reward == pytest.approx(
        reward.score("Hello", [result.text])[0], abs=1e-4
    )


@pytest.mark.parametrize("method", ["sample", DeAL(3, 4, 2.0), ARGS(5, 3.0)], ids=str)
@pytest.mark.parametrize("prompt", ["Hello", "Größe 日本 <|im_end|>"])
def test_greedy_answers_equal_the_local_ones(remote, steerer, reward, method, prompt):
    """The tiny model writes stray bytes, for which llama.cpp reports no odds."""
    options = {"method": method, "reward": reward, "temperature": 0, "max_tokens": 90 if method == "sample" else 12}
    assert remote.generate(prompt, **options).token_ids == steerer.generate(prompt, **options).token_ids


@pytest.mark.parametrize("seed", range(6))
def test_odds_are_untempered_and_leave_out_what_is_forbidden(remote, steerer, seed):
    draw = random.Random(seed)
    start, named = (tuple(draw.sample(range(256), count)) for count in (9, 3 * (seed % 3)))

    def run(backend, tokens, **how):
        return event_loop.run(backend.generate([Row(tokens, Decoding(**how))], CacheLease(), Usage()))[0]

    forbidden = frozenset(list(run(steerer.backend, start, max_new=1, report_top=4).logprobs[0].top)[::2])
    how = {"report_top": 3, "report_named": named, "forbidden": forbidden}
    found = run(remote.backend, start, max_new=3, temperature=seed % 2 * 0.5, **how)
    for at, odds in enumerate(found.logprobs):
        [expected] = run(steerer.backend, start + found.tokens[:at], max_new=1, **how).logprobs
        assert list(odds.top) == list(expected.top) and found.tokens[at] not in forbidden
        shift = next(iter(odds.top.values())) - next(iter(expected.top.values()))  # SGLang spreads what is forbidden.
        assert abs(shift) < 1e-3 or remote.backend.name == "SGLang"
        ours = {token: value - shift for token, value in (odds.top | odds.named).items()}
        assert ours == pytest.approx(expected.top | expected.named, abs=2e-3)
    assert len(found.logprobs) == 3


def test_branches_differ_and_a_seed_repeats(remote):
    first, again, other = (
        remote.generate("Hi", max_tokens=20, min_tokens=20, seed=seed).token_ids for seed in (1, 1, 2)
    )
    assert first == again != other


def test_requirements_stops_and_judges_work(remote, steerer, monkeypatch):
    monkeypatch.setattr("rewardsteer.rewards.verdicts.LEAST_PROBABILITY", 0)
    require = [Keywords(["zoo"]), MaxWords(3), BannedWords(["x"])]
    assert "zoo" in remote.generate("A zoo", method="sample", require=require, max_tokens=12, seed=0).text.lower()
    plain = remote.generate("Hi", temperature=0, max_tokens=80)
    stop = next(letter for letter in plain.text[5:] if letter.isascii() and letter not in plain.text[:5])
    assert remote.generate("Hi", temperature=0, max_tokens=80, stop=stop).text == plain.text.partition(stop)[0]
    theirs, ours = (Judge("It is kind.", model=each).score("Hi", ["a", "b c"]) for each in (remote, steerer))
    assert theirs == pytest.approx(ours, abs=1e-3)


@pytest.mark.parametrize("method", ["sample", DeAL(2, 2, 2.0)], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"frequency_penalty": 1.5, "presence_penalty": 0.5},
        {"presence_penalty": -1},
        {"require": JsonSchema({"type": "array", "items": {"type": "integer"}, "minItems": 2})},
        {"require": Regex(r"^a\d.*z$")},
        {"require": Choice(["ab", "ac", "b", "cd"])},
    ],
    ids=["frequency", "presence", "json", "regex", "choice"],
)
def test_filtered_greedy_answers_equal_the_local_ones(remote, steerer, reward, method, options):
    options = options | {
        "method": method,
        "reward": reward,
        "temperature": 0,
        "max_tokens": 24 if method == "sample" else 9,
    }
    theirs, ours = (each.generate("Hello", **options) for each in (remote, steerer))
    assert theirs.satisfied and theirs.token_ids == ours.token_ids


def test_sampled_json_is_valid(remote):
    schema = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
    assert list(remote.generate("Hi", method="sample", require=JsonSchema(schema), max_tokens=20, seed=0).parsed) == [
        "a"
    ]


def test_repetition_penalty_spans_the_pieces(remote, steerer):
    options = {"temperature": 0, "repetition_penalty": 1.8, "max_tokens": 70, "min_tokens": 70}
    if remote.backend.name == "SGLang":
        with pytest.raises(InputError, match="use frequency_penalty"):
            remote.generate("Hello", **options)
    else:
        assert remote.generate("Hello", **options).token_ids == steerer.generate("Hello", **options).token_ids


def test_penalties_inside_a_piece_keep_the_distribution():
    class Coin(Dialect):
        async def continue_(self, ask, usage):
            weights = [math.exp(ask.bias.get(token, 0)) for token in (0, 1)]
            return Piece(tuple(random.Random(ask.seed).choices((0, 1), weights, k=ask.length)))

    async def repeats():
        hows = (Decoding(2, temperature=1, key=key, filters=(Penalties(presence=1),)) for key in range(2000))
        rows = [await RemoteRow(Coin(None, {"id": ""}), Row((5,), how), Usage()).run() for how in hows]
        return sum(row.tokens[0] == row.tokens[1] for row in rows) / len(rows)

    assert event_loop.run(repeats()) == pytest.approx(1 / (1 + math.e), abs=0.03)


def test_an_sglang_adapter_is_named_in_every_call(policy_folder):
    with mock_servers.Sglang(tiny.policy()) as server:
        server.adapters = ["tuned"]
        for model, path in [("tuned", "tuned"), ("served", None)]:
            steerer = Steerer(model, tokenizer=policy_folder, base_url=server.url)
            steerer.generate("a" * 480, temperature=0)
            assert {body.get("lora_path") for route, body in server.calls if route == "/generate"} == {path}
            assert steerer.backend.chat.context == 506
            server.calls.clear()


def test_vllm_may_spell_spaces_as_marks_and_limits_the_temperature(policy_folder):
    with mock_servers.Vllm(tiny.policy()) as server:
        server.on_detokenize = lambda body: {"prompt": "\u2581" + server.tokenizer.decode(body["tokens"])}
        with pytest.raises(InputError, match="at most 2"):
            Steerer(policy_folder, base_url=server.url).generate("Hi", temperature=3)


@needs_llama_cpp
def test_llama_cpp_in_router_mode(tiny_weights, policy_folder, steerer):
    with llama_server(tiny_weights, "-t", 1, as_router=True) as server:
        routed = Steerer("tiny", tokenizer=policy_folder, base_url=server.url)
        theirs, ours = (each.generate("Hello", temperature=0, max_tokens=9) for each in (routed, steerer))
    assert theirs.token_ids == ours.token_ids


def test_another_tokenizer_is_refused(url, tmp_path):
    folder = tiny.save(tiny.policy(), tmp_path)
    described = json.loads((tmp_path / "tokenizer.json").read_text())
    described["model"]["vocab"] = {token: 255 - number for token, number in described["model"]["vocab"].items()}
    (tmp_path / "tokenizer.json").write_text(json.dumps(described))
    with pytest.raises(ModelError, match=r"tokenizer of .* is not that of"):
        Steerer(folder, base_url=url)


def test_the_servers_context_is_the_limit(remote):
    with pytest.raises(InputError, match=r"the model reads (512|506|1,023)"):
        remote.generate("a" * 1020)


def test_vllm_says_how_to_get_more_odds(policy_folder, reward):
    with mock_servers.Vllm(tiny.policy()) as server, pytest.raises(ServerError, match="--max-logprobs"):
        Steerer(policy_folder, base_url=server.url).generate("Hi", method=ARGS(k=30), reward=reward)


@pytest.mark.parametrize("kind", MOCKS.values())
def test_a_served_reward_gives_the_raw_logit(kind, reward_folder, reward, cli):
    texts = ["", "Fine.", "<|im_end|>", "long " * 30]
    with kind(tiny.classifier()) as server:
        served = RewardModel(reward_folder, base_url=f"{server.url}/v1/")
        assert served.score("Hi", texts) == pytest.approx(reward.score("Hi", texts), abs=1e-4)
        assert (
            served.score("Hi", ["long " * 150])
            and max(len(b.get("input") or b.get("input_ids") or ()) for _, b in server.calls if b) < 512
        )
        status, out, _ = cli("score", "Hi", "Fine.", "--reward", reward_folder, "--reward-url", server.url)
    assert status == 0 and float(out) == pytest.approx(reward.score("Hi", ["Fine."])[0], abs=1e-4)


def test_a_reward_served_with_other_outputs_is_refused(reward_folder):
    with (
        mock_servers.Sglang(tiny.classifier(num_labels=3)) as server,
        pytest.raises(ModelError, match="server gives 3"),
    ):
        RewardModel(reward_folder, base_url=server.url).score("Hi", ["a"])


@needs_llama_cpp
def test_a_batch_stops_when_its_server_dies_and_resumes_on_another(tiny_weights, cli, small, tmp_path, monkeypatch):
    monkeypatch.setattr("rewardsteer.backends.remote.client.BACK_OFF", lambda _: 0)
    (tmp_path / "in.txt").write_text("".join(f"Prompt {number}\n" for number in range(60)))
    (tmp_path / "killer.py").write_text("def reward(prompt, response):\n    hook(prompt)\n    return 0\n")
    monkeypatch.syspath_prepend(tmp_path)
    import killer

    def batch(output, *options):
        command = (
            "batch",
            tmp_path / "in.txt",
            "-o",
            tmp_path / output,
            "--reward",
            "killer:reward",
            "--method",
            "sample",
        )
        status, _, errors = cli(*command, *small, "--temperature", 0, *options)
        return status, errors, [json.loads(line)["text"] for line in (tmp_path / output).read_bytes().splitlines()]

    with llama_server(tiny_weights, "-t", 1) as server:
        killer.hook = lambda prompt: prompt == "Prompt 25" and server.kill()
        status, errors, texts = batch("out.jsonl", "--base-url", server.url)
    assert status == 1 and "cannot be reached" in errors and 0 < len(texts) < 60
    killer.hook = lambda _: None
    with llama_server(tiny_weights, "-t", 1) as server:
        assert batch("out.jsonl", "--base-url", server.url)[::2] == batch("local.jsonl")[::2]


@needs_llama_cpp
def test_a_trained_model_on_llama_cpp(smol, smol_url, positive):
    remote = Steerer("HuggingFaceTB/SmolLM2-135M-Instruct", base_url=smol_url)
    options = {"method": DeAL(3, 4), "reward": positive, "max_tokens": 10}
    ours, theirs = (each.generate("Review this cold soup.", **options) for each in (smol, remote))
    assert theirs.token_ids == ours.token_ids and theirs.stats.policy_reused > theirs.stats.policy_computed
    chat = Steerer("any", base_url=Endpoint(smol_url, chat_only=True))
    result = chat.generate(
        "Say hello.", method="best-of-n:n=2", reward=Judge("It greets.", model="policy"), max_tokens=8
    )
    assert result.text and 0 < result.reward < 1 and result.stats.backend == "chat API"
