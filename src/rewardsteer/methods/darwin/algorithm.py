"""DARWIN: Algorithm 1 of Hung et al. 2024. The comments give its line numbers."""

from dataclasses import dataclass

from rewardsteer.errors import check_integer
from rewardsteer.methods.base import Method
from rewardsteer.methods.beams import MAX_BEAMS, Outcome, check_beams, fork, search_beams
from rewardsteer.methods.darwin.instruction import Instruction
from rewardsteer.methods.darwin.mutation import Mutant, check_mutation, mutate
from rewardsteer.search.candidates import Standing
from rewardsteer.search.draft import Draft
from rewardsteer.search.search import Search

OFFERS = 2
MAX_CYCLES = 100


@dataclass(frozen=True)
class Darwin(Method):
    """Replacement among beams that each follow a mutation of the instruction. `period=None` ranks only at the end."""

    n: int = 5
    cycles: int = 1
    period: int | None = 40
    keep: int = 3
    beams_per_mutation: int = 1
    mutation: str = "rewrite"
    mutation_prompt: str | None = None
    name = "darwin"

    def __post_init__(self) -> None:
        check_integer("n", self.n, 1, MAX_BEAMS)
        check_integer("beams_per_mutation", self.beams_per_mutation, 1, MAX_BEAMS // self.n)
        check_beams(self.n * self.beams_per_mutation, self.period, self.keep)
        check_integer("cycles", self.cycles, 1, MAX_CYCLES)
        check_mutation(self.mutation, self.mutation_prompt)

    def search_size(self) -> tuple[int, int]:
        return self.n * self.beams_per_mutation, self.n * self.beams_per_mutation * self.cycles + 1

    async def run(self, search: Search) -> Draft:
        seed = Instruction.of(search.conversation.instruction)
        unguided = await search.render()
        archive = {seed: Standing(0.0, 0.0)}  # 2; the seed's reward comes with the first cycle
        answers: list[Draft] = []
        for cycle in range(self.cycles):  # 3
            parent = search.random.choice(list(archive))  # 4
            search.record("cycle", cycle=cycle, parent=parent.text)
            mutants = [
                each for each in await self.mutate(search, parent, cycle) for _ in range(self.beams_per_mutation)
            ]
            beams = fork(search, [mutant.start for mutant in mutants], 1 + cycle * len(mutants))  # 5, 6
            outcome = await search_beams(search, beams, self.period, self.keep, [] if cycle else [unguided])  # 7-12
            if outcome.riders:
                [archive[seed]] = await search.standings(outcome.riders)
                search.record("unguided", text=outcome.riders[0].text, reward=archive[seed].reward)
            _update(search, archive, parent, _offers(mutants, outcome))  # 13, 14
            answers += outcome.riders + outcome.beams
        return await search.best(answers)

    async def mutate(self, search: Search, parent: Instruction, cycle: int) -> list[Mutant]:
        """The `n` mutations of `parent`."""
        return await mutate(search, parent, self.n, self.mutation, self.mutation_prompt, cycle)


def _offers(mutants: list[Mutant], outcome: Outcome) -> list[tuple[Instruction, Standing]]:
    """The instructions and final rewards of the beams that were most often on top."""
    ranked = sorted(
        range(len(mutants)), key=lambda beam: (outcome.times_on_top[beam], outcome.standings[beam]), reverse=True
    )
    return [(mutants[beam].instruction, outcome.standings[beam]) for beam in ranked[:OFFERS]]


def _update(
    search: Search,
    archive: dict[Instruction, Standing],
    parent: Instruction,
    offers: list[tuple[Instruction, Standing]],
) -> None:
    better = [(instruction, standing) for instruction, standing in offers if standing > archive[parent]]
    if better:
        del archive[parent]
    for instruction, standing in better:
        archive[instruction] = max(standing, archive.get(instruction, standing))
    search.record(
        "archive",
        entered=list(dict.fromkeys(instruction.text for instruction, _ in better)),
        left=[] if parent in archive else [parent.text],
        archive=[
            {"instruction": instruction.text, "reward": standing.reward} for instruction, standing in archive.items()
        ],
    )
