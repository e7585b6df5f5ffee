"""Evaluation protocols: their text form, and the differences between those of a comparison."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

Protocol = dict[str, str]  # parameter -> value, as in evaluation.json

GAME_DEPENDENT = {"fire_on_new_life"}  # False in a game without a FIRE action


def format_value(value: Any) -> str:
    """0, 0.0 and "0.0" are the same value."""
    with suppress(ValueError):
        return f"{float(str(value)):.12g}"
    return str(value)


def make_protocol(values: Mapping[str, Any]) -> Protocol:
    return {name: format_value(value) for name, value in values.items() if name != "env_id" and value is not None}


def parse_protocol(text: str) -> Protocol:
    """The inverse of `format_protocol`. Text that is not NAME=VALUE is stored under the name "description"."""
    description, *fields = re.split(r"(?:^|[,;]? )(\w+)=", text)
    return make_protocol({"description": description or None} | dict(zip(fields[::2], fields[1::2], strict=True)))


def format_protocol(protocol: Protocol) -> str:
    return " ".join(f"{name}={value}" for name, value in protocol.items())


def merge_protocols(protocols: Iterable[Protocol]) -> Protocol:
    """Join the distinct values of each parameter with slashes."""
    values = defaultdict(set)
    for protocol in protocols:
        for name, value in protocol.items():
            values[name].add(value)
    return {name: "/".join(sorted(distinct)) for name, distinct in values.items()}


def find_differences(protocols: Iterable[tuple[str, str, Protocol]]) -> list[str]:
    """Given (env name, label, protocol) triples, describe each parameter that has more than one value."""
    labels: dict[tuple[str, str], dict[str, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    for env, label, protocol in protocols:
        for name, value in protocol.items():
            labels[name, env if name in GAME_DEPENDENT else ""][value][label] = None
    descriptions = [
        f"{name} is " + " and ".join(f"{value} ({'; '.join(users)})" for value, users in by_value.items())
        for (name, _), by_value in labels.items()
        if len(by_value) > 1
    ]
    return list(dict.fromkeys(descriptions))
