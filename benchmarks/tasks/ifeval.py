"""IFEval as a task for `rewardsteer eval`, with the official checker from the lm-eval package.

pip install "lm-eval[ifeval]"
"""

from langdetect import DetectorFactory
from lm_eval.tasks.ifeval.utils import InputExample, test_instruction_following_strict

from rewardsteer import Function

DetectorFactory.seed = 0  # or its verdicts vary
RUN = 4  # words
MOST_REPEATED = 0.25  # of an answer's runs


def _verdicts(prompt, response, instruction_id_list, kwargs):
    example = InputExample(key=0, instruction_id_list=instruction_id_list, prompt=prompt, kwargs=kwargs)
    return test_instruction_following_strict(example, response).follow_instruction_list


def passes(prompt, response, instruction_id_list, kwargs):
    """The answer follows every instruction."""
    return all(_verdicts(prompt, response, instruction_id_list, kwargs))


def _share_followed(prompt, response, instruction_id_list, kwargs):
    verdicts = _verdicts(prompt, response, instruction_id_list, kwargs)
    return sum(verdicts) / len(verdicts)


followed = Function(_share_followed, bounds=(0, 1), name="followed")


def clean(prompt, response, instruction_id_list, kwargs, finish_reason):
    """The answer passes, ends by itself and does not loop. This test for loops is not the one that the search uses."""
    words = response.casefold().split()
    runs = [tuple(words[at : at + RUN]) for at in range(len(words) - RUN + 1)]
    loops = len(runs) - len(set(runs)) > MOST_REPEATED * len(runs)
    return finish_reason == "stop" and not loops and passes(prompt, response, instruction_id_list, kwargs)
