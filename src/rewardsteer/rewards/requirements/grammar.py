"""The requirement that an answer follow a grammar."""

import asyncio

from rewardsteer.core.conversation import Conversation, check_text
from rewardsteer.core.token_filter import AnswerLimits, TokenFilter
from rewardsteer.errors import InputError
from rewardsteer.rewards.base import Context, Response
from rewardsteer.rewards.requirements.base import Constraint
from rewardsteer.rewards.requirements.structure.answer_filter import backend_of
from rewardsteer.rewards.requirements.structure.grammar_filter import GrammarFilter
from rewardsteer.rewards.requirements.structure.syntax import Syntax
from rewardsteer.tokenization.chat import EncodedPrompt

MAX_SOURCE = 100_000  # characters
MAX_STATED = 4000  # A longer source is not put in the prompt.


class GrammarConstraint(Constraint):
    """A constraint whose whole answer is built within one grammar. Subclasses set `syntax` and write `accepts`."""

    judges_prefixes = False
    fixes_form = True
    syntax: Syntax
    filter_type = GrammarFilter

    def accepts(self, text: str) -> bool:
        """Whether the finished `text` meets it."""
        raise NotImplementedError

    def measure(self, response: Response) -> float:
        return float(self.accepts(response.text) if response.finished else not self.rules_out(response.text))

    def rules_out(self, text: str) -> bool:
        return self.syntax.after(text) is None and not self.accepts(text)

    async def token_filter(self, prompt: EncodedPrompt, limits: AnswerLimits, context: Context) -> TokenFilter:
        made = await asyncio.to_thread(self.filter_type, self.syntax, backend_of(context).chat, prompt, limits)
        if made.least_tokens > limits.max_tokens:
            context.notes[f"{self.name} needs about {made.least_tokens} tokens at the least: raise max_tokens."] = None
        return made


class Grammar(GrammarConstraint):
    """The whole answer follows a context-free grammar, in llguidance's dialect of Lark. Its first rule is `start`."""

    name = "grammar"

    def __init__(self, lark: str) -> None:
        from llguidance import LLMatcher

        if len(check_text("The grammar", lark)) > MAX_SOURCE:
            raise InputError(f"The grammar has more than {MAX_SOURCE:,} characters: shorten it.")
        self.lark = lark
        self.syntax = Syntax(LLMatcher.grammar_from_lark(lark))
        if problem := self.syntax.problem():
            raise InputError(f"The grammar does not compile as Lark: {problem}")

    def instruction(self, conversation: Conversation) -> str | None:
        if len(self.lark) > MAX_STATED:
            return None
        return f"Your whole answer must follow this Lark grammar:\n{self.lark.strip()}\n"

    def accepts(self, text: str) -> bool:
        return (matcher := self.syntax.after(text)) is not None and matcher.is_accepting()
