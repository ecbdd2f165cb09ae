"""The server, as a real process, through the official client."""

import json
import random
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai
import pytest

from rewardsteer import InputError, Keywords
from rewardsteer.server.client_requirements import ClientRegex
from support import nli, reference, tiny
from support.serving import serve

OWN = """
import pathlib, time

def slow(prompt, response):
    while not pathlib.Path("go").exists():
        time.sleep(0.01)
    return 0

def broken(prompt, response):
    raise ValueError("secret " + response)

def blocked(prompt, response):
    return float("forbidden" in str(prompt))
"""
REWARDS = """
[rewards.helpful]
model = '{reward}'
[rewards.kind]
principle = "It is kind."
[rewards.slow]
python = "own:slow"
[rewards.broken]
python = "own:broken"
[rewards.blocked]
python = "own:blocked"
"""
GUARDED = """
refusal = "No."
system = "Rules."
[steer]
method = "best-of-n:n=3"
weights = { helpful = 1 }
require = ["blocked < 0.5"]
[open]
weights = { helpful = [0.5, 2] }
methods = { darwin = { cycles = [1, 2] } }
[limits]
queue = 4
body_bytes = 5000
prompt_tokens = 500
"""


def start(tmp_path_factory, policy_folder, config, *arguments, **options):
    folder = tmp_path_factory.mktemp("server")
    (folder / "own.py").write_text(OWN)
    (folder / "config.toml").write_text(config)
    with serve(
        "--model",
        policy_folder,
        "--judge-model",
        nli.save(folder / "nli"),
        "--config",
        "config.toml",
        *arguments,
        folder=folder,
        **options,
    ) as server:
        server.folder = folder
        yield server


@pytest.fixture(scope="module")
def server(tmp_path_factory, policy_folder, reward_folder):
    """The operator has set nothing, and the pool holds 1,100 tokens."""
    yield from start(tmp_path_factory, policy_folder, REWARDS.format(reward=reward_folder), "--cache-gb", 1100 * 512e-9)


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, policy_folder, reward_folder):
    yield from start(tmp_path_factory, policy_folder, GUARDED + REWARDS.format(reward=reward_folder), key="sesame")


def text_of(chunks, index=0):
    return "".join(c.delta.content or "" for chunk in chunks for c in chunk.choices if c.index == index)


def post_and_stay(server, body):
    data = json.dumps({"messages": [{"role": "user", "content": "Hi"}]} | body).encode()
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {server.key}\r\n"
    connection = socket.create_connection(("127.0.0.1", server.port))
    connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
    return connection


def test_chat_gives_what_python_gives(server, steerer, reward):
    reply = server.chat(
        [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}],
        {"method": {"name": "darwin", "period": 4}, "weights": {"helpful": 2}},
        n=2,
    )
    expected = [
        steerer.generate("Hi", method="darwin:period=4", reward=2 * reward, max_tokens=12, seed=seed) for seed in (3, 4)
    ]
    assert [(c.message.content, c.finish_reason) for c in reply.choices] == [
        (r.text, r.finish_reason) for r in expected
    ]
    assert reply.steer["satisfied"] and reply.steer["reward"] == pytest.approx(2 * reply.steer["rewards"]["helpful"])
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (21, sum(len(r.token_ids) for r in expected))
    assert server.chat(
        [{"role": "user", "content": "Hi"}, reply.choices[0].message, {"role": "user", "content": "Go on"}]
    ).choices


def test_streams_add_up_and_end_with_usage(server):
    whole = server.chat(n=2, max_completion_tokens=30)
    stop = next(letter for letter in whole.choices[0].message.content[3:] if letter.isascii())
    stopped = server.chat(n=2, max_completion_tokens=30, stop=stop)
    *chunks, last = server.chat(
        n=2, max_completion_tokens=30, stop=stop, stream=True, stream_options={"include_usage": True}
    )
    assert [text_of(chunks, index) for index in range(2)] == [choice.message.content for choice in stopped.choices]
    assert (stopped.choices[0].finish_reason, last.usage, last.choices) == ("stop", stopped.usage, [])
    assert sum(chunk.choices[0].finish_reason is not None for chunk in chunks) == 2


