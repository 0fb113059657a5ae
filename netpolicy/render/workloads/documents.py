"""A stream of other people's manifests, in YAML or JSON, of which some are to be changed.

Kubernetes types a bare scalar by rules of its own: 0o644 and 1e3 are numbers, y is true, and 12:30 is text. PyYAML's
rules differ, so it is used for the syntax alone. A bare scalar that might be a number stays as it was spelled, and text
that might be taken for anything else is written in quotes.

Invariant: a document whose value is not changed keeps its text.
"""

import json
import re
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any

import yaml

from netpolicy.core.errors import GuardError

MAX_DEPTH = 100
MAX_ALIASED_CHARACTERS = 4 * 1024 * 1024

_SEPARATOR = re.compile(r"^(---[ \t]*(?:#.*|\r)?(?:\n|\Z)|---[ \t])", re.MULTILINE)
_OPENING_COMMENTS = re.compile(r"\ufeff?(?:[ \t]*(?:#.*|\r)?\n)*")
_WORDS: dict[str, bool | None] = {
    spelling: value
    for value, words in ((True, "y yes true on"), (False, "n no false off"), (None, "~ null "))
    for word in words.split(" ")
    for spelling in (word, word.title(), word.upper())
}
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_NUMBER_OR_DATE = re.compile(r"[-+]?[0-9][\w.:+ -]*|[-+]?\.\w[\w.+-]*|[-+]_[\w.+-]*", re.ASCII)
_TAG = "tag:yaml.org,2002:"
_BARE = "bare"


class ManifestError(GuardError):
    """The manifests cannot be read, or cannot be guarded."""


class _Spelled(str):
    """A scalar that is written back as it came, for Kubernetes to type."""

    tag = _BARE


def read_documents(raw: bytes) -> list[Any]:
    return [value for text, line in _pieces(raw) for value in _read(text, line)[0]]


def edit_documents(raw: bytes, edit: Callable[[Any], None]) -> str:
    """`edit` changes a document in place. One that it changes keeps the comments above it, and loses the others."""
    written = ""
    for text, line in _pieces(raw):
        values, is_json = _read(text, line)
        edited = deepcopy(values)
        for value in edited:
            edit(value)
        if edited != values:
            start = "\n" if written.endswith((" ", "\t")) else ""  # it began on the separator's line
            body = "".join(json.dumps(value, indent=2) + "\n" if is_json else write_document(value) for value in edited)
            text = start + _opening_comments(text) + (body.replace("\n", "\r\n") if "\r\n" in text else body)
        written += text
    return written


def write_document(value: object) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=-1)


def _pieces(raw: bytes) -> Iterator[tuple[str, int]]:
    """The documents and the separators between them, each with the number of lines before it."""
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        raise ManifestError(f"byte {error.start:,} is not UTF-8 text") from None
    line = 0
    for piece in _SEPARATOR.split(text):
        yield piece, line
        line += piece.count("\n")


def _opening_comments(text: str) -> str:
    return found[0] if (found := _OPENING_COMMENTS.match(text)) else ""


def _read(text: str, line: int) -> tuple[list[Any], bool]:
    """Also tells whether it was JSON."""
    if objects := _json_objects(text.removeprefix(_opening_comments(text))):
        return objects, True
    try:
        # kubectl ends the last line too, and a block scalar keeps that newline.
        return _YamlReader(text.removesuffix("\n") + "\n").documents(), False
    except yaml.MarkedYAMLError as error:
        row, column = (mark.line, mark.column) if (mark := error.problem_mark) else (0, 0)
        culprit = "".join(text.splitlines()[row : row + 1])[column : column + 1]  # no more, since it may be a Secret
        problem = f"{error.problem}, at {culprit!r} in column {column + 1}" if culprit else error.problem
        raise ManifestError(f"line {line + row + 1} is not YAML or JSON: {problem}") from None
    except yaml.reader.ReaderError as error:
        line += text.encode()[: error.position].count(b"\n")
        raise ManifestError(f"line {line + 1} is not YAML or JSON: {error.reason}") from None


