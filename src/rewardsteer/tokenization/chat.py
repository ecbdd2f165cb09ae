"""A policy's side of a conversation: the tokens that open its answer, and the text of the tokens that follow."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from rewardsteer.core.conversation import Conversation, Message
from rewardsteer.core.tokens import Tokens
from rewardsteer.errors import InputError
from rewardsteer.tokenization.cache import EncodingCache
from rewardsteer.tokenization.incremental import Decoded
from rewardsteer.tokenization.template import Template, Variables, template_of
from rewardsteer.tokenization.thoughts import Thought, ThoughtReader
from rewardsteer.tokenization.tokenizer import Tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

ANCHOR = 4


class EncodedPrompt(NamedTuple):
    """The template is applied once. From then on an answer only appends ids."""

    tokens: Tokens
    prefill: str = ""
    anchor: Tokens = ()  # Text that the answer continues: without it, some decoders drop the answer's first space.
    in_thought: bool = False
    conversation: Conversation | None = None  # in place of tokens, where the server applies the template
    thought_opener: int | None = None  # the token with which the model may begin a thought by itself


@dataclass(frozen=True)
class Reading:
    """What an answer's tokens say, and what `Chat.read` needs to read on from there."""

    text: str
    thought: Thought = field(default=Thought(), repr=False, compare=False)
    answer: Decoded | None = field(default=None, repr=False, compare=False)

    @property
    def thoughts(self) -> str:
        """The text of the thought, without its marks."""
        return self.thought.text

    @property
    def in_thought(self) -> bool:
        """Whether the next token belongs to a thought."""
        return self.thought.is_open

    @property
    def answer_start(self) -> int | None:
        """How many tokens come before the answer, or None while a thought is open or may yet be opened."""
        return self.thought.answer_start

    def __iter__(self) -> Iterator[Any]:
        return iter((self.text, self.thoughts, self.in_thought))


class Chat:
    def __init__(
        self,
        pretrained: "PreTrainedTokenizerBase",
        context: int,
        end_tokens: frozenset[int],
        template: str | None = None,
    ) -> None:
        self.context, self.end_tokens = context, end_tokens
        source = template_of(pretrained, template)
        self.tokenizer = Tokenizer(pretrained, source)
        self._template = Template(pretrained, source, self.tokenizer, "user") if source else None
        self._prompts: EncodingCache[EncodedPrompt] = EncodingCache(lambda prompt: len(prompt.tokens))
        self._think, self._end_think = self.tokenizer.token_id("<think>"), self.tokenizer.token_id("</think>")
        self._thoughts = None if self._think is None else ThoughtReader(self.tokenizer, "<think>", "</think>")

    @property
    def has_template(self) -> bool:
        return self._template is not None

    def open(
        self, conversation: Conversation, thinking: bool | None = None, variables: Variables | None = None
    ) -> EncodedPrompt:
        """The prompt for an answer to `conversation`. Recent ones are kept, so all who ask share one rendering."""
        written = repr(variables or None)
        characters = len(written) + len(conversation.prefill) + sum(len(turn.content) for turn in conversation.messages)
        key = (conversation, thinking, written)
        return self._prompts.get(key, characters, partial(self._open, conversation, thinking, variables))

    def encode(self, conversation: Conversation, thinking: bool | None, variables: Variables | None = None) -> Tokens:
        """The tokens that come before the answer, however many they are. `variables` go to the template."""
        switch = {} if thinking is None else {"enable_thinking": thinking}
        tokens = self._encode(conversation, {**switch, **(variables or {})})
        if thinking is False and self._opens_thought(tokens):  # The template always opens one, so close it.
            return (*tokens, *self.tokenizer.encode_marked("\n</think>\n\n"))
        return tokens

    def read(self, prompt: EncodedPrompt, tokens: Tokens, since: Reading | None = None) -> Reading:
        """The answer's text, with a reasoning model's thoughts set apart.

        `since` is any earlier reading by this chat. The tokens that both begin with are not decoded again.
        """
        if tokens and tokens[-1] in self.end_tokens:
            tokens = tokens[:-1]
        since = since or Reading("")
        thought = Thought()
        if self._thoughts and (prompt.in_thought or prompt.thought_opener is not None):
            thought = self._thoughts.read(tokens, prompt.in_thought, since.thought)
        if thought.is_open:
            return Reading("", thought)
        start = thought.answer_start or 0
        anchor = tokens[max(0, start - ANCHOR) : start] or prompt.anchor
        answer = Decoded.of(self.tokenizer.decode, anchor, tokens[start:], since.answer)
        text = (thought.overhang + answer.text).lstrip() if start else prompt.prefill + answer.text
        return Reading(text, thought, answer)

    def _open(self, conversation: Conversation, thinking: bool | None, variables: Variables | None) -> EncodedPrompt:
        prefill = conversation.prefill
        tokens = self.encode(conversation, thinking, variables)
        if len(tokens) >= self.context:
            raise InputError(f"The prompt has {len(tokens):,} tokens and the model reads {self.context:,}: shorten it.")
        if prefill and not self.tokenizer.decode(tokens[-ANCHOR:])[-1:].isspace():
            prefill = prefill.rstrip()  # as the template did
        return EncodedPrompt(
            tokens,
            prefill,
            tokens[-ANCHOR:] if prefill or conversation.raw or not self._template else (),
            self._opens_thought(tokens),
            thought_opener=self._thoughts.first_token if self._thoughts and not prefill else None,
        )

    def _encode(self, conversation: Conversation, variables: Variables) -> Tokens:
        messages, prefill = conversation.messages, conversation.prefill
        template = None if conversation.raw else self._template
        if template and prefill:
            messages = (*messages, Message("assistant", prefill))
            return template.encode(messages, variables, continue_final_message=True)
        if template:
            return template.encode(messages, variables, add_generation_prompt=True)
        text = conversation.transcript()
        if any(message.role == "assistant" for message in messages):
            text += f"\n\nAssistant: {prefill}" if prefill else "\n\nAssistant:"
        elif prefill:
            text += f"\n\n{prefill}"
        return self.tokenizer.encode_plain(text)[0]

    def _opens_thought(self, tokens: Tokens) -> bool:
        return self._think in tokens[-ANCHOR:] and self._end_think not in tokens[-ANCHOR:]
