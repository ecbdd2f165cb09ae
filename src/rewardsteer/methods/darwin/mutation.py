"""Has the policy mutate an instruction: one rewrite for each row, or one numbered list as in the paper."""

import re
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from rewardsteer.core.conversation import Conversation, Message
from rewardsteer.core.sampling_params import SamplingParams
from rewardsteer.errors import InputError
from rewardsteer.methods.darwin.instruction import Instruction
from rewardsteer.search.draft import Draft
from rewardsteer.search.search import Search

REWRITE_PROMPT = (
    "Rewrite this request so that it is clearer and more specific. Do not answer it.\n\nRequest: {instruction}"
)
REPLY_START = "Rewritten request:"
EXAMPLES = (
    ("Why do leaves change colour?", "Explain what makes the leaves of trees change colour in autumn."),
    (
        "Write a note to my landlord about the heating.",
        "Write a short, polite note asking my landlord to fix the heating.",
    ),
    ("tips for a job interview", "What are the most useful tips for doing well in a job interview?"),
)
LIST_PROMPT = (
    "Write {n} different versions of the request below. Each must ask for the same thing, but may be clearer, more "
    "detailed or worded differently. Do not answer the request. Reply with a numbered list, one version on each line."
    "\n\nRequest: {instruction}"
)
EXTRA_TOKENS = 24  # what a mutation may add to its parent, which is taken to have a token for every three characters

_EXAMPLE_SUBJECTS = [
    re.compile(subject, re.IGNORECASE)
    for subject in (r"\binterview", r"\blandlord", r"\bfix the heating", r"\bleaves\b.*\bchange colou?r|\bautumn")
]
_LIST_ITEM = re.compile(r"^[ \t*]*\d+[.)][ \t*]*(\S.*)$", re.MULTILINE)


class Mutant(NamedTuple):
    """A mutated instruction, and the empty answer to it."""

    instruction: Instruction
    start: Draft


class Attempt(NamedTuple):
    """What the policy wrote as a mutation, and why that cannot be used."""

    text: str
    failure: str | None = None


def check_mutation(form: str, prompt: str | None) -> None:
    """Refuse settings with which no mutation could be asked for."""
    if form not in ("rewrite", "list"):
        raise InputError(f"mutation must be 'rewrite' or 'list', not {form!r}.")
    if prompt is not None and (not isinstance(prompt, str) or "{instruction}" not in prompt):
        raise InputError("mutation_prompt must be a text with {instruction} where the instruction goes.")


async def mutate(
    search: Search, parent: Instruction, n: int, form: str, prompt: str | None, cycle: int
) -> list[Mutant]:
    """`n` mutants. One that fails is its parent again, so the search keeps its width."""
    question = mutation_question(form, prompt, parent, n)
    try:
        start = await search.render(question, _sampling(search, question, parent, n, form))
    except InputError as error:  # The question does not fit the model.
        attempts = [Attempt("", str(error))] * n
    else:
        attempts = await (_ask_for_list if form == "list" else _ask_for_rewrites)(search, start, n, cycle)
    has_examples = prompt is None and form != "list"
    return [await _accept(search, parent, attempt, index, has_examples) for index, attempt in enumerate(attempts)]


def mutation_question(form: str, prompt: str | None, parent: Instruction, n: int) -> Conversation:
    """A user's prompt goes as it is. Ours come with the reply's first words, which keep a small model on task."""
    if prompt is not None:
        return Conversation((_question(prompt, parent.request, n),))
    if form == "list":
        return Conversation((_question(LIST_PROMPT, parent.request, n),), "1.")
    examples = [
        (_question(REWRITE_PROMPT, request, n), Message("assistant", f"{REPLY_START} {rewrite}"))
        for request, rewrite in EXAMPLES
    ]
    return Conversation((*chain(*examples), _question(REWRITE_PROMPT, parent.request, n)), REPLY_START)


async def _ask_for_rewrites(search: Search, start: Draft, n: int, cycle: int) -> list[Attempt]:
    replies = await search.extend([start.fork(f"mutation {cycle} {row}") for row in range(n)])
    return [Attempt(reply.text.removeprefix(start.text), _cut_off(reply)) for reply in replies]


async def _ask_for_list(search: Search, start: Draft, n: int, cycle: int) -> list[Attempt]:
    [reply] = await search.extend([start.fork(f"mutation {cycle}")])
    items = _LIST_ITEM.findall(reply.text.rpartition("\n")[0] if _cut_off(reply) else reply.text)[:n]
    return [Attempt(item) for item in items] + [Attempt("", "the list was too short")] * (n - len(items))


async def _accept(search: Search, parent: Instruction, attempt: Attempt, index: int, has_examples: bool) -> Mutant:
    request = attempt.text.strip()
    if request.count('"') == 2 and request[0] == request[-1] == '"':
        request = request[1:-1]
    failure = attempt.failure or {"": "it was empty", parent.request: "it was unchanged"}.get(request)
    if not failure and has_examples and _copies_an_example(request, parent.original):
        failure = "it copies from an example"
    mutant = None if failure else await _start(search, parent.rewritten(request))
    if mutant is None:
        failure = failure or "it leaves the answer too little of the context"
        mutant = Mutant(parent, await search.render(search.conversation.with_instruction(parent.text)))
    search.record("mutation", index=index, instruction=mutant.instruction.text, reply=attempt.text, failure=failure)
    return mutant


def _copies_an_example(request: str, original: str) -> bool:
    """Whether a rewrite has the subject of one of `EXAMPLES`, which the user never brought up."""
    return any(subject.search(request) and not subject.search(original) for subject in _EXAMPLE_SUBJECTS)


async def _start(search: Search, instruction: Instruction) -> Mutant | None:
    try:
        start = await search.render(search.conversation.with_instruction(instruction.text))
    except InputError:
        return None
    return Mutant(instruction, start) if 2 * search.room(start) >= search.room(await search.render()) else None


def _question(prompt: str, instruction: str, n: int) -> Message:
    return Message("user", prompt.replace("{n}", str(n)).replace("{instruction}", instruction))


def _sampling(search: Search, question: Conversation, parent: Instruction, n: int, form: str) -> SamplingParams:
    each = len(parent.request.encode()) // 3 + EXTRA_TOKENS
    sampling = SamplingParams(each, temperature=search.sampling.exploring_temperature, thinking=False)
    if form == "list":
        return replace(sampling, max_tokens=(n + 1) * each, stop=(f"\n{n + 1}.",))
    return replace(sampling, stop=("\n",)) if question.prefill else sampling


def _cut_off(reply: Draft) -> str | None:
    return "it did not end" if reply.finish_reason == "length" else None