def _json_objects(text: str) -> list[Any]:
    """One after another, as kubectl takes them. None if it is anything else."""
    objects = []
    while (text := text.lstrip()).startswith("{"):
        try:
            value, end = json.JSONDecoder().raw_decode(text)
        except (ValueError, RecursionError):
            break
        objects.append(value)
        text = text[end:]
    return [] if text else objects


class _YamlReader:
    """Writes aliases out. As in Kubernetes, an anchor may be defined again, and of two equal keys the last counts."""

    def __init__(self, text: str) -> None:
        self._events = yaml.parse(text, Loader=yaml.CBaseLoader)
        self._anchors: dict[str, Any] = {}
        self._aliased = 0

    def documents(self) -> list[Any]:
        starts = (event for event in self._events if isinstance(event, yaml.DocumentStartEvent))
        return [self._value(next(self._events), 0) for _ in starts]

    def _value(self, event: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise _problem(event, f"it is nested deeper than {MAX_DEPTH} levels")
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event)
        if isinstance(event, yaml.ScalarEvent):
            value = _scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._members()]
        else:
            value = self._mapping(depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _alias(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            raise _problem(event, f"the alias *{event.anchor} has no anchor before it")
        self._aliased += len(repr(self._anchors[event.anchor]))
        if self._aliased > MAX_ALIASED_CHARACTERS:
            raise _problem(event, f"its aliases stand for more than {MAX_ALIASED_CHARACTERS:,} characters")
        return deepcopy(self._anchors[event.anchor])

    def _mapping(self, depth: int) -> dict[Any, Any]:
        mapping: dict[Any, Any] = {}
        for event in self._members():
            key, value = self._value(event, depth), self._value(next(self._events), depth)
            if isinstance(key, dict | list):
                raise _problem(event, "a key must be text; is this a template that was not rendered?")
            if key == "<<" and not getattr(event, "style", None):
                for merged in reversed(value) if isinstance(value, list) else [value]:
                    if not isinstance(merged, dict):
                        raise _problem(event, "<< takes keys with values")
                    mapping |= merged  # Kubernetes lets them replace the keys above, too
            else:
                mapping[key if isinstance(key, str) else _Spelled(json.dumps(key))] = value
        return mapping

    def _members(self) -> Iterator[yaml.Event]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event


def _problem(event: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)


def _scalar(event: yaml.ScalarEvent) -> Any:
    text = event.value
    if event.tag in ("!", f"{_TAG}str") or (event.style and not event.tag):
        return text
    if event.tag:
        tagged = _Spelled(text)
        tagged.tag = event.tag
        return tagged
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        return int(text)
    return _Spelled(text) if _NUMBER_OR_DATE.fullmatch(text) else text


class _Dumper(yaml.CSafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """The tag that a reader would assume. Text that would be given another one gets quotes."""
        if kind is not yaml.ScalarNode:
            return _TAG + ("seq" if kind is yaml.SequenceNode else "map")
        is_typed = value in _WORDS or value in ("<<", "=") or _NUMBER_OR_DATE.fullmatch(value)
        return _BARE if implicit[0] and is_typed else f"{_TAG}str"

    def represent_data(self, data: Any) -> yaml.Node:
        if isinstance(data, _Spelled):
            return yaml.ScalarNode(data.tag, str(data))
        if isinstance(data, str):
            # Tools trim the end of a document, so a block must not depend on the blank lines after it.
            is_block = "\n" in data and not re.search(r"(^|\n)\n\Z|[\x85\u2028\u2029]", data)
            return yaml.ScalarNode(f"{_TAG}str", data, style="|" if is_block else None if data.isprintable() else '"')
        if isinstance(data, dict | list):
            return super().represent_data(data)
        return yaml.ScalarNode(_BARE, json.dumps(data))
