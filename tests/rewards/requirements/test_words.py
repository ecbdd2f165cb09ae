"""What counts as a banned word, and what as a keyword."""

import pickle
import random

import pytest

from rewardsteer import BannedWords, InputError, Keywords
from rewardsteer.core.conversation import Conversation, Message
from rewardsteer.rewards.base import Response
from rewardsteer.rewards.requirements import disguises, letters, phrases
from rewardsteer.tokenization.tokenizer import Tokenizer


def cases(table):
    return [(phrase, text) for phrase, texts in table.items() for text in texts]


# A reader finds the phrase in each of these, so it meets a keyword and breaks a ban.
PLAINLY_THERE = {
    "cat": ["A CAT.", "the cat's bowl", "_cats_", "a cat-like grin", "\uff43\uff41\uff54"],
    "game changer": ["a game-changer", "Game\u2011changers!", "game\u00a0changer", "game\nchanger"],
    "game-changer": ["a game changer", "gamechangers"],
    "ice cream": ["**ice** cream", "ice *cream*", "`ice` `creams`", "iced cream"],
    "Acme": ["Acme™ Notes", "Acme®", "ACME's", "(Acme)"],
    "Acme™": ["Acme is", "Acme™"],
    "GPT-4": ["GPT\u20114", "GPT\u20134.", "gpt 4", "GPT4"],
    "Pokemon": ["Pokémon", "POKE\u0301MON"],
    "café": ["CAFE\u0301"],
    "warning": ["⚠️warning", "⚠️Warning⚠️", "🙂warnings"],
    "vape": ["vaping", "vaped", "Vapes"],
    "vaping": ["vape", "vapes"],
    "e-mail": ["e-mails", "e-mailed", "emails"],
    "passer-by": ["passers-by"],
    "T-shirt": ["t-shirts"],
    "GPU": ["two GPUs", "新しいGPUです"],
    "throw": ["She threw it"],
    "pick up": ["He picked\nup speed"],
    "don't": ["I don\u2019t"],
    "secret": ["sec\u200bret", "se\u00adcret"],
    "straße": ["STRASSE"],
    "C++": ["I like c++.", "C++17"],
    ".NET": ["on .NET 8"],
    "20% off": ["**20%** OFF"],
    "St. Louis": ["in St. Louis"],
    "3.14": ["about 3.14."],
    "\u2014": ["wait\u2014what"],
    "'": ["the cat's bowl"],
    "❤️": ["I ❤ it", "a❤️b"],
    "猫": ["我的猫很好"],
    "コーヒー": ["熱いコーヒーです"],
    "แมว": ["ฉันรักแมวมาก"],
    "แม่": ["รักแม่มาก"],
    "고양이": ["고양이가 있다"],
    "किताब": ["यह किताब है"],
    "Журнал": ["это ЖУРНАЛ"],
}
# These break a ban, but nobody would accept them for a keyword.
DISGUISED = {
    "Paris": [
        *("city ofParis", "ParisIs", "ofparis", "Parisis", "Paris2024", "Par is", "P.aris", "P a r i s", "P-A-R-I-S"),
        *("P. a. r. i. s.", "Pa**ris**", "Pariss", "Paaaris", "P4ris", "P@ris", "Par1s", "Par!s", "Pari's"),
        *("\u0420\u0430ris", "\u03a1\u0391RIS", "ᴘᴀʀis", "🅿️aris", "<b>P</b>aris"),
    ],
    "secret": ["sec ret", "top_secretKey", '"a\\nsecret"', "$ecret", "s3cr3t"],
    "ice cream": ["icecream", "IceCream", "ice, cream", "ice 🍦 cream", "<b>ice</b>&nbsp;cream", "ice/cream"],
    "gamechanger": ["game-changer", "a game changer"],
    "café": ["cafe"],
    "Lodz": ["Łódź2"],
    "McDonald's": ["McDonalds"],
    "GPT-4": ["GPT-4o", "GPT-4.5"],
    "555-1234": ["5551234", "555.1234"],
    "Yahoo!": ["Yahoo"],
    "中国": ["中*国"],
}
NOT_THERE = {
    "cat": ["category, bobcat, cat5", "CATEGORY", "Cate", "caté"],
    "Teams": ["our team", "teamed up"],
    "Acme Notes": ["Acme noted", "Acme note"],
    "Apple": ["apples"],
    "Paris": ["Parisian", "comparison", "the par is 72", "parish"],
    "left": ["to leave"],
    "us": ["uses"],
    "pick up": ["pick it up"],
    "ice cream": ["I like ice. Cream is better.", "nice cream"],
    "penis": ["the pen is red"],
    "USA": ["give us a hand"],
    "LinkedIn": ["as linked in the text"],
    "hell": ["he'll go", "hello", "shell"],
    "we'll": ["well"],
    "shit": ["the cat's hit", "5 hit"],
    "lose": ["loose"],
    "sand": ["the 1990s and"],
    "accessible": ["inaccessible"],
    "carpet": ["a car, pet food"],
    "taxi": ["Tax!"],
    "ass": ["Galaxy A55", "455", "assess"],
    "AI": ["A1", "said"],
    "he": ["\u043d\u0435"],
    "C++": ["C", "C+"],
    ".NET": ["net", "Done. Net income"],
    "20% off": ["120% off", "20 off"],
    "GPT-4": ["GPT-40"],
    "15": ["1.5", "1 5", "150"],
    "1.5": ["15"],
    "\u2014": ["a - b"],
    "中国": ["其中\uff0c国家"],
    "시발": ["다시 발견"],
    "ป่า": ["ป้า", "ปา"],
    "कल": ["काल", "कला"],
    "かき": ["がき", "かぎ"],
}


