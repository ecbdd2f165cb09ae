"""The requirement that an answer be JSON that meets a schema."""

import json
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from rewardsteer.backends.base import ServerFormat
from rewardsteer.core.conversation import Conversation, check_text
from rewardsteer.errors import InputError, summary
from rewardsteer.rewards.requirements.grammar import MAX_SOURCE, MAX_STATED, GrammarConstraint
from rewardsteer.rewards.requirements.structure.json_filter import JsonFilter
from rewardsteer.rewards.requirements.structure.json_outline import Outline
from rewardsteer.rewards.requirements.structure.json_syntax import json_syntax
from rewardsteer.rewards.requirements.structure.json_validation import check_schema, load_strictly, validates

if TYPE_CHECKING:
    from pydantic import BaseModel


class JsonSchema(GrammarConstraint):
    """The answer is JSON that meets `schema`: a JSON Schema as a dict, or a pydantic class.

    `result.parsed` is the value, or an instance of the class, whose own validators must pass too.
    """

    name = "json_schema"
    filter_type = JsonFilter

    def __init__(self, schema: "Mapping[str, Any] | type[BaseModel]") -> None:
        self.model = None if isinstance(schema, Mapping) else schema
        self._source = _as_json(schema)
        self.schema: dict[str, Any] = json.loads(self._source)
        try:
            check_schema(self.schema)
            self.syntax = json_syntax(self.schema)
            fields = Outline(self.schema).fields(self.schema)
        except RecursionError:
            raise InputError("The JSON schema is nested too deeply: flatten it.") from None
        self.server_instruction = _stated(f"Answer with JSON that follows this schema: {self._source}")
        self._instruction = fields and _stated(f"Answer in JSON with these fields: {fields}.")
        self.server_format = ServerFormat(self.schema, partial(json.dumps, ensure_ascii=False))

    def instruction(self, conversation: Conversation) -> str | None:
        return self._instruction or self.server_instruction

    def accepts(self, text: str) -> bool:
        try:
            value = load_strictly(text)
        except (ValueError, RecursionError):
            return False
        return validates(self._source, value) and self._model_accepts(text)

    def parse(self, text: str) -> Any:
        return self.model.model_validate_json(text) if self.model else load_strictly(text)

    def _model_accepts(self, text: str) -> bool:
        if self.model is None:
            return True
        from pydantic import ValidationError

        try:
            self.parse(text)
        except ValidationError:
            return False
        return True


def _stated(instruction: str) -> str:
    return instruction if len(instruction) <= MAX_STATED else "Answer in JSON."


def _as_json(schema: Any) -> str:
    if not isinstance(schema, Mapping) and not (isinstance(schema, type) and hasattr(schema, "model_json_schema")):
        raise InputError(f"JsonSchema takes a dict or a pydantic class, not {type(schema).__name__}.")
    try:
        described = dict(schema) if isinstance(schema, Mapping) else schema.model_json_schema()
        source = json.dumps(described, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The schema cannot be written as JSON: {summary(error)}") from None
    if len(check_text("The JSON schema", source)) > MAX_SOURCE:
        raise InputError(f"The JSON schema has more than {MAX_SOURCE:,} characters: shorten it.")
    return source
