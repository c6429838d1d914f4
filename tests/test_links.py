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


@cache
def prose(page):
    text = page.read_text("utf-8")
    if page.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        text = "\n".join("".join(c["source"]) for c in cells if c["cell_type"] == "markdown")
    return re.sub(r"(?s)```.*?```", "", text)


def anchors(page):
    """The ids that Pandoc gives the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {"-".join(re.sub(r"[^\w\s.-]", "", heading).lower().split()) for heading in headings}


def broken(page):
    text = re.sub(r"`[^`\n]*`|\$[^$\n]*\$", "", prose(page))
    for link in map(urlsplit, re.findall(r"\]\(([^)\s]+)", text)):
        if link.scheme:
            continue
        target = page.parent / unquote(link.path) if link.path else page
        if not target.exists() or (link.fragment and link.fragment not in anchors(target)):
            yield f"{page.name}: {link.geturl()}"


def test_every_link_leads_somewhere():
    assert [link for page in PAGES for link in broken(page)] == []


def test_a_lost_page_or_heading_is_noticed(tmp_path):
    page = tmp_path / "page.qmd"
    page.write_text("## One `fit`, twice\n[a](#one-fit-twice) [b](#two) [c](gone.qmd) `[d](e)`")
    assert list(broken(page)) == ["page.qmd: #two", "page.qmd: gone.qmd"]