def test_a_prefill_is_continued_and_not_repeated(server, steerer):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}]
    expected = steerer.generate(chat, max_tokens=12, seed=3).text.removeprefix("Well")
    assert server.chat(chat).choices[0].message.content == text_of(server.chat(chat, stream=True)) == expected


def test_completions_continue_raw_text_and_models_lists_the_model(server, tokenizer):
    options = {"model": "tiny", "prompt": ["Hi", "Yo"], "temperature": 0, "max_tokens": 6}
    expected = [
        tokenizer.decode(reference.greedy(tiny.policy(), tokenizer.encode(p), 6), skip_special_tokens=True).rstrip(
            "\ufffd"
        )
        for p in ("Hi", "Yo")
    ]
    assert [choice.text for choice in server.client.completions.create(**options).choices] == expected
    chunks = [chunk.choices[0] for chunk in server.client.completions.create(**options, stream=True)]
    assert "".join(choice.text for choice in chunks if choice.index == 1) == expected[1]
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("tiny").id] == ["tiny"]


def test_a_named_principle_is_a_judge(server):
    assert 0 < server.chat(steer={"weights": {"kind": 1}}).steer["rewards"]["kind"] < 1


def test_client_requirements_and_scoring(server, steerer, reward):
    expected = steerer.generate("Hi", method="sample", require=Keywords(["ox"]), max_tokens=12, seed=3).text
    assert server.chat(steer={"method": "sample", "keywords": ["ox"]}).choices[0].message.content == expected
    body = {"prompt": "Hi", "responses": ["an ox", "no"], "steer": {"weights": {"helpful": 1}, "regex": "o[wx]"}}
    rows = json.loads(server.send("/v1/score", body)[1])["data"]
    assert [row["reward"] for row in rows] == pytest.approx(reward.score("Hi", body["responses"]), abs=1e-3)
    assert [(row["satisfied"], row["unmet"]) for row in rows] == [(True, []), (False, ["regex"])]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logit_bias": {"1": 5}}, "logit_bias: this server does not support it"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "Tool 1 must look like"),
        ({"steer": {"json_schema": {"patternProperties": {"(a+)+$": {}}}}}, "patternProperties"),
        ({"steer": {"json_schema": "schema.json"}}, "must be a JSON object"),
        ({"steer": {"require": "own:slow"}}, "Cannot read the threshold"),
        ({"steer": {"principles": "word " * 2000}}, "principle is longer"),
        ({"steer": {"weights": {"helpful": 10**400}}}, "weight of 'helpful'"),
        ({"steer": {"regex": "(?a)(?u)a"}}, "not a regular expression"),
        ({"prompt": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}, "text alone"),
        ({"prompt": [{"role": "function", "content": "x"}]}, "messages.0.role"),
        ({"frequency_penalty": 3}, "frequency_penalty must be from -2 to 2"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"reasoning_effort": "all"}, "reasoning_effort"),
        ({"prompt": " "}, "prompt is empty"),
        ({"prompt": "a" * 2000, "stream": True}, "shorten it"),
        ({"seed": 2**70}, "seed must be"),
        ({"n": 17}, "limit on choices is 16"),
        ({"max_completion_tokens": 10**5}, "limit on max_tokens"),
        ({"steer": {"method": "best-of-n:n=999", "max_words": 5}}, "limit on beams"),
        (
            {"steer": {"method": "deal:k=128,lookahead=1000", "max_words": 5}, "max_completion_tokens": 99},
            "tokens of search",
        ),
        ({"steer": {"weights": {"some/model": 1}}}, "no reward named 'some/model'"),
        ({"steer": {"require": "../folder<1"}}, "no reward named"),
        ({"steer": {"method": "own:slow"}}, "Unknown method"),
        ({"steer": {"model": "gpt2"}}, "Unknown key 'model'"),
        ({"steer": {"regex": "(a+)+$"}}, "repeat inside a repeat"),
        ({"steer": {"ban": "a," * 999}}, "limit on items in ban"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, message, server):
    with pytest.raises(openai.BadRequestError, match=message) as error:
        server.chat(**options)
    assert error.value.type == "invalid_request_error"


