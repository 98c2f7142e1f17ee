"""Writes llms.txt: every page with its opening words, in the navigation's order."""

import re
from collections.abc import Iterator
from typing import Any

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment


def opening_of(env: BuildEnvironment, name: str) -> str:
    """A troubleshooting entry's cause, and any other page's first paragraph."""
    paragraphs = env.get_doctree(name).findall(nodes.paragraph)
    texts = [text for one in paragraphs if (text := " ".join(one.astext().split()))]
    causes = [text.removeprefix("Why. ") for text in texts if text.startswith("Why. ")]
    return next(iter(causes + texts), "")


def with_descendants(env: BuildEnvironment, name: str) -> Iterator[str]:
    yield name
    for child in env.toctree_includes.get(name, []):
        yield from with_descendants(env, child)


def entry_for(app: Sphinx, name: str) -> str:
    title = re.sub(r"[\[\]]", r"\\\g<0>", app.env.titles[name].astext())
    link = f"- [{title}]({app.builder.get_target_uri(name)})"
    opening = opening_of(app.env, name)
    return f"{link}: {opening}" if opening else link


def write_llms_txt(app: Sphinx, failure: Exception | None) -> None:
    if failure:
        return
    env, root = app.env, app.config.root_doc
    parts = [f"# {app.config.project}", f"> {opening_of(env, root)}"]
    for top in env.toctree_includes[root]:
        names = dict.fromkeys(with_descendants(env, top))
        parts.append(f"## {env.titles[top].astext()}")
        parts.append("\n".join(entry_for(app, name) for name in names))
    (app.outdir / "llms.txt").write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def setup(app: Sphinx) -> dict[str, Any]:
    app.connect("build-finished", write_llms_txt)
    return {"parallel_read_safe": True}
