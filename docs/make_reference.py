"""Writes docs/reference.md from the schemas: python docs/make_reference.py"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import typer
from pydantic import BaseModel

from raysim.cli.main import app
from raysim.config.attack_schema import AttackSettings
from raysim.config.methods import BUILT_IN
from raysim.config.parts import SLOTS, built_in
from raysim.config.schema import SECTIONS, Config
from raysim.config.search_schema import SearchSpec
from raysim.config.study_schema import StudySpec

PAGE = Path(__file__).with_name("reference.md")
OPENING = """# Look up a setting or a command

`python docs/make_reference.py` writes this page from the schemas. Keys [come in layers](run-an-experiment.md#configs),
and each method [reads only some](choose-a-method.md#which-keys-apply). A search or a study may also name another that
it [`extends`](compare-methods.md#cells).
"""


def rows(model: type[BaseModel], prefix: str) -> Iterator[str]:
    for name, field in model.model_fields.items():
        kind = field.annotation
        if model is Config and name in SECTIONS:
            continue
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            yield from rows(kind, f"{prefix}{name}.")
            continue
        default = "required" if field.is_required() else f"`{json.dumps(field.default).replace(chr(34), '')}`"
        choices = get_args(kind) if get_origin(kind) is Literal else ()
        options = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if len(choices) > 1 else ""
        yield f"| `{prefix}{name}` | {default} | {field.description}{options} |"


def table(title: str, model: type[BaseModel], prefix: str = "") -> str:
    return "\n".join([f"\n## {title}\n", "| Key | Default | Meaning |", "|---|---|---|", *rows(model, prefix), ""])


def kinds(section: str) -> Iterator[str]:
    """The keys of the section's built-in classes, each once for all that have it alike."""
    choices, owners = built_in(section) if section in SLOTS else [], {}
    for choice in choices:
        for row in rows(choice.settings, f"{section}."):
            owners.setdefault(row, []).append(f"`{choice.name}`")
    for row, names in owners.items():
        yield f"{row[:-2]} With {', '.join(names)}. |\n" if len(names) < len(choices) else f"{row}\n"
    if choices:
        yield "\n| Name | Is |\n|---|---|\n"
        yield from (f"| `{choice.name}` | {choice.load().__doc__.splitlines()[0]} |\n" for choice in choices)


def commands(group: Any, prefix: str) -> Iterator[str]:
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{prefix} {name}")
        elif not command.hidden:
            words = " ".join([prefix, name, *map(usage, command.params)]).replace("|", ", ")
            yield f"| `{words}` | {command.help.splitlines()[0]} |\n"


def usage(parameter: Any) -> str:
    name = (parameter.metavar or parameter.name.upper()).strip("[]").replace("]...", "...")
    if parameter.param_type_name == "option":
        name = parameter.opts[0] if parameter.is_flag else f"{parameter.opts[0]} {name}"
    return name if parameter.required else f"[{name}]"


def page() -> str:
    tables = [table("A run", Config)]
    tables += [table(name, model, f"{name}.") + "".join(kinds(name)) for name, model in SECTIONS.items()]
    tables += [
        table(f"algorithm, with {method.name}", method.settings, "algorithm.")
        for method in BUILT_IN.values()
        if method.settings.model_fields
    ]
    tables += [table("A search", SearchSpec), table("A study", StudySpec), table("An attack", AttackSettings)]
    tables += ["\n## Commands\n\n| Command | Does |\n|---|---|\n", *commands(typer.main.get_command(app), "raysim")]
    return OPENING + "".join(tables)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
