"""YAML or JSON into a validated model, with errors that name the key and the cause.

Every scalar is read as text and typed by the model. YAML's own typing would turn 2001:0:0:0:0:0:0:1 into a number.
"""

import json
import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any, Self

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from netpolicy.core.errors import GuardError

MAX_BYTES = 8 * 1024 * 1024
MAX_DEPTH = 12
_SURROGATE_PAIR = re.compile(rb"\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}")  # JSON's escape for an emoji; YAML has none
_TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"


class PolicyError(GuardError, ValueError):
    """The operator's configuration is wrong."""


def _without_null(schema: dict[str, Any]) -> None:
    """In the JSON Schema too, an optional key may be left out but not left empty."""
    for key in schema["properties"].values():
        if "anyOf" in key:
            key.update(key.pop("anyOf")[0])
            del key["default"]


class Section(BaseModel):
    """An immutable group of settings that tolerates no unknown key and no key without a value."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        str_strip_whitespace=True,
        use_attribute_docstrings=True,
        validate_default=True,
        json_schema_extra=_without_null,
    )

    @classmethod
    def parse(cls, data: object) -> Self:
        """Validate what an operator wrote, or raise PolicyError."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise PolicyError(_explain(error)) from None

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Unlike pydantic's, this copy is validated and keeps nothing derived from the old values."""
        return self.parse({**self.settings(), **(update or {})})

    def settings(self) -> dict[str, Any]:
        """What differs from the defaults, as JSON values that `parse` reads back."""
        return self.model_dump(mode="json", exclude_defaults=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: object) -> object:
        for key, value in data.items() if isinstance(data, Mapping) else ():
            if key not in cls.model_fields:
                close = get_close_matches(str(key).lower(), cls.model_fields, n=1)
                hint = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(cls.model_fields)}"
                raise ValueError(f"unknown key {key!r:.60}; {hint}")
            if value is None:
                raise ValueError(f"{key} has no value; give it one or remove the key")
        return data


def _explain(error: ValidationError) -> str:
    first = error.errors()[0]
    key = "".join(f"[{part!r}]" if not str(part).isidentifier() else f".{part}" for part in first["loc"]).lstrip(".")
    causes = {"tuple_type": "expected a list", "model_type": "expected keys with values", "missing": "is required"}
    cause = causes.get(first["type"], first["msg"].removeprefix("Value error, "))
    return f"{key}: {cause}" if key else cause


def read_document(raw: bytes) -> object:
    """The one YAML or JSON document in `raw`, as dicts, lists, texts and None."""
    if len(raw) > MAX_BYTES:
        raise PolicyError(f"larger than the limit of {MAX_BYTES // 1024**2} MiB")
    raw = _SURROGATE_PAIR.sub(lambda pair: json.loads(b'"%s"' % pair[0]).encode(), raw)
    events = yaml.parse(raw, Loader=yaml.CBaseLoader)
    try:
        found = [_value(next(events), events, 1) for event in events if isinstance(event, yaml.DocumentStartEvent)]
    except yaml.MarkedYAMLError as error:
        raise PolicyError(f"{_line(error.problem_mark)}: {_syntax_error(error, raw)}") from None
    except yaml.YAMLError:
        raise PolicyError("not UTF-8 text") from None
    documents = [document for document in found if document is not None]
    if len(documents) != 1:
        raise PolicyError("holds several YAML documents" if documents else "is empty; write {} for the defaults")
    if isinstance(documents[0], dict):
        documents[0].pop("$schema", None)  # for editors
    return documents[0]


def _syntax_error(error: Any, raw: bytes) -> str:
    if "nesting depth" in error.problem:  # the scanner reads ahead, and may meet its own limit before ours
        return _TOO_DEEP
    hint = "; quote a value that starts with *" if "alias" in (error.context or "") else ""
    line = b"".join(raw.splitlines()[error.problem_mark.line :][:1]).decode(errors="replace")
    return f"not YAML or JSON: {error.problem}{hint}, in {line!a:.80}"  # escaped, so that a tab or an odd space shows


def _value(event: yaml.Event, events: Iterator[yaml.Event], depth: int) -> object:
    if depth > MAX_DEPTH:
        raise PolicyError(f"{_line(event.start_mark)}: {_TOO_DEEP}")
    if isinstance(event, yaml.AliasEvent) or getattr(event, "tag", None):
        raise PolicyError(f"{_line(event.start_mark)}: YAML aliases and tags are not supported; write the value out")
    if isinstance(event, yaml.ScalarEvent):
        return None if not event.style and event.value.lower() in ("", "~", "null") else event.value
    if isinstance(event, yaml.SequenceStartEvent):
        return [_value(item, events, depth + 1) for item in _members(events)]
    mapping: dict[str, object] = {}
    for key_event in _members(events):
        key = str(_value(key_event, events, depth + 1)).strip()
        if key in mapping:
            raise PolicyError(f"{_line(key_event.start_mark)}: the key {key!r:.60} is repeated")
        mapping[key] = _value(next(events), events, depth + 1)
    return mapping


def _members(events: Iterator[yaml.Event]) -> Iterator[yaml.Event]:
    while not isinstance(event := next(events), yaml.CollectionEndEvent):
        yield event


def _line(mark: Any) -> str:
    return f"line {mark.line + 1}"