def is_banned(ban, text):
    return ban.measure(Response(text)) < 1


@pytest.mark.parametrize(
    ("table", "as_keyword", "as_ban"),
    [(PLAINLY_THERE, True, True), (DISGUISED, False, True), (NOT_THERE, False, False)],
)
def test_a_ban_errs_toward_catching_and_a_keyword_must_be_plainly_there(table, as_keyword, as_ban):
    assert [case for case in cases(table) if (not Keywords(case[:1]).missing(case[1])) != as_keyword] == []
    assert [case for case in cases(table) if is_banned(BannedWords(case[:1]), case[1]) != as_ban] == []


@pytest.mark.parametrize(("keyword", "text"), [("won", "I won't"), ("5", "3.5 or 5,000"), ("C", "C++"), ("1-2", "12")])
def test_a_keyword_is_not_a_part_of_something_else(keyword, text):
    assert Keywords([keyword]).missing(text)


def test_exact_means_these_characters_as_whole_words():
    ban, keywords = BannedWords(["US", "ice cream", "Paris"], exact=True), Keywords(["US", "us"], exact=True)
    assert not is_banned(ban, "Tell us of USB, Ice cream, ice-cream, ice creams, PARIS and Parisians.")
    assert [ban.first_breach(Response(text)) for text in ("the US.", "an ice cream", "ofParis")] == [4, 3, 2]
    assert [phrase.text for phrase in keywords.missing("US and Us, plus")] == ["us"]


def test_inflections_can_be_turned_off_and_disguises_still_count():
    ban = BannedWords(["run"], inflections=False)
    assert [is_banned(ban, text) for text in ("ran", "runs", "R-U-N")] == [False, False, True]


def test_the_first_breach_is_an_offset_into_the_text_as_written():
    ban, text = BannedWords(["Paris", "ice cream"]), "Straße ﬁ 🙂 " * 40 + "**ice** cream ofParis"
    assert ban.first_breach(Response(text)) == text.index("ice")
    assert ban.uses(Response(text)) == 2
    assert [ban.first_breach(Response(text, False)) for text in ("in Paris", "in Paris,", "in Parisian ")] == [
        None,
        3,
        None,
    ]


