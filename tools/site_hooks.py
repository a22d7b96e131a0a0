"""MkDocs hooks that bring in files from outside docs/, and generate and check the reference.

A page asks for a reference with `<!-- reference: MODULE -->` or `<!-- reference: commands -->`.
"""

import html
import importlib
import inspect
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer.main
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

from pyshard.cli import app

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"
PUBLIC_NAMES = ROOT / "tests/data/public-names.txt"
LINK = re.compile(r"(?<=\]\()(?![a-z]+:)[^)#\s]+")
MARKER = re.compile(r"<!-- reference: ([\w.]+) -->")

log = logging.getLogger("mkdocs.hooks")


def site_path(file: Path) -> Path:
    """Return a file's place in the site, where docs/ and the repository's root are one folder."""
    return file.relative_to(DOCS if file.is_relative_to(DOCS) else ROOT)


def on_files(files: Files, config: Any) -> Files:
    """Add the README, and every file outside docs/ that a page links to."""
    pending = [ROOT / "README.md", *DOCS.rglob("*.md")]
    seen = set()
    while pending:
        file = pending.pop().resolve()
        if file in seen or not file.is_file():
            continue
        seen.add(file)
        if not file.is_relative_to(DOCS):
            files.append(File.generated(config, str(site_path(file)), abs_src_path=str(file)))
        if file.suffix == ".md":
            pending += [file.parent / target for target in LINK.findall(file.read_text("utf-8"))]
    return files


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    """Adapt the links, which are written to work in the repository, and expand the markers."""
    source = Path(page.file.abs_src_path).resolve()

    def relink(link: re.Match[str]) -> str:
        target = (source.parent / link[0]).resolve()
        return os.path.relpath(site_path(target), site_path(source).parent)

    def expand(marker: re.Match[str]) -> str:
        return "\n".join(command_pages() if marker[1] == "commands" else api_pages(marker[1]))

    return MARKER.sub(expand, LINK.sub(relink, markdown))


def members_to_show(value: Any) -> list[str]:
    """List a class's public methods and properties, except overrides that have no docstring."""
    classes = getattr(value, "__mro__", ())
    ours = [each for each in classes if each.__module__.startswith("pyshard")]
    inherited = {name for each in classes if each not in ours for name in vars(each)}
    shown = []
    for name in sorted({name for each in ours for name in vars(each) if name[0] != "_"}):
        member = inspect.getattr_static(value, name)
        if inspect.isroutine(member):
            if member.__doc__ or name not in inherited:
                shown.append(name)
        elif isinstance(member, property) and member.__doc__:
            shown.append(name)
    return shown


def api_pages(module_name: str) -> Iterator[str]:
    # `__all__` is read at run time, because the lazy packages compute theirs.
    module = importlib.import_module(module_name)
    for name in sorted(module.__all__, key=str.lower):
        members = members_to_show(getattr(module, name))
        yield f"::: {module_name}.{name}\n    options:\n      members: {members}\n"


def command_pages() -> Iterator[str]:
    group = typer.main.get_command(app)
    for name, command in group.commands.items():
        context = typer.Context(command, info_name=f"pyshard {name}")
        yield f"## pyshard {name}\n\n{inspect.cleandoc(command.help)}\n"
        pieces = [piece.strip("{}") for piece in command.collect_usage_pieces(context)]
        yield f"```text\npyshard {name} {' '.join(pieces)}\n```\n"
        records = list(filter(None, (each.get_help_record(context) for each in command.params)))
        if records:
            yield "| Argument or option | Meaning |\n|---|---|"
        for usage, meaning in records:
            usage = re.sub(r" <.*>$", "", usage)  # An argument's Python type.
            meaning = re.sub(r"([*\[\]|])", r"\\\1", html.escape(meaning, quote=False))
            yield f"| `{usage}` | {meaning} |"
        yield ""


def words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text)


def sections(folder: Path) -> dict[str, str]:
    """Map each heading's id in the built reference to the text below that heading."""
    texts = {}
    for file in folder.glob("*.html"):
        parts = re.split(r'<h\d id="([^"]+)".*?</h\d>', file.read_text("utf-8"), flags=re.S)
        for anchor, body in zip(parts[1::2], parts[2::2], strict=True):
            texts[anchor] = html.unescape(re.sub(r"<[^>]+>", "", body))
    return texts


def missing_from(text: str, value: Any, parameters: str) -> Iterator[str]:
    """Name the parts of a signature and of a docstring that a rendered section lacks."""
    signature = text.strip().partition("\n\n")[0]
    for parameter in re.findall(r"(?:\(|, )\**(\w+)", parameters):
        if parameter != "self" and not re.search(rf"\b{parameter}\b", signature):
            yield f"the parameter {parameter}"
    if callable(value) or isinstance(value, property):
        summary = (value.__doc__ or "").strip().partition("\n")[0]
        if " ".join(words(summary)) not in " ".join(words(text)):
            yield "the docstring"


def reference_problems(folder: Path) -> Iterator[str]:
    """Compare the built pages with the pinned public names and the live docstrings."""
    texts = sections(folder)
    owner_name, owner = "", None
    for line in PUBLIC_NAMES.read_text().splitlines():
        if line.startswith("pyshard "):
            _, command, *options = line.split()
            text = texts.get(f"pyshard-{command}", "").lower()
            yield from (f"pyshard {command} lacks {x}" for x in options if x not in text)
            continue
        name = line.partition("(")[0]
        parent, _, last = name.rpartition(".")
        if parent != owner_name:
            owner_name, owner = name, getattr(importlib.import_module(parent), last)
            value = owner
            if not value.__doc__:
                yield f"{name} has no docstring"
        elif last in members_to_show(owner):
            value = getattr(owner, last)
        else:
            continue
        if name in texts:
            yield from (f"{name} lacks {x}" for x in missing_from(texts[name], value, line))
        else:
            yield f"{name} is missing"


def on_post_build(config: Any) -> None:
    for problem in reference_problems(Path(config.site_dir, "reference")):
        log.warning("In the reference, %s.", problem)
