"""The manual's pages, and the examples in them."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def examples(page):
    """In order: each Python block and each shell command, with its language."""
    for language, text in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S):
        if language != "sh":
            yield language, text
            continue
        for line in text.replace("\\\n", " ").splitlines():
            if shlex.split(line, comments=True):
                yield language, line


def split_command(line):
    """The variables that a command sets, and its words."""
    words, variables = shlex.split(line, comments=True), {}
    while found := re.fullmatch(r"(\w+)=(.*)", words[0]):
        variables[found[1]], words = found[2], words[1:]
    return variables, words
