"""Writes each page's text, section by section, for the scripts in _static/search."""

import json
from collections.abc import Iterator
from typing import Any

from docutils import nodes
from sphinx.application import Sphinx

UNREAD = nodes.section | nodes.raw | nodes.Invisible | nodes.image | nodes.rubric
BOILERPLATE = {"run-box", "toctree-wrapper", "sphx-glr-thumbnails"}
OUTPUT_LANGUAGES = {"none", "text", "pytb"}


def pieces_of(parent: nodes.Element) -> Iterator[tuple[str, str]]:
    """The ``prose`` and ``code`` in a section, without that of its subsections."""
    for node in parent.children:
        if not isinstance(node, nodes.Element) or isinstance(node, UNREAD):
            continue
        if BOILERPLATE.intersection(node["classes"]):
            continue
        if isinstance(node, nodes.literal_block):
            is_output = node.get("language") in OUTPUT_LANGUAGES
            yield "prose" if is_output else "code", node.astext()
        elif not isinstance(node, nodes.TextElement):
            yield from pieces_of(node)
        elif not isinstance(node, nodes.title):
            yield "prose", node.astext()


def section_entry(section: nodes.section) -> dict[str, str]:
    pieces = list(pieces_of(section))
    entry = {"id": section["ids"][0], "heading": section[0].astext()}
    for field in ("prose", "code"):
        texts = (" ".join(text.split()) for kind, text in pieces if kind == field)
        entry[field] = "\n".join(filter(None, texts))
    return entry


def keep_sections(
    app: Sphinx, name: str, template: str, context: Any, tree: nodes.document | None
) -> None:
    """On disk, since a later build writes only the pages that changed."""
    if tree is not None:
        sections = [section_entry(one) for one in tree.findall(nodes.section)]
        path = app.doctreedir / f"{name}.sections"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(sections))


def write_index(app: Sphinx, failure: Exception | None) -> None:
    if failure:
        return
    pages = [
        {"address": app.builder.get_target_uri(name), "sections": sections}
        for name in sorted(app.env.found_docs)
        if (sections := json.loads((app.doctreedir / f"{name}.sections").read_bytes()))
    ]
    script = f"const PAGES = {json.dumps(pages)};\n"  # a script also loads from file://
    (app.outdir / "_static" / "search" / "pages.js").write_text(script)


def setup(app: Sphinx) -> dict[str, Any]:
    app.connect("html-page-context", keep_sections)
    app.connect("build-finished", write_index)
    return {"parallel_read_safe": True, "env_version": 1}
