"""A policy's side of a conversation: the tokens that open its answer, and the text of the tokens that follow."""

from typing import TYPE_CHECKING, NamedTuple

from rewardsteer.core.conversation import Conversation, Message
from rewardsteer.core.tokens import Tokens
from rewardsteer.errors import InputError
from rewardsteer.tokenization.template import Template, template_of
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


class Reading(NamedTuple):
    text: str
    thoughts: str = ""
    in_thought: bool = False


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
        self._template = Template(pretrained, source, self.tokenizer) if source else None
        self._think, self._end_think = self.tokenizer.token_id("<think>"), self.tokenizer.token_id("</think>")

    @property
    def has_template(self) -> bool:
        return self._template is not None

    def open(self, conversation: Conversation, thinking: bool | None = None) -> EncodedPrompt:
        prefill = conversation.prefill
        tokens = self.encode(conversation, thinking)
        if len(tokens) >= self.context:
            raise InputError(f"The prompt has {len(tokens):,} tokens and the model reads {self.context:,}: shorten it.")
        if prefill and not self.tokenizer.decode(tokens[-ANCHOR:])[-1:].isspace():
            prefill = prefill.rstrip()  # as the template did
        return EncodedPrompt(
            tokens,
            prefill,
            tokens[-ANCHOR:] if prefill or conversation.raw or not self._template else (),
            self._opens_thought(tokens),
        )

    def encode(self, conversation: Conversation, thinking: bool | None) -> Tokens:
        tokens = self._encode(conversation, {} if thinking is None else {"enable_thinking": thinking})
        if thinking is False and self._opens_thought(tokens):  # The template always opens one, so close it.
            return (*tokens, *self.tokenizer.encode_marked("\n</think>\n\n"))
        return tokens

    def read(self, prompt: EncodedPrompt, tokens: Tokens) -> Reading:
        """The answer's text, with a reasoning model's thoughts set apart."""
        if tokens and tokens[-1] in self.end_tokens:
            tokens = tokens[:-1]
        start = self._thought_start(prompt, tokens)
        if start is None:
            text = self.tokenizer.decode(prompt.anchor + tokens)[len(self.tokenizer.decode(prompt.anchor)) :]
            return Reading(prompt.prefill + text)
        end = tokens.index(self._end_think) if self._end_think in tokens else len(tokens)
        thoughts, answer = self.tokenizer.decode(tokens[start:end]), self.tokenizer.decode(tokens[end + 1 :])
        return Reading(answer.lstrip(), thoughts.strip(), in_thought=end == len(tokens))

    def _encode(self, conversation: Conversation, options: dict[str, bool]) -> Tokens:
        messages, prefill = conversation.messages, conversation.prefill
        template = None if conversation.raw else self._template
        if template and prefill:
            messages = (*messages, Message("assistant", prefill))
            return template.encode(messages, continue_final_message=True, **options)
        if template:
            return template.encode(messages, add_generation_prompt=True, **options)
        text = conversation.transcript()
        if any(message.role == "assistant" for message in messages):
            text += f"\n\nAssistant: {prefill}" if prefill else "\n\nAssistant:"
        elif prefill:
            text += f"\n\n{prefill}"
        return self.tokenizer.encode_plain(text)[0]

    def _opens_thought(self, tokens: Tokens) -> bool:
        return self._think in tokens[-ANCHOR:] and self._end_think not in tokens[-ANCHOR:]

    def _thought_start(self, prompt: EncodedPrompt, tokens: Tokens) -> int | None:
        if prompt.in_thought:
            return 0
        if prompt.prefill or self._think not in tokens:
            return None
        start = tokens.index(self._think)
        return None if self.tokenizer.decode(tokens[:start]).strip() else start + 1
