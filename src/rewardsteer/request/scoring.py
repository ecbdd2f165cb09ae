"""Scores whole responses against rewards and requirements, outside a search."""

from collections.abc import Mapping, Sequence
from typing import Any

from rewardsteer.backends.base import Policy
from rewardsteer.core.conversation import Conversation
from rewardsteer.core.lease import CacheLease
from rewardsteer.core.result import Score
from rewardsteer.errors import InputError
from rewardsteer.rewards.base import Context, Response, WeightedSum, whole_answers
from rewardsteer.rewards.requirements.requirement_set import Requirements


async def score_responses(
    conversation: Conversation,
    responses: Sequence[str],
    reward: WeightedSum | None,
    requirements: Requirements | None = None,
    policy: Policy | None = None,
    high_is_bad: bool = False,
    columns: Mapping[str, Any] | None = None,
) -> list[Score]:
    """A score for each response, which follows the conversation's given start if it has one.

    `policy` serves the rewards that ask it. With `high_is_bad`, a long text reports its highest window.
    """
    if reward is None and not requirements:
        raise InputError("There is nothing to score with: give a reward or a requirement.")
    texts = [response.text for response in whole_answers(conversation, responses)]
    requirements = requirements or Requirements()
    with CacheLease() as lease:
        context = Context(conversation, lease, policy, high_is_bad=high_is_bad, columns=columns or {})
        check_scorers(reward, requirements, context)
        return await score_texts(texts, reward, requirements, context)


def check_scorers(reward: WeightedSum | None, requirements: Requirements, context: Context) -> None:
    """Raise an `InputError` now if the reward or a requirement could not score this request's answers."""
    for scorer in (*([reward] if reward else []), *requirements.items):
        scorer.check_request(context)


async def score_texts(
    texts: Sequence[str], reward: WeightedSum | None, requirements: Requirements, context: Context
) -> list[Score]:
    """A score for each whole answer. Whatever `context` has scored before is not scored again."""
    responses = [Response(text) for text in texts]
    explained: Sequence[tuple[float | None, dict[str, float]]]
    explained = await reward.explain(responses, context) if reward else [(None, {}) for _ in texts]
    await requirements.shortfalls(responses, context)  # in one batch; `unmet` then finds them known
    unmet = [await requirements.unmet(text, context) for text in texts]
    return [
        Score(total, parts, not missed, missed, list(context.notes))
        for (total, parts), missed in zip(explained, unmet, strict=True)
    ]
