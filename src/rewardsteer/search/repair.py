"""Makes a method's answer meet the requirements, where the method alone did not. It serves every method."""

from bisect import bisect_left
from collections.abc import Awaitable, Callable

from rewardsteer.core.prose import count_words, ends_sentence, line_ends, sentence_ends, trails_off
from rewardsteer.rewards.requirements.constraints import Constraint
from rewardsteer.search.constrained_beam_search import ConstrainedBeamSearch
from rewardsteer.search.draft import Draft
from rewardsteer.search.search import Search

RETRIES, MAX_REWRITES = 8, 32
# Room to leave for a fluent last sentence: this much, and this much again for each keyword that it must carry.
WORDS, WORDS_EACH, TOKENS_A_WORD = 4, 4, 2


async def repair(search: Search, answer: Draft, floor_of: Callable[[str], Awaitable[str]]) -> Draft:
    """The best answer that keeps what a stream may have shown of this one. It may still fall short."""
    failed = await search.requirements.failed(answer.text, search.context)
    if answer.in_thought or not (failed or _needs_rewriting(search, answer)):
        return answer
    floor = await floor_of(answer.text)
    if any(not isinstance(each, Constraint) for each in failed):
        answer = await _retry(search, answer, floor)
    if _needs_rewriting(search, answer):
        rewritten = await _rewrite(search, answer, floor)
        new, old = await search.requirements.shortfalls([rewritten.response, answer.response], search.context)
        return rewritten if new <= old else answer
    return answer


async def _retry(search: Search, answer: Draft, floor: str) -> Draft:
    """Nothing says which tokens would satisfy a model or a function, so draw more answers."""
    start, temperature = _cut(search, answer, len(floor)), search.sampling.exploring_temperature
    drafts = [answer, *await search.extend([start.fork(f"retry {row}", temperature) for row in range(RETRIES)])]
    scores = await search.score(drafts)
    best = drafts[scores.index(max(scores))]
    search.record("repair", how="resampled", kept=len(start.text), text=best.text)
    return best


async def _rewrite(search: Search, answer: Draft, floor: str) -> Draft:
    """Rewrite the sentence that breaks a ban and let the model go on, or else write a new ending."""
    least = len(floor)
    for remaining in reversed(range(MAX_REWRITES)):
        start = _restart(search, answer, least)
        goes_on = bool(remaining) and search.requirements.break_a_ban(answer.text)
        found = await ConstrainedBeamSearch(search, goes_on).run(start)
        if found is None and len(start.text) > len((earliest := _cut(search, answer, len(floor))).text):
            found = await ConstrainedBeamSearch(search, False).run(earliest)
        if found is None:
            break
        search.record("repair", how="rewritten", kept=len(start.text), text=found.text)
        [answer], least = await search.extend([found]), len(found.text)
        if found.finished or not _needs_rewriting(search, answer):
            break
    return answer


def _needs_rewriting(search: Search, answer: Draft) -> bool:
    requirements, text = search.requirements, answer.text
    # An answer that fills the limit and has no ending was squeezed into it.
    is_squeezed = count_words(text) == requirements.word_limit and not ends_sentence(text)
    is_cut = answer.finish_reason == "length" or trails_off(text) or is_squeezed
    if is_cut and requirements.need_an_ending and answer.sampling.min_tokens < len(answer.tokens):
        return True
    return any(each.measure(answer.response) < 1 for each in requirements.constraints)


def _restart(search: Search, answer: Draft, least: int) -> Draft:
    """The last sentence end, no earlier than `least`, from which the rest can still be written in comfort."""
    requirements, text = search.requirements, answer.text.rstrip()
    for end in sorted({*sentence_ends(text), *line_ends(text)}, reverse=True):
        if end > least and not requirements.rule_out(text[: end + 1]):
            start = _cut(search, answer, end)
            words = WORDS + sum(WORDS_EACH + len(phrase.words) for phrase in requirements.missing(start.text))
            if count_words(start.text) + words <= requirements.word_limit and TOKENS_A_WORD * words <= search.room(
                start
            ):
                return start
    return _cut(search, answer, least)


def _cut(search: Search, answer: Draft, characters: int) -> Draft:
    """The shortest start of `answer` that has its thoughts and that many characters."""

    def is_enough(length: int) -> bool:
        start = search.branch(answer, length)
        return len(start.text) >= characters and not start.in_thought and start.thoughts == answer.thoughts

    return search.branch(answer, bisect_left(range(len(answer.tokens)), True, key=is_enough))
