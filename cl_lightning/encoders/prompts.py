"""From class names as people give them to folders, to the words that go into prompts."""

import re
from collections import Counter
from collections.abc import Sequence

WORD = r"(?=[^\W\d_])"
# 001.apple, 01 apple, 1) apple, 1 - apple, (1) apple, class_1_apple, n02085620-Chihuahua and apple_001
PREFIXES = (
    rf"0\d+[\s._-]*{WORD}",
    r"0\d\d+[._](?=\w)",
    rf"(\(?\d+\s*[.)][\s_-]*|\d+ - ){WORD}",
    rf"(n\d{{8}}|[Cc]lass[\s_-]?\d+)[\s._-]+{WORD}",
)
NUMBERING = rf"^({'|'.join(PREFIXES)})|(?<=[^\W\d_])[\s._-]+0\d+$"
BARE_NUMBER = rf"^\d+([\s_-]+{WORD}|(?=[^\W\d_]{{3}}))"  # which may be part of a name, as in "7 Up"
LONG_LIST = 10
CAMEL_CASE = r"(?<=[a-z]{2})(?=[A-Z][a-z])|(?<=[A-Z]{2})(?=[A-Z][a-z]{2})"  # but not iPod or McIntosh


def as_written(name: str) -> str:
    return name.replace("_", " ")


def _is_numbered(names: Sequence[str]) -> bool:
    """Whether all start with a number that could be their place in a list, of which a task may have any part."""
    numbers = [int(match[0]) for name in names if (match := re.match(r"\d{1,6}", name))]
    return len(numbers) == len(names) > 1 and (len(names) >= LONG_LIST or max(numbers) <= 2 * len(names))


def _tidied(name: str, is_list_numbered: bool) -> str:
    words = re.sub(NUMBERING, "", name)
    if is_list_numbered and words == name:
        words = re.sub(BARE_NUMBER, "", name)
    return as_written(re.sub(CAMEL_CASE, " ", words)) if words else name


def prompt_names(classes: Sequence[str], task_sizes: Sequence[int]) -> list[str]:
    """Drop the names' numbering and split their CamelCase, except where that would make two names the same.

    A name depends on those of its own and earlier tasks alone.

    >>> prompt_names(["001.apple", "GoldenRetriever", "SKU-001", "SKU-002", "7 Up"], [5])
    ['apple', 'Golden Retriever', 'SKU-001', 'SKU-002', '7 Up']
    """
    names: list[str] = []
    taken: set[str] = set()
    for size in task_sizes:
        new = classes[len(names) : len(names) + size]
        is_list_numbered = _is_numbered(classes[: len(names) + size])
        tidied = [_tidied(name, is_list_numbered) for name in new]
        uses = Counter(words.casefold() for words in tidied)
        for name, words in zip(new, tidied, strict=True):
            is_distinct = uses[words.casefold()] == 1 and words.casefold() not in taken
            names.append(words if is_distinct else as_written(name))
        taken |= {*uses, *(words.casefold() for words in names[len(names) - size :])}
    return names
