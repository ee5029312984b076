"""Settings are nested frozen dataclasses. Here they are changed by name, checked and listed."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import asdict, fields, is_dataclass
from functools import cache
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from pretrain.errors import UserError


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def flatten(nested: Mapping[str, Any]) -> dict[str, Any]:
    """`{"mesh": {"data": 2}}` becomes `{"mesh.data": 2}`."""
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        if is_dataclass(value) and not isinstance(value, type):
            value = asdict(value)
        if isinstance(value, Mapping):
            flat |= {f"{name}.{inner}": leaf for inner, leaf in flatten(value).items()}
        else:
            flat[name] = value
    return flat


def values(settings: Any) -> dict[str, Any]:
    """Every setting by its dotted name."""
    return flatten(asdict(settings))


def changed[Settings](settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """A checked copy. Changes are nested or dotted, and numbers may still be text."""
    before = values(settings)
    flat = dict(before)
    for name, value in flatten(changes).items():
        if name not in flat:
            raise UserError(unknown_flag(flag(name), list(map(flag, flat))))
        flat[name] = os.fspath(value) if isinstance(value, os.PathLike) else value
        if isinstance(value, str) and isinstance(before[name], tuple):
            flat[name] = (value,)
    nested: dict[str, Any] = {}
    for name, value in flat.items():
        group, _, leaf = name.rpartition(".")
        (nested.setdefault(group, {}) if group else nested)[leaf] = value
    try:
        return _adapter(type(settings)).validate_python([nested])[0]  # type: ignore[arg-type]
    except ValidationError as error:
        first = error.errors()[0]
        name = ".".join(part for part in first["loc"] if isinstance(part, str))
        reason = first["msg"].replace("Input should", "it must")
        raise UserError(f"{flag(name)} cannot be {first['input']}: {reason}.") from None


def part[Settings](settings: Any, kind: type[Settings]) -> Settings:
    """Those of `settings` that it inherits from the class `kind`."""
    return kind(**{f.name: getattr(settings, f.name) for f in fields(kind)})  # type: ignore[arg-type]


def taken[Settings](kind: type[Settings], changes: dict[str, Any]) -> Settings:
    """Takes the fields of `kind` out of `changes`, and returns them as checked settings."""
    names = [f.name for f in fields(kind) if f.name in changes]  # type: ignore[arg-type]
    return changed(kind(), {name: changes.pop(name) for name in names})


def refuse_others(name: str, kinds: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
    """Refuses a change that is not for the settings `kinds[name]`, but for another of `kinds`."""
    for setting in flatten(changes).keys() - values(kinds[name]).keys():
        if owners := [other for other in kinds if setting in values(kinds[other])]:
            raise UserError(f"{flag(setting)} is for {' and '.join(owners)}, not {name}.")


def by_flag(settings: Any) -> dict[str, Any]:
    return {flag(name): value for name, value in values(settings).items()}


def unknown_flag(given: str, known: list[str]) -> str:
    ends = [name for name in known if name.endswith("." + given.lstrip("-"))]
    close = ends or difflib.get_close_matches(given, known, 1)
    return f"There is no {given}." + (f" Did you mean {close[0]}?" if close else " See --help.")


@cache
def describe(kind: type) -> dict[str, dict[str, Any]]:
    """The JSON schema of each setting, with its docstring as `description`, by dotted name."""
    groups = _adapter(kind).json_schema()["$defs"]

    def walk(group: str, prefix: str) -> dict[str, dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {}
        for name, schema in groups[group]["properties"].items():
            if "$ref" in schema:
                found |= walk(schema["$ref"].rpartition("/")[2], f"{prefix}{name}.")
            else:
                found[prefix + name] = {**schema.get("anyOf", [{}])[0], **schema}
        return found

    # Pydantic finds only the docstrings of a class's own fields.
    inherited: dict[str, dict[str, Any]] = {}
    for base in filter(is_dataclass, kind.__bases__):
        inherited |= describe(base)
    types: dict[str, Any] = {field.name: field.type for field in fields(kind)}
    for name in (name for name in types if is_dataclass(types[name])):
        inherited |= {f"{name}.{n}": s for n, s in describe(types[name]).items()}
    own = walk(kind.__name__, "")
    return own | {n: s for n, s in inherited.items() if "description" not in own[n]}


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    # Pydantic takes a config for a list of dataclasses, though not for one alone.
    config = ConfigDict(use_attribute_docstrings=True, allow_inf_nan=False)
    return TypeAdapter(list[kind], config=config)  # type: ignore[valid-type]
