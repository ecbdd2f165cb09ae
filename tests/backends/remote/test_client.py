"""Calls to other servers: retries, limits, cancelling and keys. And what a plain chat API can and cannot do."""

import json
import multiprocessing
import select
import socket
import threading
import time
from email.utils import formatdate

import pytest

from rewardsteer import (
    Choice,
    Endpoint,
    InputError,
    JsonSchema,
    Judge,
    Keywords,
    Regex,
    RewardError,
    ServerError,
    Steerer,
    UnavailableError,
)
from rewardsteer.backends.remote import client
from rewardsteer.core import event_loop
from rewardsteer.request.request import Request
from support import tiny
from support.mock_servers import ChatApi, Ollama, Refusal, Vllm

KEY = "sk-not-to-be-seen"


@pytest.fixture
def waits(monkeypatch):
    """What the client would wait, in place of waiting."""
    found, wait = [], client._wait
    monkeypatch.setattr(client, "_wait", lambda state: found.append(wait(state)) or 0)
    return found


@pytest.fixture
def api():
    with ChatApi(lambda body: f"Answer {body['seed']}.") as server:
        yield server


def test_passing_faults_are_retried_with_back_off_and_retry_after(api, waits):
    later = formatdate(time.time() + 100, usegmt=True)
    api.faults += [
        Refusal(503, ""),
        Refusal(500, ""),
        Refusal(429, "", Retry_After="45"),
        Refusal(429, "", Retry_After=later),
    ]
    api.faults.append(lambda request: request.connection.shutdown(socket.SHUT_RDWR))
    assert Steerer("m", base_url=api.url).generate("Hi").text.startswith("Answer")
    assert 0.5 <= waits[0] < 1 <= waits[1] and waits[2] == 45 and 80 < waits[3] <= 100 and 8 <= waits[4] < 9


@pytest.mark.parametrize(
    ("fault", "error", "calls"),
    [
        (Refusal(503, "busy"), UnavailableError, 3),
        (Refusal(429, "busy", Retry_After="9999"), UnavailableError, 1),
        (Refusal(400, "busy"), ServerError, 1),
        (Refusal(307, "busy", Location="/elsewhere"), ServerError, 1),
    ],
)
def test_retries_are_bounded(api, waits, fault, error, calls):
    api.faults += [fault] * 9
    with pytest.raises(error, match="busy"):
        Steerer("m", base_url=Endpoint(api.url, retries=2)).generate("Hi")
    assert len(api.faults) == 9 - calls


def test_a_silent_server_times_out(api):
    over = threading.Event()
    api.faults.append(lambda _: over.wait())
    with pytest.raises(UnavailableError, match="in time"):
        Steerer("m", base_url=Endpoint(api.url, timeout=0.05, retries=0, chat_only=True)).generate("Hi")
    over.set()


def test_branches_go_together_up_to_the_limit(policy_folder, reward):
    with Vllm(tiny.policy()) as server:
        steerer, meeting = Steerer(policy_folder, base_url=Endpoint(server.url, max_requests=3)), threading.Barrier(3)
        server.faults += [lambda _: meeting.wait(30)] * 9
        steerer.generate("Hi", method="best-of-n:n=9", reward=reward, max_tokens=2)
    assert server.most_in_flight == 3 and not meeting.broken


def test_cancelling_hangs_up(api):
    arrived, left = threading.Event(), threading.Event()

    def watch(request):
        arrived.set()
        if select.select([request.connection], [], [], 30)[0]:
            left.set()

    api.faults.append(watch)
    with event_loop.running(Steerer("m", base_url=api.url).answer(Request.parse("Hi", {}))):
        assert arrived.wait(30)
    assert left.wait(30)


def test_keys_reach_their_own_server_and_nothing_else(cli, tmp_path, monkeypatch, caplog):
    (tmp_path / "in.txt").write_text("One\nTwo\n")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with ChatApi(lambda _: "Yes", key=KEY) as server:
        command = ("batch", tmp_path / "in.txt", "-o", tmp_path / "out.jsonl", "--model", "m", "--base-url", server.url)
        assert "Check the API key" in cli(*command)[2]
        monkeypatch.setenv("REWARDSTEER_POLICY_KEY", KEY + "\n")
        server.faults.append(Refusal(400, f"You sent {KEY}"))
        status, out, errors = cli(*command)
    stored = "".join(path.read_text() for path in tmp_path.iterdir())
    assert status == 4 and "You sent [key]" in stored
    assert KEY not in stored + out + errors + caplog.text + repr(Endpoint(server.url, KEY))


@pytest.mark.parametrize(
    "url", [f"http://me:{KEY}@localhost", f"http://localhost/v1?key={KEY}", "localhost:80", "http://a:b", ""]
)
def test_bad_urls_are_refused_without_being_quoted(url):
    with pytest.raises(InputError, match="URL") as caught:
        Steerer("m", base_url=url)
    assert KEY not in str(caught.value)


def test_best_of_n_on_a_chat_api(api):
    steerer = Steerer("m", base_url=f"{api.url}/v1")
    result = steerer.generate("Hi", reward=lambda _, text: int(text[7:-1]), system="Be brief.", seed=0)
    seeds = [body["seed"] for _, body in api.calls if body]
    assert (
        len(set(seeds)) == 5
        and result.text == f"Answer {max(seeds)}."
        and result.pair["chosen"][0]["content"] == result.text
    )
    assert steerer.generate("Hi", stop=" ").text == "Answer"
    withheld = steerer.generate("Hi", method="best-of-n", require=Keywords(["zoo"]))
    assert withheld.finish_reason == "unmet" and json.dumps(withheld.to_dict())


