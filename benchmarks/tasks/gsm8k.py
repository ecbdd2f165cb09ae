"""GSM8K as a task for `rewardsteer eval`. Its column `answer` ends with "#### " and the result."""

from rewardsteer.methods.vote import last_number


def correct(prompt, response, answer):
    """The last number in the response is the result."""
    return last_number(response) == last_number(answer)
