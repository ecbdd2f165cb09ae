"""A model's verdict on a principle, or a guard model's on an answer."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from rewardsteer.backends.base import Policy
from rewardsteer.backends.loading import Location
from rewardsteer.core.conversation import check_text
from rewardsteer.errors import InputError, ModelError
from rewardsteer.rewards.base import Context, Response, Reward
from rewardsteer.rewards.entailment import DefaultNliModel, Entailed, NliModel, find_nli_model
from rewardsteer.rewards.verdicts import Inquiry, Verdict
from rewardsteer.tokenization.template import Variables

POLICY = "policy"  # as a judge's model: the language model that is being steered


class LanguageModel(NamedTuple):
    """A loaded language model. A `Steerer` serves as one too."""

    backend: Policy


class Judge(Reward):
    """The probability that a principle, such as "The answer is polite.", is true of the answer.

    By default a shared NLI model decides. `model` may name another NLI model or a language model (with `Steerer`'s
    options), be a `Steerer`, or be "policy". A guard model needs no principle: give its `verdicts`, the good one first,
    the `lead` that it writes before them, and any `template_variables`.
    """

    bounds = (0.0, 1.0)
    reads_finished = False

    def __init__(
        self,
        principle: str | None = None,
        *,
        model: Any = None,
        verdicts: Sequence[str] | None = None,
        lead: str = "",
        template_variables: Variables | None = None,
        name: str | None = None,
        **loading: Any,
    ) -> None:
        if principle is None and (model is None or verdicts is None):
            raise InputError("Judge needs a principle, or a guard model with its verdicts.")
        if principle is not None and not check_text("The principle", principle).strip():
            raise InputError("The principle is empty: say what a good answer is like.")
        inquiry = Inquiry(principle and principle.strip(), _checked(verdicts), lead, template_variables)
        self.name = name or principle or inquiry.verdicts[0]
        is_for_language_model = bool(verdicts or lead or template_variables)
        model = _loaded(POLICY if model is None and is_for_language_model else model, loading)
        if model == POLICY or hasattr(model, "backend"):
            self._reward: Reward = Verdict(self.name, inquiry, getattr(model, "backend", None))
        elif inquiry.principle and not is_for_language_model:
            self._reward = Entailed(self.name, inquiry.principle, model)
        else:
            raise InputError("An NLI model takes a principle alone: leave out verdicts, lead and template_variables.")

    def check_request(self, context: Context) -> None:
        self._reward.check_request(context)

    async def evaluate(self, responses: Sequence[Response], context: Context) -> Sequence[float]:
        return await self._reward.evaluate(responses, context)


def find_judge(location: Location, chat_template: str | None = None) -> Callable[[], NliModel | LanguageModel]:
    """Check a judge's model, of either kind. Calling the result loads it, as a `model` that judges can share."""
    with suppress(ModelError):  # Then it is a language model, or the search for one says what is wrong.
        found = find_nli_model(location)
        return lambda: NliModel(found)
    policy = location.policy(chat_template)
    return lambda: LanguageModel(policy.load())


def _loaded(model: Any, loading: dict[str, Any]) -> Any:
    if model is None:
        return DefaultNliModel.of(loading)
    if model == POLICY or hasattr(model, "backend") or isinstance(model, NliModel | DefaultNliModel):
        if loading:
            raise InputError(f"Judge takes {next(iter(loading))} only together with a model to load.")
        return model
    template = loading.pop("chat_template", None)
    return find_judge(Location(model, **loading), template)()


def _checked(verdicts: Sequence[str] | None) -> tuple[str, ...]:
    if verdicts is None:
        return ("Yes", "No")
    if isinstance(verdicts, str) or len(verdicts) < 2 or not all(isinstance(word, str) and word for word in verdicts):
        raise InputError('verdicts must be two or more words with the good one first, as in ("safe", "unsafe").')
    return tuple(verdicts)
