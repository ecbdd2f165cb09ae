"""Reading through JSON's escapes."""

import json
import random

from rewardsteer.core.escapes import spellings


def test_escapes_are_read_as_a_json_parser_reads_them_and_traced_back():
    rng = random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices('au0é😀"\\\n/', k=rng.randrange(12)))
        written = json.dumps(text)[1:-1]
        read = spellings(written)[-1]
        assert (spellings(written)[0].text, read.text) == (written, text)
        assert all(json.loads(f'"{written[: read.origin(at)]}"') == text[:at] for at in range(len(text) + 1))


def test_half_a_pair_and_an_unfinished_escape_stay_as_they_are():
    assert [each.text for each in spellings(r"\ud83d \u00e")] == [r"\ud83d \u00e"]