def test_other_errors_have_openais_body(server):
    with pytest.raises(openai.NotFoundError, match="not served here"):
        server.chat(model="../another")
    with pytest.raises(openai.InternalServerError) as error:
        server.chat(steer={"weights": {"broken": 1}})
    assert "secret" not in str(error.value)
    with pytest.raises(openai.APIError, match="search failed"):
        list(server.chat(steer={"weights": {"broken": 1}}, stream=True))
    for path, body, status in [
        ("/v1/chat/completions", b"{", 400),
        ("/v1/nothing", None, 404),
        ("/v1/score", None, 405),
    ]:
        got, text = server.send(path, body)
        assert got == status and set(json.loads(text)["error"]) == {"message", "type", "param", "code"}
    assert server.chat(tools=[], frequency_penalty=0, user="me").choices


def test_without_a_key_other_sites_and_host_names_are_refused(server):
    assert (
        server.send("/v1/models", Host="example.com")[0]
        == server.send("/v1/models", Origin="http://example.com")[0]
        == 403
    )
    assert server.send("/v1/models", Origin=server.url)[0] == 200


def test_nulls_and_fields_that_change_nothing_are_accepted(server):
    message = {"role": "user", "content": "Hi", "name": "Ann", "tool_calls": None, "anything": None}
    idle = {"service_tier": "auto", "prompt_cache_key": "k", "logit_bias": {}, "store": False, "stop": None, "n": None}
    assert server.chat([message], **idle).choices[0].message == server.chat().choices[0].message


def test_penalties_and_logprobs_are_those_of_python(server, steerer):
    penalties = {"frequency_penalty": 2, "presence_penalty": -1, "temperature": 0}
    expected = steerer.generate("Hi", max_tokens=12, top_logprobs=2, **penalties)
    choice = server.chat(logprobs=True, top_logprobs=2, **penalties).choices[0]
    *_, last = server.chat(logprobs=True, top_logprobs=2, stream=True, **penalties)
    for tokens in (choice.logprobs.content, last.choices[0].logprobs.content):
        assert "".join(token.token for token in tokens) == choice.message.content == expected.text
        assert [t.logprob for t in tokens] == pytest.approx(
            [t.logprob for t in expected.logprobs if t.in_text], abs=1e-3
        )
        assert {len(token.top_logprobs) for token in tokens} == {2}


def test_a_completion_takes_token_ids_and_gives_logprobs(server, tokenizer):
    def complete(prompt):
        return server.client.completions.create(model="tiny", prompt=prompt, seed=1, max_tokens=6, logprobs=0).choices

    [text] = complete("Hi you")
    ids = tokenizer.encode("Hi you")
    assert [choice.text for choice in complete(ids) + complete([ids, ids])] == [text.text] * 3
    assert "".join(text.logprobs.tokens) == text.text and text.logprobs.text_offset[0] == 0
    for odd in ([*ids, tiny.END, *ids], [*ids, 10**6]):
        with pytest.raises(openai.BadRequestError, match="no plain text"):
            complete(odd)


def test_a_client_may_ban_the_usual_patterns_and_as_many_phrases_as_the_manual_says(server):
    steer = {"ban_pattern": r"[\w.+-]+@[\w-]+(\.[\w-]+)+", "keywords": ["ox"] * 200}
    body = {"prompt": "Hi", "responses": ["An ox", "An ox at a@b.org"], "steer": steer}
    assert [row["unmet"] for row in json.loads(server.send("/v1/score", body)[1])["data"]] == [[], ["banned_pattern"]]
    body["steer"] = {"keywords": [f"word{number}" for number in range(200)]}
    assert server.send("/v1/score", body)[0] == 200


