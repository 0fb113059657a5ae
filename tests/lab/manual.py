"""The README and the pages under docs/, for tests that run what they show."""

import re
import shlex

from tests.lab import REPOSITORY

PAGES = ["README.md", *(f"docs/{page.name}" for page in sorted(REPOSITORY.glob("docs/*.md")))]


def text(page):
    return (REPOSITORY / page).read_text()


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text(page), re.MULTILINE | re.DOTALL)


def readme_commands(*start, namespace, image):
    """Those that start with these words, less their first, for this namespace and image."""
    text = "".join(blocks("README.md", "sh")).replace("registry.example.com/callback-guard:1", image)
    lines = (shlex.split(line, comments=True) for line in text.replace(" agents", f" {namespace}").splitlines())
    return [words[1:] for words in lines if tuple(words[: len(start)]) == start]
