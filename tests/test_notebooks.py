"""The notebooks that the site offers for download."""

import nbclient
import nbformat
import pytest
from support import HTML, sweep


@pytest.mark.parametrize("name", [*sweep("first_steps"), "pretrain"])
def test_a_downloaded_notebook_runs_on_ranks(name, site, tmp_path):
    (path,) = HTML.glob(f"_downloads/*/{name}.ipynb")
    notebook = nbformat.read(path, 4)
    last = notebook.cells[-1]
    last.source = last.source.replace('"pretrain.py"', '"pretrain.py", "--steps=2"')
    nbclient.execute(notebook, cwd=tmp_path)
    text = "".join(output.get("text", "") for output in last.outputs)
    assert "rank 1 of 2" in text or "step 2/2" in text
    assert any("image/png" in output.get("data", {}) for output in last.outputs)


def test_a_notebook_fails_when_its_script_does(site, tmp_path):
    (path,) = HTML.glob("_downloads/*/first_steps.ipynb")
    notebook = nbformat.reads(path.read_text().replace("launch(ranks=2)", "exit(3)"), 4)
    with pytest.raises(nbclient.exceptions.CellExecutionError, match="status 3"):
        nbclient.execute(notebook, cwd=tmp_path)
