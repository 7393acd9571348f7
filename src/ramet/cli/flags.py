"""Gives a command one flag for each field of the settings that it takes."""

import functools
import inspect
import json
from collections.abc import Callable
from typing import Annotated, Any, Literal, Union

import typer

from ramet.api.errors import InvalidInputError
from ramet.api.settings import Settings
from ramet.cli.declarations import Declaration, declarations


def with_settings_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces each parameter whose type is a `Settings` class with that class's flags.

    The command receives the validated settings, in which absent flags are unset. A name has one
    flag however often it is declared, and a parameter of the command's own takes its place.
    """
    parameters = dict(inspect.signature(command).parameters)
    groups = {
        name: parameters.pop(name).annotation
        for name, parameter in list(parameters.items())
        if inspect.isclass(parameter.annotation) and issubclass(parameter.annotation, Settings)
    }
    own = list(parameters)
    for settings in groups.values():
        for declared in declarations(settings):
            parameters.setdefault(declared.name, _flag(declared))

    @functools.wraps(command)
    def with_flags(**values: Any) -> None:
        built = {name: _build(settings, values) for name, settings in groups.items()}
        command(**{name: values[name] for name in own}, **built)

    with_flags.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    with_flags.__annotations__ = {name: p.annotation for name, p in parameters.items()}
    return with_flags


def _flag(declared: Declaration) -> inspect.Parameter:
    """Values stay text, so that the declaration alone parses and checks them."""
    spelling, text = declared.flag, declared.description
    taken: Any = str | None
    metavar: str | None = declared.values.split()[-1].upper()
    if declared.kind is bool:
        taken, metavar, spelling = bool | None, None, f"{spelling}/--no-{spelling[2:]}"
    elif declared.kind is tuple:
        taken, text = list[str] | None, f"{text} Repeat the flag for each."
    elif declared.kind is dict:
        metavar = "JSON"
    elif declared.kind is Union:
        number, *words = declared.values.split("|")
        metavar = "|".join([number.upper(), *words])
    elif declared.kind is Literal:
        metavar, text = "NAME", f"{text} One of {declared.values.replace('|', ', ')}."
    if declared.default is not None:
        text = f"{text} Default: {declared.default}."
    option = typer.Option(spelling, help=text, metavar=metavar, show_default=False)
    return inspect.Parameter(
        declared.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[taken, option],
    )


def _build(settings: type[Settings], values: dict[str, Any]) -> Settings:
    given = {}
    for declared in declarations(settings):
        if (value := values[declared.name]) is not None:
            given[declared.name] = _parse_json(declared, value) if declared.kind is dict else value
    return settings(**given)


def _parse_json(declared: Declaration, text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InvalidInputError(f"{declared.flag} takes a JSON object: {error}") from None
