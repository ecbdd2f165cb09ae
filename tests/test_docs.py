"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from rewardsteer.cli import build_parser
from rewardsteer.evaluation.experiments import read_runs

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    texts = (page.read_text(encoding="utf-8") for page in PAGES)
    return [
        block for text in texts for block in re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    ]


@pytest.mark.hub
@pytest.mark.parametrize("code", blocks("python"), ids=range(len(blocks("python"))))
def test_python_examples_give_an_answer(code):
    names = {"__name__": __name__}
    exec(code, names)
    assert names["result"].text


def test_commands_parse():
    lines = [line for block in blocks("sh") for line in block.replace("\\\n", "").splitlines()]
    commands = [found[1] for line in lines if (found := re.search(r"\brewardsteer (.*)", line))]
    assert len(commands) > 5
    for command in commands:
        assert build_parser().parse_args(shlex.split(command, comments=True)).run


def test_the_example_experiments_read(tmp_path):
    [text] = (block for block in blocks("toml") if "[[run]]" in block)
    (tmp_path / "config.toml").write_text(text)
    for path, count in ((tmp_path / "config.toml", 6), (ROOT / "benchmarks/methods.toml", 8)):
        assert len(read_runs("harmlessness", path, {}, {})) == count


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
