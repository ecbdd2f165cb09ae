"""Sentences, and where a text may end."""

import pytest

from rewardsteer.core.prose import count_sentences, ends_cleanly


@pytest.mark.parametrize(
    ("text", "count"),
    [("", 0), ("One. Two", 2), ("Dear Dr. Lee,\n\nThanks! 🎉", 1), ("Do this:\n1. Stop\n2. Go", 3), ("好。行。", 2)],
)
def test_sentences_are_counted(text, count):
    assert count_sentences(text) == count


@pytest.mark.parametrize(
    ("text", "is_clean"),
    [
        ('She said "go."', True),
        ('The screen is 27" wide.', True),
        ('She said "go.', False),
        ("It is (or was.", False),
        ("1. Open it.\n2. Click on it.", False),
        ("- Open it.\n\nThat is all.", True),
        ("```\nx = 1.", False),
        ("No ending", False),
    ],
)
def test_a_clean_ending_is_outside_lists_quotations_and_code(text, is_clean):
    assert ends_cleanly(text) == is_clean
