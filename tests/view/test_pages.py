"""The trace page and the playground, in a real browser."""

import itertools
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from rewardsteer import Darwin, DeAL, Keywords, Result, Steerer
from rewardsteer.config.requirement_kinds import REQUIREMENT_KINDS
from rewardsteer.core.conversation import Conversation
from rewardsteer.view import trace_page
from support import STORED, scripted
from support.scripted import END
from support.serving import serve

MARKUP = "</script><img src=x onerror=\"document.title='hit'\"><!--"


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        assert not os.environ.get("CI"), "CI must have Chromium"
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])


@pytest.fixture
def page(browser):
    page, problems = browser.new_page(), []
    page.on("pageerror", problems.append)
    page.on(
        "request", lambda request: request.url.startswith(("file:", "http://127.0.0.1:")) or problems.append(request)
    )
    yield page
    assert not problems and page.title() != "hit" and page.locator("img").count() == 0
    page.close()


def show(page, tmp_path, prompt, result):
    (tmp_path / "trace.html").write_text(trace_page(Conversation.parse(prompt), result), encoding="utf-8")
    page.goto((tmp_path / "trace.html").as_uri())


def test_a_darwin_trace_shows_lanes_replacements_and_mutations_as_text(page, tmp_path):
    answers = iter(range(99))

    def script(instruction, answer, _):
        return (
            " <b>Do</b> it\n"
            if instruction.startswith("Rewrite")
            else (f"{next(answers)}{MARKUP}" + "." * 99)[len(answer) :]
        )

    result = scripted.steerer(script).generate(
        MARKUP, method=Darwin(3, period=60, keep=1), reward=lambda _, text: int(text[0]), max_tokens=120
    )
    show(page, tmp_path, MARKUP, result)
    assert page.locator(".text").all_text_contents() == [MARKUP, result.text] and MARKUP in result.text
    assert (page.locator(".cell").count(), page.locator(".replacement").count()) == (6, 2)
    expect(page.locator("table").first).to_contain_text("<b>Do</b> it")
    page.locator(".cell").nth(3).click()  # The first beam has taken the third one's text.
    assert page.locator(".text").last.text_content().startswith(f"2{MARKUP}")


def test_a_deal_trace_shows_each_turn_and_why(page, tmp_path):
    result = Steerer.on(scripted.Babbler(0, 0)).generate(
        "Go", method=DeAL(3, 2), reward=lambda _, text: text.count("a"), max_tokens=20
    )
    show(page, tmp_path, "Go", result)
    assert page.locator("tr").count() == 1 + len(scripted.events(result, "turn")) > 1
    expect(page.locator("tr").nth(1)).to_contain_text("log-probability")


def test_a_deal_trace_fits_a_phone_and_reads_from_the_right(page, tmp_path):
    taken = {"token": "", "ends": False, "log_probability": -1, "reward": 1, "rollout": "🐱 قطة صغيرة " * 9}
    greedy = taken | {"ends": True, "rollout": ""}
    turn = {"event": "turn", "position": 3, "after": "هذه جملة عن", "taken": taken, "greedy": greedy}
    page.set_viewport_size({"width": 390, "height": 800})
    show(page, tmp_path, "Go", Result(finish_reason="stop", method={"name": "deal"}, seed=0, trace=[turn]))
    assert page.locator("mark").all_text_contents() == ["🐱", "(end)"]
    expect(page.locator(".prose").first).to_have_css("direction", "rtl")
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_a_long_prompt_is_not_repeated_and_a_vote_is_counted(page, tmp_path):
    material = "\n\n" + "A long text. " * 300
    mutation = {"event": "mutation", "index": 0, "instruction": "Shorten this." + material, "failure": None}
    vote = {"event": "vote", "tally": [{"answer": "42", "votes": 3}], "unfinished": 0}
    trace = [{"event": "cycle", "cycle": 0, "parent": "Sum up." + material}, mutation, vote]
    result = Result(finish_reason="stop", method={"name": "darwin"}, seed=0, trace=trace, notes=["It was long."])
    show(page, tmp_path, "Sum up." + material, result)
    wording = page.locator(".prose").first.text_content()
    assert wording.startswith("Shorten this.") and len(wording) < 200
    expect(page.locator("main")).to_contain_text("It was long.")
    expect(page.locator(".winner")).to_have_text("342")


def test_the_command_writes_a_trace(cli, small, page, tmp_path):
    _, out, _ = cli("generate", "Hi", *small, "--method", "sample", "--keywords", "ox", "--trace", tmp_path / "t.html")
    page.goto((tmp_path / "t.html").as_uri())
    assert page.locator(".text").nth(1).text_content() + "\n" == out
    expect(page.locator("mark")).to_contain_text("ox", ignore_case=True)
    assert "name an .html file" in cli("generate", "Hi", "--trace", tmp_path / "missing" / "t.html")[2]


