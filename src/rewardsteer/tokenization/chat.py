"""A policy's side of a conversation: the tokens that open its answer, and the text of the tokens that follow."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

from rewardsteer.core.conversation import Conversation, Message
from rewardsteer.core.sampling_params import SamplingParams
from rewardsteer.core.token_filter import TokenFilter
from rewardsteer.core.tokens import Tokens
from rewardsteer.core.tools import ToolStep
from rewardsteer.errors import InputError
from rewardsteer.tokenization.cache import EncodingCache
from rewardsteer.tokenization.call_finder import CallFinder
from rewardsteer.tokenization.call_format import CallFormat
from rewardsteer.tokenization.incremental import Decoded
from rewardsteer.tokenization.template import Template, Variables, template_of
from rewardsteer.tokenization.thinking_budget import ThinkingBudget
from rewardsteer.tokenization.thought_marks import marks_of, thinking_switches
from rewardsteer.tokenization.thoughts import Thought, ThoughtReader
from rewardsteer.tokenization.tokenizer import Tokenizer
from rewardsteer.tokenization.tool_wording import OWN_FORMAT, in_own_words, own_openers

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

ANCHOR = 4


class EncodedPrompt(NamedTuple):
    """The tokens that an answer follows. The template is applied once, and from then on an answer only appends ids."""

    tokens: Tokens
    prefill: str = ""
    anchor: Tokens = ()  # Text that the answer continues: without it, some decoders drop the answer's first space.
    in_thought: bool = False
    conversation: Conversation | None = None  # in place of tokens, where the server applies the template
    thought_opener: int | None = None  # the token with which the model may begin a thought by itself
    calls: CallFinder | None = None  # if the model has been offered tools

    @property
    def may_think(self) -> bool:
        """Whether a thought can come before the answer."""
        return self.in_thought or self.thought_opener is not None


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
        """Whether the next token belongs to a thought or its marks."""
        return self.thought.is_open

    @property
    def answer_start(self) -> int | None:
        """How many tokens come before the answer, or None while a thought is open or may yet be opened."""
        return self.thought.answer_start


class Chat:
    """One policy's tokenizer, template, context length and end tokens, which together turn chats into tokens."""

    def __init__(
        self,
        pretrained: "PreTrainedTokenizerBase",
        context: int,
        end_tokens: frozenset[int],
        template: str | None = None,
    ) -> None:
        self.context = context
        self.end_tokens = end_tokens
        source = template_of(pretrained, template)
        self.tokenizer = Tokenizer(pretrained, source)
        self._template = Template(pretrained, source, self.tokenizer, "user") if source else None
        marks = marks_of(pretrained, source, self.tokenizer)
        self._thoughts = ThoughtReader(self.tokenizer, marks) if marks else None
        self._response_template = getattr(pretrained, "response_template", None)
        self._prompts: EncodingCache[EncodedPrompt] = EncodingCache(lambda prompt: len(prompt.tokens))

    @property
    def has_template(self) -> bool:
        """Whether the model takes a chat, as opposed to only continuing text."""
        return self._template is not None

    def open(
        self, conversation: Conversation, thinking: bool | None = None, variables: Variables | None = None
    ) -> EncodedPrompt:
        """The prompt for an answer to `conversation`. Recent ones are kept, so all who ask share one rendering."""
        written = repr((variables or None, conversation.steps, conversation.tool_use))
        characters = len(written) + len(conversation.prefill) + sum(len(turn.content) for turn in conversation.messages)
        key = (conversation, thinking, written)
        return self._prompts.get(key, characters, partial(self._open, conversation, thinking, variables))

    def encode(self, conversation: Conversation, thinking: bool | None, variables: Variables | None = None) -> Tokens:
        """The tokens that come before the answer, however many they are. `variables` go to the template."""
        return self._encode(*self._worded(conversation, thinking, variables)[:2])

    def thinking_filters(self, prompt: EncodedPrompt, sampling: SamplingParams) -> tuple[TokenFilter, ...]:
        """What closes a thought after `prompt` in time: at once, if thinking is off and the model begins one anyway."""
        if not (self._thoughts and prompt.may_think):
            return ()
        budget = 0 if sampling.thinking is False else sampling.thinking_budget
        room = min(sampling.max_tokens, self.context - len(prompt.tokens))
        return (ThinkingBudget.of(self._thoughts, prompt.in_thought, budget, room),)

    def read(self, prompt: EncodedPrompt, tokens: Tokens, since: Reading | None = None) -> Reading:
        """The answer's text, with a reasoning model's thoughts set apart.

        `since` is any earlier reading by this chat. The tokens that both begin with are not decoded again.
        """
        has_ended = bool(tokens) and tokens[-1] in self.end_tokens
        tokens = tokens[:-1] if has_ended else tokens
        since = since or Reading("")
        thought = Thought()
        if self._thoughts and prompt.may_think:
            thought = self._thoughts.read(tokens, prompt.in_thought, since.thought)
        if has_ended and not thought.has_begun:  # What looked like the start of a mark was the whole answer.
            thought = Thought()
        if thought.is_open:
            return Reading("", thought)
        start = thought.answer_start or 0
        anchor = tokens[max(0, start - ANCHOR) : start] or prompt.anchor
        answer = Decoded.of(self.tokenizer.decode, anchor, tokens[start:], since.answer)
        text = (thought.overhang + answer.text).lstrip() if start else prompt.prefill + answer.text
        return Reading(text, thought, answer)

    def before_header(self, thought: Tokens) -> Tokens:
        """A finished thought without the header of the answer's channel, since a call has a header of its own."""
        header = self.tokenizer.encode_marked(self._thoughts.marks.header) if self._thoughts else ()
        return thought[: -len(header)] if header and thought[-len(header) :] == header else thought

    @cached_property
    def _call_format(self) -> CallFormat | None:
        """The model's own way to call tools, if its template has one."""
        if self._template is None:
            return None
        has_channels = bool(self._thoughts and self._thoughts.marks.header)
        return CallFormat.learn(self._template, self._response_template, has_channels)

    def _open(self, conversation: Conversation, thinking: bool | None, variables: Variables | None) -> EncodedPrompt:
        worded, rendered, format = self._worded(conversation, thinking, variables)
        prompt = self._prompt(worded, rendered)
        if not (tools := conversation.tool_use.tools):
            return prompt
        openers = own_openers(tools) if format is OWN_FORMAT else format.openers(tools)
        marks = self._thoughts.marks if self._thoughts else None
        return prompt._replace(calls=CallFinder(self.tokenizer, format, openers, marks))

    def _worded(
        self, conversation: Conversation, thinking: bool | None, variables: Variables | None
    ) -> tuple[Conversation, str | None, CallFormat]:
        """The conversation and its rendering, with any tools in the template's words or else in ours."""
        if conversation.steps or conversation.tool_use.tools:
            if self._call_format:
                with suppress(InputError):  # Templates trip over schemas that their makers did not foresee.
                    return conversation, self._render(conversation, thinking, variables), self._call_format
            conversation = in_own_words(conversation)
        return conversation, self._render(conversation, thinking, variables), OWN_FORMAT

    def _prompt(self, conversation: Conversation, rendered: str | None) -> EncodedPrompt:
        tokens = self._encode(conversation, rendered)
        if len(tokens) >= self.context:
            raise InputError(f"The prompt has {len(tokens):,} tokens and the model reads {self.context:,}: shorten it.")
        anchor = tokens[-ANCHOR:]
        if prefill := conversation.prefill:
            is_trimmed = not self.tokenizer.decode(anchor)[-1:].isspace()
            return EncodedPrompt(tokens, prefill.rstrip() if is_trimmed else prefill, anchor)
        prompt = EncodedPrompt(tokens, anchor=anchor if rendered is None else ())
        if self._thoughts is None or self._thoughts.marks.is_over_after(rendered or ""):
            return prompt
        if self._thoughts.marks.is_open_after(rendered or ""):
            return prompt._replace(in_thought=True)
        return prompt._replace(thought_opener=self._thoughts.opening_tokens[0])

    def _render(self, conversation: Conversation, thinking: bool | None, variables: Variables | None) -> str | None:
        """The template's text, unless the model is to continue the conversation as plain text."""
        if self._template is None or conversation.raw:
            return None
        variables = {**thinking_switches(self._template.source, thinking), **(variables or {})}
        turns: list[Message | ToolStep] = conversation.turns(lambda message: message, self._as_template_takes)
        tools = conversation.tool_use.tools
        if conversation.prefill:
            turns.append(Message("assistant", conversation.prefill))
            return self._template.render(turns, variables, tools, continue_final_message=True)
        rendered = self._template.render(turns, variables, tools, add_generation_prompt=True)
        return self._thoughts.marks.skipped(rendered) if self._thoughts and thinking is False else rendered

    def _as_template_takes(self, step: ToolStep) -> list[ToolStep]:
        return [step] if self._call_format and self._call_format.shows_parallel_calls else step.one_by_one()

    def _encode(self, conversation: Conversation, rendered: str | None) -> Tokens:
        if rendered is not None:
            return self.tokenizer.encode_marked(rendered)
        text = conversation.transcript()
        prefill = conversation.prefill
        if any(message.role == "assistant" for message in conversation.messages):
            text += f"\n\nAssistant: {prefill}" if prefill else "\n\nAssistant:"
        elif prefill:
            text += f"\n\n{prefill}"
        return self.tokenizer.encode_plain(text)[0]
