"""Checks that every link and picture in the built site leads somewhere. `make docs` runs it."""

import sys
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.links, self.ids = set(), set()
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.links |= {value for key, value in attrs if key in ("href", "src") and value}
        self.ids |= {value for key, value in attrs if key == "id"}


def broken(site, is_sample):
    """Links to other sites are left alone, so that this runs offline."""
    pages = {path.resolve(): Page(path) for path in site.rglob("*.html")}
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
                yield f"{path.relative_to(site.resolve())}: {link.geturl()}"


if __name__ == "__main__":
    sys.exit("\n".join(sorted(broken(Path(sys.argv[1]), "--sample" in sys.argv))) or None)
