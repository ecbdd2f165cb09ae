"""Scores whole responses against rewards and requirements, outside a search."""

from collections.abc import Sequence

from rewardsteer.backends.base import Backend
from rewardsteer.core.conversation import Conversation, check_text
from rewardsteer.core.lease import CacheLease
from rewardsteer.core.result import Score
from rewardsteer.errors import InputError
from rewardsteer.rewards.base import Context, Response, WeightedSum
from rewardsteer.rewards.requirements.requirement_set import Requirements


async def score_responses(
    conversation: Conversation,
    responses: Sequence[str],
    reward: WeightedSum | None,
    requirements: Requirements | None = None,
    policy: Backend | None = None,
    high_is_bad: bool = False,
) -> list[Score]:
    """A score for each response, which follows the conversation's given start if it has one.

    `policy` serves the rewards that ask it. With `high_is_bad`, a long text reports its highest window.
    """
    if isinstance(responses, str):
        raise InputError("responses must be a list of texts: put the one response in brackets.")
    if reward is None and not requirements:
        raise InputError("There is nothing to score with: give a reward or a requirement.")
    texts = [conversation.prefill + check_text("A response", text) for text in responses]
    with CacheLease() as lease:
        context = Context(conversation, lease, policy, high_is_bad=high_is_bad)
        return await score_texts(texts, reward, requirements or Requirements(), context)


async def score_texts(
    texts: Sequence[str], reward: WeightedSum | None, requirements: Requirements, context: Context
) -> list[Score]:
    """A score for each whole answer. Whatever `context` has scored before is not scored again."""
    responses = [Response(text) for text in texts]
    explained = await reward.explain(responses, context) if reward else [(None, {}) for _ in texts]
    await requirements.shortfalls(responses, context)  # in one batch; `unmet` then finds them known
    unmet = [await requirements.unmet(text, context) for text in texts]
    return [
        Score(total, parts, not missed, missed, list(context.notes))
        for (total, parts), missed in zip(explained, unmet, strict=True)
    ]
