"""Reads a page of an index's simple API."""

from __future__ import annotations

from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urljoin, urlsplit

import requests


class _Anchors(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []
        self.base = ""

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.targets += [value for name, value in attrs if (tag, name) == ("a", "href") and value]
        if tag == "base":
            self.base = self.base or dict(attrs).get("href") or ""


def links(page: requests.Response) -> dict[str, str]:
    """The URLs that a page links to, by file name."""
    anchors = _Anchors()
    anchors.feed(page.text if page.ok else "")
    base = urljoin(page.url, anchors.base)
    return {unquote(Path(urlsplit(target).path).name): urljoin(base, target) for target in anchors.targets}