def test_scoring_has_the_prompt_limit_and_the_operators_system_message(guarded):
    messages = [{"role": "system", "content": "Mine."}, {"role": "user", "content": "Hi"}]
    assert guarded.send("/v1/score", {"messages": messages, "responses": ["a"]})[0] == 200
    status, text = guarded.send("/v1/score", {"prompt": "a" * 600, "responses": ["a"]})
    assert status == 400 and "limit on prompt tokens is 500" in text


def test_free_template_variables_count_as_a_prefill(guarded):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "reasoning_effort": "low"}
    variables = [{"enable_thinking": False}, {"enable_thinking": "Sure"}, {"identity": "x"}]
    statuses = [guarded.send("/v1/chat/completions", body | {"chat_template_kwargs": each})[0] for each in variables]
    assert statuses == [200, 403, 403]


def test_a_slow_pattern_runs_out_of_its_budget():
    with pytest.raises(InputError, match="too long to match"):
        ClientRegex("[ab]*" * 12 + "[ab][cd]").score("Hi", ["ab" * 2000])


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_its_search(stream, server):
    (server.folder / "go").unlink(missing_ok=True)
    with post_and_stay(server, {"stream": stream, "max_tokens": 9, "steer": {"weights": {"slow": 1}}}) as connection:
        received = b""
        while stream and b": searching" not in received:  # a keep-alive
            received += connection.recv(4096)
        server.wait_for("rewardsteer_searches_in_flight", 1)
        assert server.chat().choices  # Others go on meanwhile.
    server.wait_until_idle()
    (server.folder / "go").touch()


def test_a_client_that_leaves_before_the_first_chunk_cancels_its_search_too(server):
    (server.folder / "go").unlink(missing_ok=True)
    before = server.metric("rewardsteer_disconnects_total")
    for _ in range(5):
        post_and_stay(server, {"stream": True, "max_tokens": 9, "steer": {"weights": {"slow": 1}}}).close()
    server.wait_for("rewardsteer_disconnects_total", before + 5)
    server.wait_until_idle()
    (server.folder / "go").touch()


def test_500_mixed_requests_with_disconnects_on_a_small_pool(server):
    methods = [
        "sample",
        "best-of-n:n=3",
        "replacement:period=4",
        "darwin:n=2,keep=1,period=5",
        "deal:k=2,lookahead=3",
        "args:k=2",
    ]

    def one(number):
        rng = random.Random(number)
        steer = {"method": rng.choices(methods, [9, 5, 5, 1, 2, 2])[0], "weights": {"helpful": 1}}
        body = {"messages": [{"role": "user", "content": f"{number} " * rng.randint(1, 30)}], "steer": steer}
        body |= {"max_tokens": rng.randint(1, 10), "stream": rng.random() < 0.5}
        if rng.random() > 0.3:
            status, text = server.send("/v1/chat/completions", body)
            return status == 200 and '"error"' not in text
        with post_and_stay(server, body | {"max_tokens": 500}) as connection:
            connection.settimeout(rng.random() / 50)
            with suppress(TimeoutError):
                connection.recv(1)
        return True

    failures = 'rewardsteer_responses_total{route="/v1/chat/completions",status="5'
    before = server.metric(failures)
    with ThreadPoolExecutor(16) as threads:
        assert all(threads.map(one, range(150)))
        memory = server.metric("process_resident_memory_bytes")
        assert all(threads.map(one, range(150, 500)))
    server.wait_until_idle()
    assert server.metric(failures) == before and server.metric("rewardsteer_disconnects_total") > 50
    assert server.metric("process_resident_memory_bytes") <= memory + 50e6


