"""Executes notebooks in place, and strips stderr, widgets and local paths from their outputs.

Usage: scripts/notebooks [name ...], such as quick_start. The default is all notebooks.
"""

import os
import re
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent


def execute_notebook(path: Path) -> None:
    """Replaces the outputs of the notebook at `path`. If a cell raises, the file is unchanged."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as working_directory:
        client = nbclient.NotebookClient(
            notebook, record_timing=False, store_widget_state=False, coalesce_streams=True
        )
        client.execute(cwd=working_directory, env=os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)})
    for cell in notebook.cells:
        if cell.cell_type == "code":
            # Progress bars and warnings contain local paths, and go to stderr or to a widget.
            cell.outputs = [
                output
                for output in cell.outputs
                if output.get("name") != "stderr"
                and "application/vnd.jupyter.widget-view+json" not in output.get("data", ())
            ]
    notebook.metadata.language_info = {"name": "python"}
    local_directories = (working_directory, sys.prefix, REPOSITORY_ROOT, Path.home())
    local_path_pattern = "|".join(re.escape(f"{directory}/") for directory in local_directories)
    path.write_text(re.sub(local_path_pattern, "", nbformat.writes(notebook)) + "\n", "utf-8")


if __name__ == "__main__":
    requested_paths = [REPOSITORY_ROOT / "notebooks" / f"{name}.ipynb" for name in sys.argv[1:]]
    for path in requested_paths or sorted(REPOSITORY_ROOT.glob("notebooks/*.ipynb")):
        print(path.name, flush=True)
        execute_notebook(path)
