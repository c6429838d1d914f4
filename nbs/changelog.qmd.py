"""---
title: Changelog
---"""

# nbdev runs this script from the top of the repository, and makes a page of what it prints.
from pathlib import Path

print(Path("CHANGELOG.md").read_text("utf-8").removeprefix("# Changelog"))
