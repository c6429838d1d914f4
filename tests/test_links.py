"""Every link between the pages leads somewhere. This reads their source, and needs no Quarto."""

import json
import re
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

ROOT = Path(__file__).parent.parent
PAGES = [
    *(path for path in ROOT.glob("nbs/**/*.ipynb") if ".ipynb_checkpoints" not in path.parts),
    *ROOT.glob("nbs/**/*.qmd"),
    *ROOT.glob("*.md"),
]

# The notebook that defines each public name.
PUBLIC = {
    name: (ROOT / f"nbs/api/{module.replace('.', '/')}.ipynb").resolve()
    for module, name in re.findall(
        r"from \.(\S+) import (\w+)", (ROOT / "diffusion_kit/__init__.pyi").read_text("utf-8")
    )
}


@cache
def prose(page):
    text = page.read_text("utf-8")
    if page.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        text = "\n".join("".join(c["source"]) for c in cells if c["cell_type"] == "markdown")
    return re.sub(r"(?s)```.*?```", "", text)


def anchors(page):
    """The ids that Pandoc gives the headings, and those of the page's public names."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    ids = {"-".join(re.sub(r"[^\w\s.-]", "", heading).lower().split()) for heading in headings}
    return ids | {f"dk.{name}" for name, home in PUBLIC.items() if home == page.resolve()}


def broken(page):
    text = re.sub(r"`[^`\n]*`|\$[^$\n]*\$", "", prose(page))
    for link in map(urlsplit, re.findall(r"\]\(([^)\s]+)", text)):
        if link.scheme:
            continue
        target = page.parent / unquote(link.path) if link.path else page
        if Path(f"{target}.py").exists():  # a script writes that page
            continue
        if not target.exists() or (link.fragment and link.fragment not in anchors(target)):
            yield f"{page.name}: {link.geturl()}"


def test_every_link_leads_somewhere():
    assert [link for page in PAGES for link in broken(page)] == []


def test_the_index_and_the_first_sidebar_have_every_public_name():
    listed = re.findall(r"#dk\.(\w+)\)", prose(ROOT / "nbs/api/index.qmd"))
    assert sorted(listed) == sorted(PUBLIC)
    guide, _ = (ROOT / "nbs/_quarto.yml").read_text("utf-8").split("id: internals")
    pages = {(ROOT / "nbs" / path).resolve() for path in re.findall(r"api/\S+\.ipynb", guide)}
    assert [name for name, home in PUBLIC.items() if home not in pages] == []


def test_the_readme_is_short():
    assert len((ROOT / "README.md").read_text("utf-8").split()) <= 750


def test_a_lost_page_or_heading_is_noticed(tmp_path):
    page = tmp_path / "page.qmd"
    page.write_text("## One `fit`, twice\n[a](#one-fit-twice) [b](#two) [c](gone.qmd) `[d](e)`")
    assert list(broken(page)) == ["page.qmd: #two", "page.qmd: gone.qmd"]
