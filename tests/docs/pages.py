"""The manual's pages, and the examples in them."""

import re
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt
from project.scratch import CHECKOUT

README = CHECKOUT / "README.md"
MANUAL = sorted((CHECKOUT / "docs").glob("*.md"))
PAGES = [README, CHECKOUT / "sample_project/README.md", *MANUAL]


class Example(NamedTuple):
    page: Path
    line: int
    language: str
    text: str

    @property
    def file(self):
        """An example whose first line is a comment with a file's name belongs at the end of that file."""
        named = re.match(r"(?://|#) ([\w/]+\.\w+)\n", self.text)
        return named and named[1]

    def save(self, folder):
        with (folder / self.file).open("a", encoding="utf-8") as file:
            file.write(self.text)

    def __str__(self):
        return f"{self.page.name}:{self.line}"


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def examples(*pages, language=None):
    fences = [(page, token) for page in pages for token in tokens(page) if token.type == "fence"]
    found = [Example(page, token.map[0] + 1, token.info, token.content) for page, token in fences]
    return [example for example in found if language in (None, example.language)]


def links(page):
    inline = [child for token in tokens(page) for child in token.children or ()]
    return [child.attrs.get("href") or child.attrs["src"] for child in inline if child.type in ("link_open", "image")]


def anchors(page):
    """As GitHub makes them from headings."""
    parsed = tokens(page)
    headings = [parsed[index + 1].content for index, token in enumerate(parsed) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
