"""What is known of English words: which exist, and how they inflect. The dictionary is LemmInflect's."""

from functools import lru_cache

# The dictionary has nouns, verbs, adjectives and adverbs. These are the commonest of the other words, and of "be".
FUNCTION_WORDS = frozenset(
    """a about after all am an and any are as at be been but by can could did do does each for from had has have he her
    hers him his how i if in into is it its may me must my no nor not of off on one or our out over per shall she should
    so some than that the their them then there these they this those to too up upon us via was we were what when where
    which while who whom whose why will with would yet you your""".split()  # noqa: SIM905
)
CACHED_WORDS = 1 << 15


@lru_cache(CACHED_WORDS)
def is_known(word: str) -> bool:
    """Whether a word in lower case is an ordinary English one."""
    return word in FUNCTION_WORDS or bool(_lemmas(word))


@lru_cache(CACHED_WORDS)
def inflections(word: str, unsure: bool = True) -> tuple[str, ...]:
    """The other forms of a word, in lower case. One with a capital is a name, and is not inflected.

    `unsure` adds forms that count where they are found, but that may not exist: an unknown verb's, and a name's plural.
    """
    if not (word.isascii() and word.isalpha()):
        return ()
    if not word.islower():
        plural = f"{word.lower()}s"
        return (plural,) if unsure and not word.endswith("s") and not is_known(plural) else ()
    lemmas = _lemmas(word)
    if not lemmas:
        return tuple(sorted(form for form in _guessed_forms(word, unsure) - {word} if not is_known(form)))
    import lemminflect

    # A word with an entry of its own keeps to it, so that "left" does not bring "leave".
    tables = [lemminflect.getAllInflections(lemma) for lemma in ([word] if word in lemmas else lemmas)]
    return tuple(sorted({form.lower() for table in tables for forms in table.values() for form in forms} - {word}))


def _lemmas(word: str) -> set[str]:
    import lemminflect

    return {lemma for found in lemminflect.getAllLemmas(word).values() for lemma in found}


def _guessed_forms(word: str, as_verb: bool) -> set[str]:
    """The regular forms of a word that the dictionary lacks, which may itself be inflected, as "vaping" is."""
    if len(word) < 3 or word in FUNCTION_WORDS:
        return set()
    import lemminflect

    stems = _stems(word) if as_verb else [word]
    kinds = ("NOUN", "VERB") if as_verb else ("NOUN",)
    tables = [lemminflect.getAllInflectionsOOV(stem, kind) for stem in stems for kind in kinds]
    return {form for table in tables for forms in table.values() for form in forms}


def _stems(word: str) -> list[str]:
    for ending in ("ing", "ed"):
        if word.endswith(ending) and len(stem := word.removesuffix(ending)) >= 3:
            return [word, stem, stem[:-1] if stem[-1] == stem[-2] else f"{stem}e"]
    is_plural = len(word) > 4 and word.endswith("s") and not word.endswith(("ss", "us", "is"))
    return [word, word[:-1]] if is_plural else [word]
