"""How a word or a letter may be spelled. Needs no tokenizer."""


def letter_spellings(letter: str) -> tuple[str, ...]:
    """The case is kept: "a" and "i" are words."""
    return letter, f" {letter}", f"[{letter}", f"{letter}]"


def word_spellings(word: str) -> tuple[str, ...]:
    if len(word) == 1 and word.isupper():
        return letter_spellings(word)
    cases = (word, word.lower(), word.capitalize(), word.upper())
    return tuple(space + case for case in cases for space in ("", " "))
