"""Makes a method's answer meet the requirements where the method did not, keeping as much of it as it can."""

from dataclasses import replace

from rewardsteer.core.prose import (
    count_words,
    ends_cleanly,
    ends_sentence,
    line_ends,
    sentence_ends,
    trails_off,
    word_ends,
)
from rewardsteer.rewards.requirements.base import Constraint
from rewardsteer.search.constrained_beam_search import Beam, ConstrainedBeamSearch
from rewardsteer.search.detours import write_answer
from rewardsteer.search.draft import Draft
from rewardsteer.search.search import Search

LEAST_KEPT = 0.3  # of an answer's characters, when it is shortened
# Room to leave for a fluent ending: this many words, and this many again for each keyword that it must carry.
WORDS = 4
TOKENS_A_WORD = 2


async def repair(search: Search, answer: Draft, redraws: int) -> Draft:
    """The best answer that keeps what a stream may have shown of this one. It may still fall short."""
    requirements = search.requirements
    if answer.in_thought or not (
        await requirements.failed(answer.text, search.context) or needs_ending(search, answer)
    ):
        return answer
    answer = await write_answer(search, answer)
    floor = await search.stream.floor()
    failed = await requirements.failed(answer.text, search.context)
    if any(each.fixes_form or each.filters_last or not isinstance(each, Constraint) for each in failed):
        answer = await write_answer(search, await _redraw(search, answer, floor, redraws))
        answer = await _forced_into_form(search, answer, floor)
    if needs_ending(search, answer) or not requirements.meet_constraints(answer.text):
        answer = await search.best([*await _with_new_ending(search, answer, floor), answer])
    return answer


def needs_ending(search: Search, answer: Draft) -> bool:
    """Whether the requirements are about the whole answer, and it was cut off, trails off or was squeezed in."""
    requirements = search.requirements
    if not requirements.need_ending or answer.sampling.min_tokens >= len(answer.tokens):
        return False
    is_squeezed = not ends_sentence(answer.text) and requirements.overrun(f"{answer.text} a")
    return answer.finish_reason == "length" or (not requirements.fix_form and (trails_off(answer.text) or is_squeezed))


def shortened(search: Search, answer: Draft, floor: int) -> Draft | None:
    """The answer up to its last sentence that makes a clean ending and meets the constraints."""
    end_token = sorted(search.backend.chat.end_tokens)[:1]
    for end in reversed(sentence_ends(f"{answer.text} ")):
        if end < max(floor, LEAST_KEPT * len(answer.text), len(answer.prompt.prefill)):
            break
        start = search.cut(answer, end)
        is_quoted_whole = start.text.lstrip().startswith('"') and start.text.count('"') == 1
        closing = search.backend.chat.tokenizer.encode_continuation('"') if is_quoted_whole else ()
        ended = search.branch(start, len(start.tokens), (*closing, *end_token))
        fits = not start.finished and search.room(ended) >= 0 and len(start.tokens) >= start.sampling.min_tokens
        if fits and ended.finished and ends_cleanly(ended.text) and search.requirements.meet_constraints(ended.text):
            return ended
    return None


async def _redraw(search: Search, answer: Draft, floor: int, count: int) -> Draft:
    """Nothing says which tokens would satisfy a model or a function, so look among other answers."""
    start = search.cut(answer, floor)
    passed = [draft for draft, standing in search.candidates.ranked() if not standing.met]
    others = [draft for draft in passed if draft.text.startswith(answer.text[:floor])]
    if not others:
        temperature = search.sampling.exploring_temperature
        others = await search.extend([start.fork(f"retry {row}", temperature) for row in range(count)])
    best = await search.best([answer, *others])
    if others:
        search.record("repair", how="resampled", kept=len(start.text), text=best.text)
    return best


async def _forced_into_form(search: Search, answer: Draft, floor: int) -> Draft:
    """The answer continued under the filters that were kept for last, if it still misses their requirements."""
    failed = await search.requirements.failed(answer.text, search.context)
    if not (filters := await search.token_filters(answer, [each for each in failed if each.filters_last])):
        return answer
    start = search.cut(answer, _restart(search, answer, floor))
    [forced] = await search.extend([replace(start, filters=(*filters, *start.filters))])
    search.record("repair", how="rewritten", kept=len(start.text), text=forced.text)
    return await search.best([answer, forced])


async def _with_new_ending(search: Search, answer: Draft, floor: int) -> list[Draft]:
    """The answer shortened, or else with an ending that a beam search wrote. Empty if there is neither."""
    if short := shortened(search, answer, floor):
        search.record("repair", how="shortened", kept=len(short.text), text=short.text)
        return [short]
    endings = {}
    for kept in dict.fromkeys((_restart(search, answer, floor), floor)):
        if rewritten := await ConstrainedBeamSearch(search).run(search.cut(answer, kept)):
            endings[kept] = rewritten
            if all(_soundness(rewritten)):
                break
    if not endings:
        return []
    kept = max(endings, key=lambda kept: _soundness(endings[kept]))
    search.record("repair", how="rewritten", kept=kept, text=endings[kept].draft.text)
    return [endings[kept].draft]


def _soundness(ending: Beam) -> tuple[bool, bool]:
    """Whether it ends a sentence, and whether the model might have ended it there."""
    return ends_sentence(ending.draft.text), not ending.is_forced


def _restart(search: Search, answer: Draft, floor: int) -> int:
    """The last place from which the rest can be written in comfort: a sentence's end, unless that loses too much."""
    text = answer.text.rstrip()

    def last_roomy(ends: list[int]) -> int:
        return next(
            (end for end in sorted(ends, reverse=True) if end > floor and _has_room(search, answer, end)), floor
        )

    at_sentence = last_roomy([*sentence_ends(f"{text} "), *line_ends(text)])
    return at_sentence if at_sentence >= LEAST_KEPT * len(text) else max(at_sentence, last_roomy(word_ends(text)))


def _has_room(search: Search, answer: Draft, end: int) -> bool:
    requirements = search.requirements
    if requirements.rule_out(answer.text[: end + 1]):
        return False
    missing = requirements.missing(answer.text[:end])
    ending = "".join(f" {phrase.text}" for phrase in missing) + " word" * WORDS * (1 + len(missing))
    if requirements.overrun(answer.text[:end] + ending):
        return False
    return TOKENS_A_WORD * count_words(ending) <= search.room(search.cut(answer, end))
