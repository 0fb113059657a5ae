"""The README and the pages under docs/, for tests that run what they show."""

import re
import shlex
import subprocess

from tests.lab import REPOSITORY

PAGES = ["README.md", *(f"docs/{page.name}" for page in sorted(REPOSITORY.glob("docs/*.md")))]


def text(page):
    return (REPOSITORY / page).read_text()


def section(place):
    """`place` is a page, or as in a link one of its headings. That runs up to the next heading of any level."""
    page, _, anchor = place.partition("#")
    if not anchor:
        return text(page)
    sections, heading, is_code = {}, "", False
    for line in text(page).splitlines(keepends=True):
        is_code ^= line.startswith("```")
        if line.startswith("#") and not is_code:
            heading = anchor_of(line.lstrip("#").strip())
        sections[heading] = sections.get(heading, "") + line
    return sections[anchor]


def anchor_of(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def blocks(place, language):
    return re.findall(rf"^```{language}\n(.*?)^```", section(place), re.MULTILINE | re.DOTALL)


def block(place, language):
    [only] = blocks(place, language)
    return only


def commands(place, *start, namespace="agents", image="registry.example.com/callback-guard:1"):
    """Those that start with these words, less their first, for this namespace and image."""
    script = block(place, "sh").replace("registry.example.com/callback-guard:1", image)
    lines = (shlex.split(line, comments=True) for line in re.sub(r"(?<=[ .])agents", namespace, script).splitlines())
    return [words[1:] for words in lines if tuple(words[: len(start)]) == start]


def script(place, instead=None):
    """The one under that heading. `instead` gives the lab's value for each example value in it."""
    found = block(place, "sh")
    for example, ours in (instead or {}).items():
        assert example in found, f"{place} no longer has {example}"
        found = found.replace(example, str(ours))
    return found


def follow(place, instead=None, **options):
    """Runs it as its reader would, up to the first command that fails."""
    return subprocess.run(["bash", "-ec", script(place, instead)], capture_output=True, text=True, **options)