PLAYGROUND = """
max_tokens = 50
seed = 3
rewards.helpful.model = '{reward}'
steer.weights.helpful = 2
[open]
weights.helpful = [0.5, 2]
methods = {{sample = {{}}, replacement = {{period = [10, 40]}}, deal = {{}}}}
requirements = true
principles = true
trace = true
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, policy_folder, reward_folder):
    config = tmp_path_factory.mktemp("playground") / "config.toml"
    config.write_text(PLAYGROUND.format(reward=reward_folder))
    with serve("--model", policy_folder, "--config", config, key="sesame") as server:
        yield server


@pytest.fixture
def playground(page, server):
    page.goto(server.url)
    page.fill("#key", "sesame")
    expect(page.locator("#error")).to_be_empty()
    page.click("text=Connect")
    expect(page.locator("#go")).to_be_visible()
    return page


def generate(page, method, **fields):
    page.select_option("#method", method)
    for key, value in fields.items():
        page.fill(f"#{key}, [data-key={key}]", value)
    page.click("#go")
    expect(page.locator("#go")).to_be_enabled(timeout=60_000)


def test_the_playground_gives_what_python_gives_under_the_operators_defaults(playground, steerer, reward):
    generate(playground, "replacement", prompt=MARKUP, helpful="1", period="25")
    for side, method in (("unguided", "sample"), ("steered", "replacement:period=25")):
        expected = steerer.generate(MARKUP, method=method, reward=reward, max_tokens=50, seed=3)
        assert playground.locator(f"#{side}").text_content() == expected.text
        expect(playground.locator(f"#{side}-summary")).to_contain_text(f"reward {expected.reward:.2f}"[:-1])
    assert (playground.locator(".cell").count(), playground.locator(".cell.won").count()) == (10, 2)
    expect(playground.locator("#search")).to_contain_text("period=25")
    expect(playground.locator("#steered-remarks")).to_contain_text("cut at the token limit")
    expect(playground.locator("[data-key=keep]")).to_be_disabled()


def test_the_playground_has_every_requirement_and_says_what_went_wrong(playground):
    keys = playground.locator("#rules [data-key]").evaluate_all("inputs => inputs.map(input => input.id)")
    assert keys == [*REQUIREMENT_KINDS, "require", "principles"]
    generate(playground, "sample", keywords="<img src=x>")
    expect(playground.locator("#steered")).to_contain_text("<img src=x>")
    generate(playground, "sample", keywords="", require="helpful > 999")
    expect(playground.locator("#steered-remarks")).to_contain_text("No answer met this requirement: helpful > 999")
    expect(playground.locator("#steered-summary")).not_to_contain_text("reward")
    generate(playground, "sample", prompt=" ")
    expect(playground.locator("#error")).to_contain_text("prompt is empty")
    playground.route("**/v1/**", lambda route: route.abort())
    generate(playground, "sample", prompt="Hi")
    expect(playground.locator("#error")).to_contain_text("cannot be reached")


def test_stop_keeps_the_text_and_the_search_so_far(playground, server):
    playground.select_option("#method", "deal")
    playground.fill("#max-tokens", "900")
    playground.click("#go")
    expect(playground.locator("#search mark").first).to_be_visible(timeout=60_000)
    expect(playground.locator("#steered")).not_to_be_empty(timeout=60_000)
    playground.click("#stop")
    expect(playground.locator("#steered-summary")).to_have_text("stopped")
    assert playground.locator("#steered").text_content() and not playground.locator("#error").text_content()
    server.wait_until_idle()


def test_the_default_method_shows_its_samples_on_a_narrow_screen(page, tmp_path):
    answers = itertools.cycle(["It is " + "very" * 40 + " far."] * 3 + ["An ox is here."])
    steerer = scripted.steerer(lambda _, answer, __: END if answer else next(answers) + END)
    result = steerer.generate("Go", require=Keywords(["ox"]))
    page.set_viewport_size({"width": 390, "height": 800})
    show(page, tmp_path, "Go", result)
    expect(page.locator("table")).to_contain_text("keywords: ox")
    expect(page.locator(".winner")).to_contain_text("An ox is here.")
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_rejected_beams_are_struck_out_and_then_gone(page, tmp_path, steerer, reward):
    method = "best-of-n:n=4,reject=0.5,after=2"
    show(page, tmp_path, "Hi", steerer.generate("Hi", method=method, reward=reward, min_tokens=9, max_tokens=9))
    assert (page.locator(".cell").count(), page.locator(".cell.lost").count()) == (4 + 2 + 1, 2 + 1)
    expect(page.locator("main")).not_to_contain_text("Other events")


def test_a_released_trace_page_still_opens(page):
    page.goto((STORED / "trace-1.html").as_uri())
    assert page.locator(".cell").count() == 9
