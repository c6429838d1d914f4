"""Checks the built site's links, reference entries, formulas and search. `make docs` runs it."""

import json
import re
import sys
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

ROOT = Path(__file__).parent.parent
# What a user might type, and a page that the search must find for it.
SEARCHES = {
    "layerwise": "api/optim/groups.html",
    "per-layer learning rates": "api/optim/groups.html",
    "checkpoint.every": "reference.html",
    "optimizer.lr": "reference.html",
    "out of memory": "troubleshooting.html",
    "gradient accumulation": "concepts.html",
    "multi-gpu": "scaling.html",
    "dk.addon": "api/core/parts.html",
}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.links, self.ids = set(), set()
        self.html = path.read_text("utf-8")
        self.feed(self.html)

    def handle_starttag(self, tag, attrs):
        self.links |= {value for key, value in attrs if key in ("href", "src") and value}
        self.ids |= {value for key, value in attrs if key == "id"}


def broken(site, pages, is_sample):
    """Links to other sites are left alone, so that this runs offline."""
    if not pages:
        yield f"{site} has no pages"
    for path, page in pages.items():
        for link in map(urlsplit, page.links):
            if link.scheme or link.netloc:
                continue
            target = (path.parent / unquote(link.path)).resolve() if link.path else path
            is_unbuilt = target.suffix in (".ipynb", ".qmd")
            if is_unbuilt and is_sample:
                continue  # test_links.py follows those
            fragment = unquote(link.fragment)
            is_lost = fragment and target in pages and fragment not in pages[target].ids
            if is_lost or is_unbuilt or not target.exists():
                yield f"{path.relative_to(site)}: {link.geturl()}"


def undocumented(site, pages, is_sample):
    """Each name, method and property that tests/api.txt pins must have an anchor on its page."""
    stub = (ROOT / "diffusion_kit/__init__.pyi").read_text("utf-8")
    modules = {name: module for module, name in re.findall(r"from \.(\S+) import (\w+)", stub)}
    pinned = (ROOT / "tests/api.txt").read_text("utf-8").replace("(...)", "").splitlines()
    for name in {*modules, *(line.partition("(")[0] for line in pinned)}:
        path = site / "api" / f"{modules[name.partition('.')[0]].replace('.', '/')}.html"
        if path not in pages and is_sample:
            continue
        if path not in pages or f"dk.{name}" not in pages[path].ids:
            yield f"dk.{name} has no entry"


def unrendered(site, pages):
    """Pandoc leaves a formula that it cannot read as TeX, between its dollar signs."""
    for path, page in pages.items():
        for formula in re.findall(r'<span class="math \w+">([^<]*)', page.html):
            yield f"{path.relative_to(site)}: {formula} is not rendered"


def unfound(site):
    sections = json.loads((site / "search.json").read_text("utf-8"))
    for words, page in SEARCHES.items():
        own = [each for each in sections if each["href"].partition("#")[0] == page]
        if not any(words in "{title} {section} {text}".format(**each).lower() for each in own):
            yield f"A search for {words!r} does not find {page}"


def faults(site, is_sample):
    pages = {path: Page(path) for path in site.rglob("*.html")}
    yield from broken(site, pages, is_sample)
    yield from undocumented(site, pages, is_sample)
    yield from unrendered(site, pages)
    yield from unfound(site)


if __name__ == "__main__":
    sys.exit("\n".join(sorted(faults(Path(sys.argv[1]).resolve(), "--sample" in sys.argv))) or None)