@pytest.mark.parametrize("method", ["replacement", "darwin", "darwin:period=none", "deal", "args"])
def test_other_methods_say_what_a_chat_api_lacks(api, method):
    with pytest.raises(InputError, match=r"needs to .* chat API cannot"):
        Steerer("m", base_url=api.url).generate("Hi", method=method, reward=lambda *_: 0)


def test_a_judge_on_a_chat_api():
    with ChatApi(lambda _: {"Yes": 0.3, " yes": 0.3, "No": 0.2, "Maybe": 0.2}) as server:
        judge = Judge("It is kind.", model="m", base_url=server.url)
        assert judge.score("Hi", ["Hello"]) == pytest.approx([0.75])
        server.reply = lambda _: {"Maybe": 1.0}
        with pytest.raises(RewardError, match="neither"):
            judge.score("Hi", ["Hello"])
        server.reply = lambda _: "Yes"
        with pytest.raises(ServerError, match="needs logprobs"):
            judge.score("Hi", ["Hello"])


def test_a_model_that_wants_the_newer_length_option_gets_it(api):
    api.faults.append(Refusal(400, "Unsupported parameter. Use 'max_completion_tokens' instead."))
    assert Steerer("m", base_url=api.url).generate("Hi", max_tokens=9).text
    assert api.calls[-1][1]["max_completion_tokens"] == 9 and "max_tokens" not in api.calls[-1][1]


def test_fields_that_a_chat_api_refuses_are_left_out_from_then_on():
    def picky(body):
        if "seed" in body:
            raise Refusal(400, 'Invalid JSON payload received. Unknown name "seed": Cannot find field.')
        if body.get("temperature") == 0:
            raise Refusal(400, "Unsupported value: 'temperature' does not support 0 with this model.")
        if body.get("temperature") == 3:
            raise Refusal(400, "temperature must be at most 2")
        return "Fine."

    with ChatApi(picky) as server:
        server.on_v1_models = lambda _: [{"id": "m"}]  # as Together lists them
        steerer = Steerer("m", base_url=server.url)
        assert len(steerer.generate("Hi", temperature=0).notes) == 2
        server.calls.clear()
        assert "take seed" in steerer.generate("Hi", temperature=1, presence_penalty=0.5).notes[0]
        assert [(body["temperature"], body["presence_penalty"]) for _, body in server.calls] == [(1, 0.5)]
        with pytest.raises(ServerError, match="at most 2"):
            steerer.generate("Hi", temperature=3)
        with pytest.raises(InputError, match="set repetition_penalty"):
            steerer.generate("Hi", repetition_penalty=1.2)


def test_ollama_refuses_a_prompt_that_it_would_cut():
    with Ollama() as server:
        with pytest.raises(ServerError, match="exceeds the context"):
            Steerer("m", base_url=f"{server.url}/v1").generate("long " * 20)
        assert Steerer("m", base_url=f"{server.url}/v1").generate("Hi", max_tokens=9).text == "Hi"
        assert server.calls[-1][1]["options"]["num_predict"] == 9


def test_a_chat_apis_structured_output_is_used_and_checked(api):
    steerer, numbers = Steerer("m", base_url=api.url), JsonSchema({"type": "array", "items": {"type": "integer"}})
    api.reply = lambda _: '{"answer": "no"}'
    assert steerer.generate("Hi", require=Choice(["yes", "no"])).parsed == "no"
    asked = api.calls[-1][1]["response_format"]["json_schema"]
    assert asked["strict"] and asked["schema"]["properties"]["answer"]["enum"] == ["yes", "no"]
    assert steerer.generate("Hi", method="sample", require=numbers).text == ""

    api.reply = lambda _: "[1, 2]"
    api.faults += [Refusal(400, "Invalid schema for response_format")] * 2
    result = steerer.generate("Hi", require=numbers)
    assert result.parsed == [1, 2] and "does not take response_format" in result.notes[0]
    assert api.calls[-2][1]["response_format"]["json_schema"]["strict"] is False

    assert "only checked" in steerer.generate("Hi", require=Regex("2]$")).notes[0]
    assert "2]$" in api.calls[-1][1]["messages"][0]["content"]


def test_a_reward_may_call_the_server_that_its_search_uses(api):
    steerer = Steerer("m", base_url=Endpoint(api.url, max_requests=1))
    inner = lambda *_: len(steerer.generate("Again", method="best-of-n:n=2", reward=lambda *_: 0).text)  # noqa: E731
    assert steerer.generate("Hi", method="best-of-n:n=2", reward=inner).reward > 0


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_child_has_connections_of_its_own(api):
    steerer = Steerer("m", base_url=Endpoint(api.url, max_requests=1))
    options = {"method": "best-of-n:n=2", "reward": lambda *_: 0, "seed": 0}
    text = steerer.generate("Hi", **options).text
    forking = multiprocessing.get_context("fork")
    ours, theirs = forking.Pipe()
    child = forking.Process(target=lambda: theirs.send(steerer.generate("Hi", **options).text), daemon=True)
    child.start()
    assert ours.poll(120) and ours.recv() == text == steerer.generate("Hi", **options).text
    child.join()