def test_blocks_change_nothing_and_a_certain_breach_stays(monkeypatch):
    rng, everything = random.Random(0), cases(PLAINLY_THERE) + cases(DISGUISED) + cases(NOT_THERE)
    filler = ["and so on ", "x" * 70 + " ", " " * 150, "。", ". ", "\n"]
    for _ in range(60):
        chosen = rng.sample(everything, 6)
        words = [phrase for phrase, _ in chosen]
        text = "".join("".join(rng.choices(filler, k=rng.randrange(4))) + " " + each for _, each in chosen)

        def findings(words=words, text=text):
            bans = [BannedWords(words, exact=exact) for exact in (False, True)]
            found = [(ban.first_breach(Response(text)), ban.uses(Response(text))) for ban in bans]
            return found, Keywords(words).failure(text)

        in_blocks, ban = findings(), BannedWords(words)
        assert is_banned(ban, text) or not any(ban.rules_out(text[:end]) for end in range(len(text)))
        with monkeypatch.context() as patch:
            for module in (disguises, phrases):
                patch.setattr(module, "blocks", lambda whole: [whole])
            assert findings() == in_blocks
        assert "".join(letters.blocks(text)) == text


def test_any_phrase_at_all_is_found_where_it_stands_as_given():
    rng = random.Random(0)
    alphabets = [range(32, 127), range(0xA0, 0x3400), range(0xFB00, 0x10000), range(0x1F100, 0x1F700)]
    alphabets += [[*map(ord, "aIsS td'-.1 0")], [*map(ord, "猫かき시แม่\u0301\ufe0f\u200d\u2019™")]]
    for _ in range(300):
        chosen = rng.sample(alphabets, 2)
        phrase = "".join(chr(rng.choice(rng.choice(chosen))) for _ in range(rng.randint(1, 6)))
        for exact in (False, True) if letters.skeleton(phrase).strip() else ():
            assert is_banned(BannedWords([phrase], exact=exact), f"so {phrase} so"), ascii(phrase)
            assert not Keywords([phrase], exact=exact).missing(f"so {phrase} so"), ascii(phrase)


def test_a_misspelling_is_near_a_banned_word_and_no_word_itself():
    ban = BannedWords(["Paris", "cat"])
    assert all(map(ban.is_misspelling, ["Pariz", "P*ris", "Pari,", "Parris", "Parys"]))
    assert not any(map(ban.is_misspelling, ["parish", "parks", "Maris", "Lyon", "caz", "", "..."]))


def test_only_tokens_that_are_a_whole_banned_word_are_forbidden(smol_tokenizer):
    tokenizer = Tokenizer(smol_tokenizer)
    loose, exact = (BannedWords(["cat", "ice cream"], exact=each).forbidden_tokens(tokenizer) for each in (False, True))
    assert {" cat", " cats", " Cat"} <= {tokenizer.decode((token,)) for token in loose}
    assert {tokenizer.decode((token,)).lower() for token in loose} == {" cat", " cats"}
    assert [tokenizer.decode((token,)) for token in exact] == [" cat"]


@pytest.mark.parametrize("kind", [BannedWords, Keywords])
def test_they_pickle_after_use(kind):
    original = kind(["Cat", "run"], inflections=False)
    scores = original.score("Hi", ["cat ran", "dog"])
    assert pickle.loads(pickle.dumps(original)).score("Hi", ["cat ran", "dog"]) == scores


def test_the_policy_is_asked_for_the_keywords_that_a_given_start_lacks():
    keywords = Keywords(["a", "b", "c"])
    starts = [Conversation((Message("user", "Hi"),), prefill) for prefill in ("", "a b", "c b a")]
    assert [keywords.instruction(start) for start in starts] == [
        'Use the words "a", "b" and "c" naturally.',
        'Use the word "c" naturally.',
        None,
    ]
    assert [keywords.rephrased_instruction(start) for start in starts[::2]] == ["Include these details: a; b; c.", None]


def test_limits_and_mistakes():
    assert len(Keywords([f"word{number}" for number in range(500)]).missing("word7")) == 499
    for words, message in (([str(n) for n in range(501)], "at most 500"), (["\u200b"], "none may be empty")):
        with pytest.raises(InputError, match=message):
            Keywords(words)
    with pytest.raises(InputError, match="True or False"):
        BannedWords(["a"], exact="no")


def test_a_ban_reads_through_json_escapes():
    assert BannedWords(["Pokemon"]).first_breach(Response(r'{"a": "\n Pok\u00e9mon"}')) == 10
