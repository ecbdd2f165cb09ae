"""The trace page and the playground, in a real browser."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from rewardsteer import Darwin, DeAL, Steerer
from rewardsteer.core.conversation import Conversation
from rewardsteer.view import trace_page
from support import scripted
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


def test_the_command_writes_a_trace(cli, small, page, tmp_path):
    _, out, _ = cli("generate", "Hi", *small, "--method", "sample", "--keywords", "ox", "--trace", tmp_path / "t.html")
    page.goto((tmp_path / "t.html").as_uri())
    assert page.locator(".text").nth(1).text_content() + "\n" == out
    expect(page.locator("mark")).to_contain_text("ox", ignore_case=True)
    assert "name an .html file" in cli("generate", "Hi", "--trace", tmp_path / "missing" / "t.html")[2]


def test_the_playground(page, policy_folder, reward_folder, steerer, reward):
    with serve("--model", policy_folder, "--reward", reward_folder, "--open", "all", key="sesame") as server:
        page.goto(server.url)
        page.fill("#key", "sesame")
        page.click("text=Connect")
        for field, value in {"#prompt": MARKUP, "#max-tokens": "50", "#seed": "3", "#weights input": "-2"}.items():
            page.fill(field, value)
        page.select_option("#method", "replacement")
        page.click("#go")
        for side, method in (("unguided", "sample"), ("steered", "replacement")):
            expect(page.locator(f"#{side}-summary")).to_contain_text("seed 3", timeout=60_000)
            expected = steerer.generate(MARKUP, method=method, reward=-2 * reward, max_tokens=50, seed=3)
            assert page.locator(f"#{side}").text_content() == expected.text
        assert page.locator(".cell").count() == 10

        page.fill("#keywords", "<img src=x>")
        page.select_option("#method", "sample")
        page.click("#go")
        expect(page.locator("#steered")).to_contain_text("<img src=x>", timeout=60_000)
        page.fill("#prompt", " ")
        page.click("#go")
        expect(page.locator("#error")).to_contain_text("prompt is empty")


def test_rejected_beams_are_struck_out_and_then_gone(page, tmp_path, steerer, reward):
    method = "best-of-n:n=4,reject=0.5,after=2"
    show(page, tmp_path, "Hi", steerer.generate("Hi", method=method, reward=reward, min_tokens=9, max_tokens=9))
    assert (page.locator(".cell").count(), page.locator(".cell.lost").count()) == (4 + 2 + 1, 2 + 1)
