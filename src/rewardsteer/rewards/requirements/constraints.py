from rewardsteer.rewards.requirements.bans import BannedWords
from rewardsteer.rewards.requirements.base import Constraint
from rewardsteer.rewards.requirements.keywords import Keywords
from rewardsteer.rewards.requirements.limits import MaxWords
from rewardsteer.rewards.requirements.patterns import Regex

__all__ = ["BannedWords", "Constraint", "Keywords", "MaxWords", "Regex"]
