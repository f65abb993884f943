"""The manual's examples run, and it names everything that is public."""

import inspect
import re
import shutil
from pathlib import Path

import pytest

import jaxblr

ROOT = Path(__file__).parent.parent
PAGES = {
    page.name: page.read_text(encoding="utf-8")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
EXAMPLES = {
    name: re.findall(r"^```python\n(.*?)^```", text, re.S | re.M) for name, text in PAGES.items()
}


@pytest.mark.slow
@pytest.mark.parametrize("page", [name for name, blocks in EXAMPLES.items() if blocks])
@pytest.mark.thorough
def test_examples_run(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in EXAMPLES[page]:
        exec(compile(block, page, "exec"), names)
    assert names["blr"] is jaxblr


@pytest.mark.parametrize("name", jaxblr.__all__)
def test_the_api_page_has_every_public_name_with_its_parameters(name):
    value = getattr(jaxblr, name)
    assert value.__doc__
    if inspect.isclass(value):
        assert f"`{name}`" in PAGES["api.md"]
        return
    parameters = inspect.signature(value).parameters
    implied = ("precision", "mask") if "y" in parameters else ()
    listed = (
        "*" * (p.kind == p.VAR_POSITIONAL) + p.name + "=" * (p.default is not p.empty)
        for p in parameters.values()
        if p.name not in implied
    )
    assert f"`{name}({', '.join(listed)})`" in PAGES["api.md"]


def test_links_lead_somewhere():
    for name, text in PAGES.items():
        folder = ROOT if name == "README.md" else ROOT / "docs"
        for target in re.findall(
            r"\]\((?!https?:|#)([\w./-]+)", re.sub(r"```.*?```", "", text, flags=re.S)
        ):
            assert (folder / target).exists(), f"{name} links to {target}"
