"""Masks the tokens that a grammar does not allow, and sees that the answer is complete before a limit cuts it."""

import re
from collections.abc import Iterator

from rewardsteer.core.token_filter import AnswerLimits, FilterState, Mask, allows, mask_of
from rewardsteer.core.tokens import Tokens
from rewardsteer.rewards.requirements.structure.answer_filter import AnswerFilter, Prelude
from rewardsteer.rewards.requirements.structure.syntax import Syntax
from rewardsteer.rewards.requirements.structure.vocabulary import Parse, Vocabulary
from rewardsteer.tokenization.chat import Chat, EncodedPrompt

HORIZON = 128  # From this many tokens before the limit, and those of the shortest answer, each token is checked.
BYTES_A_TOKEN = 8  # more than an ending has
LONGEST_ENDING = 4000  # bytes
MOST_BLANKS = 2  # tokens between a thought and its answer
BREAKS = b".!?\n "
TOKENS_A_WORD = 3  # as a word limit counts spare room: generously


class GrammarFilter(AnswerFilter):
    """The filter for one grammar and prompt. Making it compiles the grammar, so do that off the event loop."""

    def __init__(self, syntax: Syntax, chat: Chat, prompt: EncodedPrompt, limits: AnswerLimits) -> None:
        super().__init__(chat, prompt)
        self.limits = limits
        self.vocabulary = Vocabulary.of(chat)
        self.root = Parse(syntax, self.vocabulary)
        self.root.extend(self.vocabulary.encode(prompt.prefill.encode()))
        self.least_tokens = len(self.vocabulary.encode(self._state((), ()).ending(b"", LONGEST_ENDING) or b""))

    def start_answer(self, thought: Tokens, tokens: Tokens) -> FilterState:
        """Blank tokens after a thought are not part of the text, so the grammar does not see them."""
        blanks = 0
        while thought and blanks < min(len(tokens), MOST_BLANKS) and self.vocabulary.spell(tokens[blanks]).isspace():
            blanks += 1
        before = thought + tokens[:blanks]
        if thought and blanks == len(tokens) < MOST_BLANKS:
            blank = self.vocabulary.matching(rb"\A\s+\Z")
            return Prelude(blank, lambda: self._state(before, ()), lambda t: self.start_answer(thought, (*tokens, t)))
        return self._state(before, tokens[blanks:])

    def _state(self, before: Tokens, tokens: Tokens) -> "GrammarState":
        return GrammarState(self, before, tokens)


class GrammarState(FilterState):
    """One answer's place in a grammar.

    Near a limit, a drawn token stands only if an ending still fits after it. Otherwise that of the last position is
    begun. So the model writes as much as it can, and the answer can always be completed.
    """

    _allowed: Mask | None  # computed once at each position

    def __init__(self, owner: GrammarFilter, before: Tokens, tokens: Tokens) -> None:
        self._filter = owner
        self._vocabulary = owner.vocabulary
        self._limits = owner.limits
        self._generated = before + tokens
        self._text = owner.prompt.prefill.encode() + self._vocabulary.spell(*tokens)
        self._parse = owner.root.fork()
        self._parse.extend(tokens)
        self._enter_position()

    def forced(self) -> int | None:
        return self._forced

    def allowed(self) -> Mask:
        if self._allowed is None:
            self._allowed = self._parse.allowed()
        return self._allowed

    def cues(self) -> Mask:
        """A complete answer ends where the model wants a break that cannot come, or it would glue more text on."""
        if not self._parse.is_complete or len(self._generated) < self._limits.min_tokens:
            return 0
        barred = bytes(byte for byte in BREAKS if not self.allowed() & self._starting_with(bytes([byte])))
        return self._starting_with(barred) if barred else 0

    def review(self, token: int) -> FilterState | None:
        if not allows(self.allowed(), token):
            return self._follow_cue() if allows(self.cues(), token) else None
        if token in self._vocabulary.end_tokens:
            return None
        piece = self._vocabulary.spell(token)
        if (stop := next(self._stops_in(piece), None)) and not self._parse.is_complete:
            return self._avoid_stop(token, stop)
        if self._should_close(piece) or (self._is_near_limit and not self._has_room(piece)):
            return self._close()
        return None

    def append(self, token: int) -> None:
        self._generated += (token,)
        self._text += self._vocabulary.spell(token)
        self._parse.extend((token,))
        self._enter_position()

    def ending(self, piece: bytes, most: int) -> bytes | None:
        """Up to about `most` bytes that would complete the answer if `piece` came next."""
        return self._parse.ending_after(piece, most)

    def _enter_position(self) -> None:
        self._forced = self._parse.forced()
        self._allowed = None
        self._endings: dict[bytes, bytes | None] = {}

    @property
    def _room(self) -> int:
        return self._limits.max_tokens - len(self._generated)

    @property
    def _is_near_limit(self) -> bool:
        return self._limits.overrun is not None or self._room <= HORIZON + self._filter.least_tokens

    def _ending(self, piece: bytes = b"") -> bytes | None:
        if piece not in self._endings:
            self._endings[piece] = self.ending(piece, min(BYTES_A_TOKEN * self._room, LONGEST_ENDING))
        return self._endings[piece]

    def _has_room(self, piece: bytes, spare: int = 0) -> bool:
        """Whether `piece`, about `spare` more tokens, an ending and the end token fit within the limits."""
        ending = self._ending(piece)
        if not ending:
            return ending is not None
        filler = b" word" * (spare // TOKENS_A_WORD)
        overrun = self._limits.overrun
        if overrun and overrun((self._text + piece + filler + ending).decode(errors="ignore")):
            return False
        return 2 + spare + len(self._vocabulary.encode(ending)) <= self._room

    def _is_short_of(self, piece: bytes, spare: int) -> bool:
        """Whether fewer than `spare` tokens would be left to choose. A small limit is not all spent on closing."""
        return self._is_near_limit and not self._has_room(piece, min(spare, self._limits.max_tokens // 3))

    def _should_close(self, piece: bytes) -> bool:
        """Whether this is a good place to begin the ending, although `piece` may fit."""
        return False

    def _close(self) -> FilterState | None:
        """Force the first token of an ending, if one is known."""
        if (ending := self._ending()) is None:
            return None
        self._forced = self._vocabulary.encode(ending)[0] if ending else self._vocabulary.end_token
        return self

    def _follow_cue(self) -> FilterState | None:
        return self._close()

    def _stops_in(self, piece: bytes) -> Iterator[bytes]:
        stops = (stop.encode() for stop in self._limits.stops)
        return (stop for stop in stops if stop in (self._text + piece)[1 - len(stop) - len(piece) :])

    def _avoid_stop(self, token: int, stop: bytes) -> FilterState | None:
        """A stop string would cut the answer before it is complete."""
        others = self.allowed() & ~(mask_of([token]) | self._vocabulary.matching(re.escape(stop)))
        if not others:
            return None
        self._allowed = others
        return self

    def _starting_with(self, firsts: bytes) -> Mask:
        return self._vocabulary.matching(rb"\A[" + re.escape(firsts) + rb"]")
