"""DARWIN with mutations of a fixed length, for timing."""

from dataclasses import dataclass

from rewardsteer.bench.plain import LIST_TOKENS
from rewardsteer.core.sampling_params import SamplingParams
from rewardsteer.methods.darwin.algorithm import Darwin
from rewardsteer.methods.darwin.instruction import Instruction
from rewardsteer.methods.darwin.mutation import Mutant, mutation_question
from rewardsteer.search.search import Search


@dataclass(frozen=True)
class FixedDarwin(Darwin):
    """Takes whatever the model writes. A failed mutation would share its parent's cache and flatter the time."""

    async def mutate(self, search: Search, parent: Instruction, cycle: int) -> list[Mutant]:
        rows = 1 if self.mutation == "list" else self.n
        length = LIST_TOKENS // rows
        question = mutation_question(self.mutation, None, parent, self.n)
        start = await search.render(question, SamplingParams(length, min_tokens=length))
        replies = await search.extend([start.fork(f"mutation {row}") for row in range(rows)])
        text = "".join(reply.text.removeprefix(question.prefill) for reply in replies)
        pieces = [text[len(text) * index // self.n : len(text) * (index + 1) // self.n] for index in range(self.n)]
        conversations = [search.conversation.with_instruction(piece) for piece in pieces]
        return [Mutant(Instruction.of(each.instruction), await search.render(each)) for each in conversations]
