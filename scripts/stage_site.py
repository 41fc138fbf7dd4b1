"""Copies docs/, the top-level pages and the notebooks into one directory for Zensical.

Links are written to work between the repository's files, and are rewritten here for the site.

Usage: python scripts/stage_site.py OUTPUT_DIRECTORY, which must not exist.
"""

import posixpath
import re
import shutil
import sys
from pathlib import Path

import nbformat

ROOT = Path(__file__).resolve().parent.parent
RELATIVE_LINK_PATTERN = re.compile(r"(?<=\]\()[\w./-]+\.(md|ipynb|png|svg)(?=[)#])")
PAGE_PATTERNS = ("*.md", "docs/**/*.md", "notebooks/*.ipynb")


def get_site_path(repository_path: str) -> str:
    """Returns the path on the site of a file, given its path in the repository."""
    if repository_path == "README.md":
        return "index.md"
    return re.sub(r"\.ipynb$", ".md", repository_path.removeprefix("docs/"))


def render_output(output: nbformat.NotebookNode) -> str:
    """Returns one output of a notebook cell as Markdown."""
    data = output.get("data", {})
    if "image/png" in data:
        return f"![A plot](data:image/png;base64,{data['image/png'].strip()})"
    return data.get("text/html") or f"```text\n{output.get('text') or data['text/plain']}\n```"


def read_markdown(path: Path) -> str:
    """Returns a page, or a notebook with its outputs, as Markdown."""
    if path.suffix == ".md":
        return path.read_text("utf-8")
    blocks = []
    for cell in nbformat.read(path, as_version=4).cells:
        blocks.append(f"```python\n{cell.source}\n```" if cell.cell_type == "code" else cell.source)
        blocks += map(render_output, cell.get("outputs", ()))
    return "\n\n".join(blocks)


def rewrite_links(markdown: str, repository_path: str) -> str:
    """Points the relative links of the page at `repository_path` at their targets on the site."""
    source_directory = posixpath.dirname(repository_path)
    site_directory = posixpath.dirname(get_site_path(repository_path)) or "."

    def rewrite_link(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(source_directory, link[0]))
        return posixpath.relpath(get_site_path(target), site_directory)

    return RELATIVE_LINK_PATTERN.sub(rewrite_link, markdown)


def stage_site(output_directory: Path) -> None:
    """Writes every page and asset of the site to the new directory `output_directory`."""
    shutil.copytree(ROOT / "docs", output_directory)
    for pattern in PAGE_PATTERNS:
        for path in ROOT.glob(pattern):
            repository_path = path.relative_to(ROOT).as_posix()
            output_path = output_directory / get_site_path(repository_path)
            output_path.parent.mkdir(exist_ok=True)
            output_path.write_text(rewrite_links(read_markdown(path), repository_path), "utf-8")


if __name__ == "__main__":
    stage_site(Path(sys.argv[1]))