def test_the_key_guards_all_but_health_and_the_page(guarded):
    statuses = [
        guarded.send(path, Authorization="Bearer wrong")[0] for path in ("/v1/models", "/metrics", "/health", "/")
    ]
    assert statuses == [401, 401, 200, 200]


def test_the_operators_rewards_and_requirements_always_apply(guarded, steerer, reward):
    reply = guarded.chat([{"role": "developer", "content": "Mine."}, {"role": "user", "content": "Hi"}])
    expected = steerer.generate(
        "Hi", system="Rules.\n\nMine.", method="best-of-n:n=3", reward=reward, max_tokens=12, seed=3
    )
    assert reply.choices[0].message.content == expected.text
    refused, chunks = guarded.chat("forbidden"), list(guarded.chat("forbidden", stream=True))
    assert (refused.choices[0].message.content, refused.choices[0].finish_reason) == ("No.", "content_filter")
    assert (text_of(chunks), chunks[-1].choices[0].finish_reason) == ("No.", "content_filter")
    assert set(refused.steer) == {
        "parsed",
        "reward",
        "rewards",
        "satisfied",
        "unmet",
        "method",
        "seed",
        "notes",
        "stats",
    }
    assert (refused.steer["satisfied"], refused.steer["unmet"]) == (False, ["blocked < 0.5"])
    completion = guarded.client.completions.create(model="tiny", prompt="Hi", max_tokens=12, seed=3)
    assert completion.choices[0].text == guarded.chat().choices[0].message.content  # Raw text would be a prefill.


@pytest.mark.parametrize(
    "options",
    [
        {"steer": {"weights": {"helpful": 0}}},
        {"steer": {"weights": {"slow": 1}}},
        {"steer": {"method": "sample"}},
        {"steer": {"method": "best-of-n:n=1"}},
        {"steer": {"method": "darwin:cycles=3"}},
        {"steer": {"method": "darwin:n=4"}},
        {"steer": {"keywords": ["ox"]}},
        {"steer": {"principles": ["It is rude."]}},
        {"steer": {"trace": True}},
        {"response_format": {"type": "json_object"}},
        {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "required"},
        {"prompt": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Sure"}]},
    ],
)
def test_what_the_operator_has_not_opened_is_forbidden(options, guarded):
    with pytest.raises(openai.PermissionDeniedError, match="The operator"):
        guarded.chat(**options)


def test_what_the_operator_has_opened_is_allowed(guarded):
    reply = guarded.chat(steer={"method": "darwin:cycles=2", "weights": {"helpful": 2, "slow": 0}})
    assert reply.steer["method"]["cycles"] == 2 and reply.steer["reward"] == pytest.approx(
        2 * reply.steer["rewards"]["helpful"]
    )


def test_a_large_body_and_a_full_queue_are_refused(guarded):
    assert guarded.send("/v1/chat/completions", {"messages": [{"role": "user", "content": "a" * 5000}]})[0] == 413
    with post_and_stay(guarded, {"n": 4, "min_tokens": 900, "max_tokens": 900}):
        guarded.wait_for("rewardsteer_searches_in_flight", 4)
        status, _ = guarded.send(
            "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "stream": True}
        )
        assert status == 429
    guarded.wait_until_idle()


def test_sigterm_drains(policy_folder):
    with serve("--model", policy_folder) as server:
        stream = server.client.chat.completions.create(
            model="tiny",
            messages=[{"role": "user", "content": "Hi"}],
            max_tokens=900,
            stream=True,
            extra_body={"min_tokens": 900},
        )
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(60) == 0


def test_binding_elsewhere_needs_a_key_and_a_taken_port_is_reported(cli, monkeypatch):
    monkeypatch.delenv("REWARDSTEER_API_KEY", raising=False)
    assert "needs a key" in cli("serve", "--host", "0.0.0.0")[2]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot listen" in cli("serve", "--port", taken.getsockname()[1])[2]
