"""Writes the parts of the reference that come from the code. `make generate` runs this module.

A page marks such a part with `<!-- generated: NAME -->` and `<!-- end -->`, and `PARTS` says what goes
between the two. To change that text, change the description, help or rule that it comes from.
"""

import argparse
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path

from prometheus_client.core import Metric

from agent.api.meta import Json
from agent.api.schema import crds, schema_of
from agent.cli import main, service
from agent.runtime.config import Config
from agent.runtime.metrics.readings import Readings
from tests.monitoring import samples, shipped

REFERENCE = Path(__file__).parents[1] / "reference"
MARKED_PART = re.compile(r"<!-- generated: (\S+) -->\n.*?<!-- end -->", re.DOTALL)

# Flags that most commands of agentctl take. The page lists them once.
_COMMON_FLAGS = ("help", "output", "kubeconfig", "context")


def _markdown(text: str) -> str:
    """Return plain text as one line of Markdown. Backticks keep their meaning."""
    pieces = re.split(r"(`[^`]*`)", " ".join(text.split()))
    return "".join(each if each.startswith("`") else re.sub(r"([\\<*])", r"\\\1", each) for each in pieces)


def _table(head: list[str], rows: Iterable[list[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def _listed(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


@cache
def _crd_schemas() -> dict[str, Json]:
    return {
        crd["spec"]["names"]["kind"]: crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
        for crd in crds()
    }


def _schema(path: str) -> Json:
    """Return the schema of a field such as `Upgrade.status.run`, from its CRD."""
    kind, *names = path.split(".")
    schema = _crd_schemas()[kind]
    for name in names:
        schema = schema["properties"][name]
    return schema


def _meaning(path: str, field: Json, required: bool) -> str:
    if "description" not in field:
        raise ValueError(f"{path} has no description. Give it one with `about`.")
    text = re.sub(r" Default: (.*)\.$", r" Default: `\1`.", field["description"])
    values = field.get("items", field).get("enum", [])
    if not all(value in text for value in values):
        text += f" One of {_listed(values)}."
    return f"**Required.** {_markdown(text)}" if required else _markdown(text)


def _fields(schema: Json, prefix: str, deep: bool) -> Iterator[list[str]]:
    """Yield a row for each field, and with `deep` for the fields inside them too."""
    for name, field in schema.get("properties", {}).items():
        path = f"{prefix}{name}{'[]' if 'items' in field else ''}"
        yield [f"`{path}`", _meaning(path, field, name in schema.get("required", ()))]
        inner = field.get("items", field)
        if deep and not _is_foreign(inner):
            yield from _fields(inner, f"{path}.", deep)


def _is_foreign(schema: Json) -> bool:
    """Whether Kubernetes or k0s defines the object's fields, as for a label selector or k0s's own config."""
    return "matchLabels" in schema.get("properties", {}) or "x-kubernetes-preserve-unknown-fields" in schema


def _top_fields(path: str) -> str:
    """Return a table of an object's own fields. Defaults are left out, since mostly the agent writes these fields."""
    rows = _fields(_schema(path), "", deep=False)
    return _table(["Field", "Meaning"], ([name, text.partition(" Default: ")[0]] for name, text in rows))


def _all_fields(schema: Json) -> str:
    """Return a table of the plain fields, followed by a section for each field that has fields of its own."""
    plain, sections = [], []
    for name, field in schema["properties"].items():
        first, *inner = _fields(schema | {"properties": {name: field}}, "", deep=True)
        if inner:
            sections.append(f"### {name}\n\n{first[1]}\n\n{_table(['Field', 'Meaning'], inner)}")
        else:
            plain.append(first)
    return "\n\n".join([_table(["Field", "Meaning"], plain), *sections])


def _upgrade_spec() -> str:
    schema = _schema("Upgrade.spec")
    return f"{_markdown(schema['description'])}\n\n{_all_fields(schema)}"


# argparse has no public way to list a parser's arguments. Its own help text will not do, because the layout
# differs between versions of Python.
def _arguments(parser: argparse.ArgumentParser, leave_out: tuple[str, ...]) -> Iterator[list[str]]:
    for action in parser._actions:
        if action.dest in leave_out or action.help == argparse.SUPPRESS:
            continue
        value = action.metavar or ("|".join(action.choices) if action.choices else action.dest.upper())
        spelt = [", ".join(action.option_strings), "" if action.nargs == 0 else value]
        help = _markdown((action.help or "") % vars(action))
        yield [f"`{' '.join(filter(None, spelt))}`", help]


def _command(parser: argparse.ArgumentParser, leave_out: tuple[str, ...]) -> str:
    paragraphs = [_markdown(each) for each in parser.description.split("\n\n")]
    examples = [line.strip().removeprefix("example: ") for line in parser.epilog.splitlines()]
    code = "\n".join(["```sh", *(line for line in examples if line != "examples:"), "```"])
    rows = list(_arguments(parser, leave_out))
    table = [_table(["Argument", "Meaning"], rows)] if rows else []
    return "\n\n".join([f"### {parser.prog}", *paragraphs, code, *table])


def _commands(program: argparse.ArgumentParser, leave_out: tuple[str, ...]) -> str:
    (commands,) = (each for each in program._actions if each.dest == "command")
    summary = (
        [f"[`{each.dest}`](#{program.prog}-{each.dest})", _markdown(each.help)]
        for each in commands._choices_actions
    )
    sections = (_command(each, leave_out) for each in commands.choices.values())
    return "\n\n".join([_table(["Command", "Use it to"], summary), *sections])


def _common_flags() -> str:
    rows = _arguments(main.build_parser(), ("help", "version", "command"))
    return _table(["Argument", "Meaning"], rows)


def _metric(family: Metric) -> list[str]:
    sample = family.samples[0]
    labels = f" Labels: {_listed(sample.labels)}." if sample.labels else ""
    return [f"`{sample.name}`", f"{_markdown(family.documentation)}{labels} Type: {family.type}."]


def _metrics() -> str:
    """Return the metrics of a troubled cluster, in which each has a sample, grouped by who serves them."""
    everything = samples.troubled()
    host = Readings(lambda: None, report=everything.report)
    unlisted = {family.name: family for family in everything.collect()}
    sections = []
    for source, readings in (
        ("every process", Readings(lambda: None)),
        ("every host", host),
        ("the coordinator", everything),
    ):
        rows = [_metric(unlisted.pop(each.name)) for each in readings.collect() if each.name in unlisted]
        sections.append(f"## From {source}\n\n{_table(['Metric', 'Meaning'], rows)}")
    return "\n\n".join(sections)


def _alert(rule: Json) -> list[str]:
    notes = rule["annotations"]
    # The optional parts of a template are left out, and the name of a label stands for its value.
    text = re.sub(r"{{ with .*?{{ end }}", "", f"{notes['summary']} {notes['description']}")
    text = re.sub(r"{{ \$labels\.(\w+) }}", lambda found: found[1].upper(), text)
    link = f"[{rule['alert']}]({notes['runbook_url'].replace('docs/', '../', 1)})"
    return [link, rule["labels"]["severity"], rule.get("for", "0s"), _markdown(text)]


PARTS: dict[str, Callable[[], str]] = {
    "common-flags": _common_flags,
    "agentctl": lambda: _commands(main.build_parser(), _COMMON_FLAGS),
    "k0s-agent": lambda: _commands(service.build_parser(), ("help",)),
    "Upgrade.spec": _upgrade_spec,
    "Upgrade.status": lambda: _top_fields("Upgrade.status"),
    "Upgrade.status.run": lambda: _top_fields("Upgrade.status.run"),
    "Freeze.spec": lambda: _top_fields("Freeze.spec"),
    "Freeze.status": lambda: _top_fields("Freeze.status"),
    "Host.spec": lambda: _top_fields("Host.spec"),
    "Host.status": lambda: _top_fields("Host.status"),
    "config": lambda: _all_fields(schema_of(Config)),
    "metrics": _metrics,
    "alerts": lambda: _table(["Alert", "Severity", "After", "Says"], map(_alert, shipped.rules())),
}


def regenerated(text: str) -> str:
    """Return a page's text, with each marked part made afresh."""
    return MARKED_PART.sub(
        lambda part: f"<!-- generated: {part[1]} -->\n\n{PARTS[part[1]]()}\n\n<!-- end -->", text
    )


if __name__ == "__main__":
    for page in REFERENCE.glob("*.md"):
        page.write_text(regenerated(page.read_text()))
