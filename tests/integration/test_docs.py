"""The manual's examples and the notebooks run, and the manual is complete."""

import importlib
import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
MODULES = [path.stem for path in (ROOT / "docs" / "reference").glob("*.md")]
LOCAL_PATH = re.compile(
    r"(?<![\w/.])/(home|Users|root|tmp|var|usr|opt|work)/|site-packages|\b[A-Z]:\\"
)

parametrize_notebooks = pytest.mark.parametrize(
    "path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.name
)


def extract_examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def list_outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def has_plot(notebook):
    return any("image/png" in output.get("data", ()) for output in list_outputs(notebook))


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8").lower(), re.M)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", list(filter(extract_examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "\n".join(extract_examples(page))
    exec(compile(source, page.name, "exec"), {"__name__": "example"})


def test_links_resolve():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text("utf-8")):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            if anchor:
                assert anchor in list_anchors(path), (page.name, target)


def test_readme_links_every_page_and_notebook():
    readme = (ROOT / "README.md").read_text("utf-8")
    for path in (*ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb")):
        assert f"]({path.relative_to(ROOT).as_posix()})" in readme


def iterate_public_names(module):
    """Yields the names in `__all__`, and the methods that jbatch defines on its classes."""
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            assert name in MODULES
            continue
        yield f"{module.__name__}.{name}"
        for member, method in inspect.getmembers(value, inspect.isroutine):
            is_from_jbatch = (getattr(method, "__module__", None) or "").startswith("jbatch")
            if is_from_jbatch and method.__doc__ and member == method.__name__ and member[0] != "_":
                yield f"{module.__name__}.{name}.{member}"


def stage_site(project_directory):
    """Copies the site's configuration and pages to `project_directory`. Returns its docs_dir."""
    docs_directory = project_directory / "build" / "docs"
    shutil.copy(ROOT / "mkdocs.yml", project_directory)
    subprocess.run([sys.executable, ROOT / "scripts" / "stage_site.py", docs_directory], check=True)
    return docs_directory


def build_site(project_directory):
    import zensical  # Not at the top, so that `--colab` skips only the tests that build the site.

    return subprocess.run(
        [sys.executable, "-m", zensical.__name__, "build", "--strict"],
        cwd=project_directory,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def test_site_documents_every_public_name(tmp_path):
    stage_site(tmp_path)
    result = build_site(tmp_path)
    assert result.returncode == 0, result.stdout
    # Zensical prints docstring errors, such as an unknown parameter, but does not fail on them.
    assert "griffe:" not in result.stdout
    for name in MODULES:
        module = importlib.import_module(name if name == "jbatch" else f"jbatch.{name}")
        html = (tmp_path / "site" / "reference" / f"{name}.html").read_text("utf-8")
        documented_names = set(re.findall(r'<h\d id="([\w.]+)"', html))
        assert set(iterate_public_names(module)) - documented_names == set()


def test_site_navigation_lists_every_page(tmp_path):
    docs_directory = stage_site(tmp_path)
    pages = [path.relative_to(docs_directory).as_posix() for path in docs_directory.rglob("*.md")]
    navigation = (ROOT / "mkdocs.yml").read_text("utf-8").partition("\nnav:")[2]
    assert sorted(re.findall(r"[\w/-]+\.md", navigation)) == sorted(pages)


@pytest.mark.parametrize("target", ["missing.md", "concepts.md#missing"])
def test_broken_link_fails_site_build(target, tmp_path):
    docs_directory = stage_site(tmp_path)
    for page in docs_directory.glob("reference/*.md"):
        page.write_text("# Reference")  # Rendering the docstrings is slow and irrelevant here.
    (docs_directory / "api.md").write_text(f"# Reference\n\n[Broken]({target})\n")
    result = build_site(tmp_path)
    assert result.returncode != 0
    assert "does not exist" in result.stdout


@parametrize_notebooks
def test_notebooks_run_and_plot(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")
    notebook = nbformat.read(path, as_version=4)
    nbclient.NotebookClient(
        notebook, timeout=600, resources={"metadata": {"path": tmp_path}}
    ).execute()
    assert has_plot(notebook)


@parametrize_notebooks
def test_notebooks_have_outputs_without_local_paths(path):
    notebook = nbformat.read(path, as_version=4)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    assert has_plot(notebook)
    for output in list_outputs(notebook):
        output.get("data", {}).pop("image/png", None)
        assert output.output_type != "error"
    assert not LOCAL_PATH.search(nbformat.writes(notebook).replace("\\n", " "))


@pytest.mark.parametrize("axis_type", ["Explicit", "Auto"])
def test_first_multi_device_recipe_compiles_once_on_any_mesh(axis_type, caplog):
    code = extract_examples(ROOT / "docs" / "devices.md")[0]
    mesh_arguments = f'("data",), (jax.sharding.AxisType.{axis_type},))'
    assert code.count('("data",))') == 1
    with jax.log_compiles():
        exec(code.replace('("data",))', mesh_arguments), {"__name__": "example"})
    # One compilation for training, and one for prediction.
    assert caplog.text.count("Finished XLA compilation of jit(<lambda>)") == 2
