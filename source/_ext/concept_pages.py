"""Has myst-nb execute the concept pages, and again when what they measure changes."""

import os
from importlib import metadata
from pathlib import Path
from typing import Any

from jupyter_client import AsyncKernelManager
from sphinx.application import Sphinx
from sphinx.config import Config

PACKAGE = Path(__file__).resolve().parents[2] / "fsdp2_cookbook"


def configure(app: Sphinx, config: Config) -> None:
    config.nb_execution_mode = "force"
    config.nb_execution_raise_on_error = True
    config.nb_execution_timeout = 900  # a cell may have to run the experiments
    config.nb_output_stderr = "warn"
    config.nb_render_markdown_format = "myst"
    config.nb_code_prompt_show = "Show the check"
    config.nb_code_prompt_hide = "Hide the check"
    # Or a "python3" kernel in the user's home could take the place of this Python's.
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"
    # myst-nb has no setting for this, and each kernel warns without it.
    AsyncKernelManager.transport_encryption = "auto"  # type: ignore[assignment]


def depend_on_code(app: Sphinx, docname: str, source: list[str]) -> None:
    if docname.startswith("concepts/"):
        torch = metadata.distribution("torch").locate_file("torch/version.py")
        ours = (app.srcdir / "concepts").rglob("*.py")
        for path in (Path(str(torch)), *ours, *PACKAGE.glob("kit/**/*.py")):
            app.env.note_dependency(path)


def add_assets(app: Sphinx, pagename: str, *_: Any) -> None:
    if pagename.startswith("concepts/"):
        app.add_css_file("concepts.css", priority=900)  # after myst-nb's
        app.add_js_file("concepts.js")


def setup(app: Sphinx) -> dict[str, Any]:
    app.connect("config-inited", configure)
    app.connect("source-read", depend_on_code)
    app.connect("html-page-context", add_assets)
    return {"parallel_read_safe": True}
