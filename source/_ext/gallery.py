"""Puts the runner's recordings and downloads into sphinx-gallery's pages."""

import io
import zipfile
from pathlib import Path
from typing import Any

from recipe_page import download_name, recipe_page
from shown import recording_for
from sphinx.application import Sphinx

from fsdp2_cookbook.runner.notebook import notebook_of
from fsdp2_cookbook.runner.recipes import Recipe, all_recipes
from fsdp2_cookbook.runner.standalone import standalone_files


def reading_order(path: str) -> int:
    return [recipe.name for recipe in all_recipes()].index(Path(path).stem)


def docname_of(recipe: Recipe) -> str:
    return f"recipes/{recipe.section}/{recipe.name}"


def write_if_changed(path: Path, content: bytes) -> None:
    """Sphinx goes by modification times."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists() or path.read_bytes() != content:
        path.write_bytes(content)


def download_of(recipe: Recipe) -> bytes:
    files = standalone_files(recipe)
    if not recipe.has_kit_folder:
        return files[f"{recipe.name}.py"].encode()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in files.items():
            entry = zipfile.ZipInfo(name)  # undated, so the bytes are repeatable
            entry.external_attr = 0o644 << 16
            archive.writestr(entry, text, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def remove_stale_pages(app: Sphinx) -> None:
    """sphinx-gallery leaves the page of a deleted recipe, which fails the build."""
    names = {"index", *(recipe.name for recipe in all_recipes())}
    for page in (app.srcdir / "recipes").glob("*/*.rst"):
        if page.stem not in names:
            for path in page.parent.glob(f"{page.stem}.*"):
                path.unlink()


def write_assets(app: Sphinx) -> None:
    remove_stale_pages(app)
    for recipe in all_recipes():
        folder, name = app.srcdir / "recipes" / recipe.section, recipe.name
        recording = recording_for(recipe)
        files = {
            f"downloads/{download_name(recipe)}": download_of(recipe),
            f"downloads/{name}.ipynb": notebook_of(recipe).encode(),
            f"{name}.page": recipe_page(recipe, recording).encode(),
        }
        if recording and recording.files:
            for file, figure in recording.files.items():
                files[f"images/{name}-{file}"] = figure
            # A pipeline draws its loss first, and what it has made last.
            pick = max if recipe.section == "pipelines" else min
            thumbnail = recording.files[pick(recording.files)]
            files[f"images/thumb/sphx_glr_{name}_thumb.png"] = thumbnail
        for path, content in files.items():
            write_if_changed(folder / path, content)


def replace_page(app: Sphinx, docname: str, source: list[str]) -> None:
    page = app.srcdir / f"{docname}.page"
    if page.exists():
        app.env.note_dependency(page)
        source[0] = page.read_text(encoding="utf-8")


def setup(app: Sphinx) -> dict[str, Any]:
    app.connect("builder-inited", write_assets, priority=600)  # after sphinx-gallery
    app.connect("source-read", replace_page)
    return {"parallel_read_safe": True}
