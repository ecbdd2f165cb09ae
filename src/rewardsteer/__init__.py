"""Steer a language model with rewards while it decodes. Importing this package does not import torch."""

from rewardsteer.backends.remote.endpoint import Endpoint
from rewardsteer.batch.answer_file import BatchSummary, answer_file
from rewardsteer.batch.score_file import ScoreSummary, score_file
from rewardsteer.batch.stage import SteererStage
from rewardsteer.core.result import Candidate, Result, Score, Stats, TokenLogprob, Update
from rewardsteer.core.tools import ToolCall
from rewardsteer.errors import InputError, ModelError, RewardError, ServerError, SteerError, UnavailableError
from rewardsteer.evaluation.evaluate import evaluate
from rewardsteer.evaluation.report import Report
from rewardsteer.methods.adaptive import Adaptive
from rewardsteer.methods.base import Method
from rewardsteer.methods.beams import BestOfN, Replacement
from rewardsteer.methods.darwin.algorithm import Darwin
from rewardsteer.methods.deal.algorithm import ARGS, DeAL
from rewardsteer.methods.sample import Sample
from rewardsteer.methods.vote import Vote
from rewardsteer.rewards.base import Context, Function, Response, Reward
from rewardsteer.rewards.grounded import Grounded
from rewardsteer.rewards.judge import Judge
from rewardsteer.rewards.likelihood import Likelihood
from rewardsteer.rewards.model import RewardModel
from rewardsteer.rewards.requirements.bans import BannedWords
from rewardsteer.rewards.requirements.base import Constraint, Requirement
from rewardsteer.rewards.requirements.choice import Choice
from rewardsteer.rewards.requirements.grammar import Grammar
from rewardsteer.rewards.requirements.json_schema import JsonSchema
from rewardsteer.rewards.requirements.keywords import Keywords
from rewardsteer.rewards.requirements.limits import MaxChars, MaxSentences, MaxWords
from rewardsteer.rewards.requirements.patterns import BannedPattern, Regex
from rewardsteer.search.draft import Draft
from rewardsteer.search.search import Search
from rewardsteer.steerer import Steerer, limit_cache
from rewardsteer.training.report import TrainingReport
from rewardsteer.training.train import train_reward

__version__ = "0.2.0"

__all__ = [
    "ARGS",
    "Adaptive",
    "BannedPattern",
    "BannedWords",
    "BatchSummary",
    "BestOfN",
    "Candidate",
    "Choice",
    "Constraint",
    "Context",
    "Darwin",
    "DeAL",
    "Draft",
    "Endpoint",
    "Function",
    "Grammar",
    "Grounded",
    "InputError",
    "JsonSchema",
    "Judge",
    "Keywords",
    "Likelihood",
    "MaxChars",
    "MaxSentences",
    "MaxWords",
    "Method",
    "ModelError",
    "Regex",
    "Replacement",
    "Report",
    "Requirement",
    "Response",
    "Result",
    "Reward",
    "RewardError",
    "RewardModel",
    "Sample",
    "Score",
    "ScoreSummary",
    "Search",
    "ServerError",
    "Stats",
    "SteerError",
    "Steerer",
    "SteererStage",
    "TokenLogprob",
    "ToolCall",
    "TrainingReport",
    "UnavailableError",
    "Update",
    "Vote",
    "answer_file",
    "evaluate",
    "limit_cache",
    "score_file",
    "train_reward",
]
