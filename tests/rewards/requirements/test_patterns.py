"""Patterns that an answer must have, by construction, and patterns that it must not."""

import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st

from rewardsteer import BannedPattern, InputError, MaxWords, Regex
from rewardsteer.rewards.base import Response
from rewardsteer.rewards.requirements.structure.regex_filter import syntax_of
from rewardsteer.rewards.requirements.structure.regex_syntax import alternatives_of
from support.puppet import puppet

ATOMS = st.sampled_from(["a", "B", ".", r"\d", r"\n", "[a-c]", "[^a]", r"[\w-]", r"\s", r"\p{Lu}", r"\.", "é"])
BODIES = st.recursive(
    ATOMS,
    lambda inner: st.one_of(
        st.builds("{}{}".format, inner, inner),
        st.builds("({}|{})".format, inner, inner),
        st.builds("(?:{}){}".format, inner, st.sampled_from(["*", "+?", "?", "{2}", "{1,3}"])),
        st.builds("(?i:{})".format, inner),
    ),
    max_leaves=5,
)
ANCHORED = st.builds("{}{}{}".format, st.sampled_from(["", "^", r"\A"]), BODIES, st.sampled_from(["", "$", r"\Z"]))
PATTERNS = st.builds(
    "{}{}".format,
    st.sampled_from(["", "(?s)", "(?m)", "(?a)"]),
    st.lists(ANCHORED, min_size=1, max_size=2).map("|".join),
)


@settings(max_examples=200)
@given(PATTERNS, st.lists(st.text("aB1 .\n-", max_size=4).filter(lambda text: text[-1:] != "\n"), min_size=8))
def test_the_grammar_has_the_texts_in_which_python_finds_the_pattern(pattern, texts):
    syntax = syntax_of(alternatives_of(pattern))
    for text in texts:
        matcher = syntax.after(text)
        assert bool(matcher and matcher.is_accepting()) == bool(regex.search(pattern, text)), text


@pytest.mark.parametrize(
    ("pattern", "wanted", "answer"),
    [
        ("^Once", "Long ago, a goat.", "Once ago, a goat."),
        ("-- The Team$", "We are closed.", "We are closed.\n\n-- The Team"),
        ("-- The Team$", "Bye. -- The Team", "Bye. -- The Team"),
        ("-- The Team$", "Bye. -- The", "Bye. -- The Team"),
        ("-- The Team$", "Regards,\nAnn", "Regards,\nAnn\n-- The Team"),
        (r"\nSent from Acme\.$", "Thanks.", "Thanks.\nSent from Acme."),
        (r"(?s)^Dear .+Regards$", "Dear Ann, hello", "Dear Ann, hello Regards"),
        (r"^Dear .+Regards$", "Dear Ann.", "Dear Ann. Regards"),
        (r"Verdict: (guilty|free)$", "So. It is so.", "So. It is so.\n\nVerdict: free"),
        (r"^\d+$", "42 is the answer.", "42"),
        (r"^[a-z ,]+$", "well, yes. And more", "well, yes"),
        (r"^(YES|NO)$", "No, never.", "NO"),
        (r"\bgoat\b", "A sheep.", "A sheep.\n\ngoat"),
    ],
)
@pytest.mark.parametrize("method", ["sample", "replacement:period=3"])
def test_the_model_writes_what_it_wants_and_the_filter_the_rest(pattern, wanted, answer, method):
    result = puppet(wanted).generate("Hi", method=method, require=Regex(pattern), reward=lambda *_: 0, temperature=0)
    assert (result.text, result.finish_reason) == (answer, "stop")


@pytest.mark.parametrize("limit", [{"max_tokens": 80}, {"stop": "\n"}, {"words": 14}], ids=str)
def test_a_footer_comes_after_the_last_sentence_that_fits(limit):
    require = [Regex("-- Us$"), MaxWords(limit.get("words", 99))]
    options = {name: value for name, value in limit.items() if name != "words"}
    steerer = puppet(
        "First of all, this. Second of all, one thing more.\nThird, a sentence that is far too long to fit."
    )
    text = steerer.generate("Hi", method="sample", require=require, **options).text
    assert regex.fullmatch(r"First of all, this\.( Second of all, one thing more\.)?\s+-- Us", text)


@pytest.mark.parametrize("pattern", [r"^\d{3}-\d{4}$", r"^[A-Z]\w+@\w+\.(com|org)$", r"(?m)^Total: \d+$", r"^é.*ß$"])
@pytest.mark.parametrize("method", ["sample", "deal:k=2,lookahead=2"])
def test_a_random_model_meets_a_pattern_within_the_limit(steerer, pattern, method):
    result = steerer.generate("Hi", method=method, require=Regex(pattern), max_tokens=24, seed=0)
    assert regex.search(pattern, result.text), result.attempt


def test_a_pattern_that_no_grammar_expresses_is_checked():
    for pattern in (r"(\w)\1", "a(?=a)", "[[:alpha:]]{2}", "(?:ab){e<=1}"):
        assert not alternatives_of(pattern)
        assert puppet("baa").generate("Hi", method="sample", require=Regex(pattern)).text == "baa"


@pytest.mark.parametrize("kind", [Regex, BannedPattern])
@pytest.mark.parametrize("pattern", ["(?a)(?u)a", "(?V0)(?V1)a", "(?L)(?u)a", "(", "(" * 4000, r"\N{nothing}"], ids=len)
def test_a_bad_pattern_is_an_input_error(kind, pattern):
    with pytest.raises(InputError, match="not a regular expression"):
        kind(pattern)


def test_a_banned_pattern_is_found_through_json_escapes():
    assert BannedPattern(r"\d{3}-\d{4}").first_breach(Response(r'{"a": "555\u002d1234"}')) == 7


def test_a_banned_pattern_that_matches_everything_is_refused():
    with pytest.raises(InputError, match="matches empty text"):
        BannedPattern(r"\d*")


def test_a_banned_pattern_is_written_around_and_streams_by_sentence():
    require = BannedPattern(r"[\w.]+@\w+\.com")
    *updates, last = puppet("Hello there. Write to ann@acme.com today. Bye now.").stream("Hi", require=require, seed=0)
    pieces = [update.text for update in updates if update.text]
    assert pieces[0].startswith("Hello there.") and len(pieces) > 1 and "".join(pieces) == last.result.text
    assert last.result.satisfied and "ann@" not in last.result.text


@pytest.mark.parametrize(
    ("pattern", "start", "may_show"),
    [
        (r"555\.\s\d{4}", "Call 555.", False),
        (r"(?s)secret.*end", "A secret. More.", False),
        (r"甲。乙", "这是甲。", False),
        (r"[\w.]+@\w+", "Hello there.", True),
        (r"\d{3}-\d{4}", "It is 555.", True),
    ],
)
def test_a_start_that_may_be_part_of_a_match_is_held_back(pattern, start, may_show):
    assert BannedPattern(pattern).may_show(start) == may_show


def test_a_trained_model_gives_a_natural_answer(smol):
    story = smol.generate(
        "Tell me a story.", require=Regex("^Once there was a goat.*"), max_tokens=40, method="sample", seed=0
    )
    assert len(set(story.text.split())) > 20
    keeper = smol.generate("Who lives in a lighthouse?", require=Regex("^A keeper lived.*"), max_tokens=9, seed=0)
    assert smol.backend.chat.tokenizer.decode(tuple(keeper.token_ids[:3])) == "A keeper lived"
    signed = smol.generate("What is the capital of France?", require=Regex("-- The Team$"), temperature=0)
    assert signed.text == "The capital of France is Paris.\n\n-- The Team"
