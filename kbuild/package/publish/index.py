"""A package index: twine sends files to it, and its simple pages say which it has."""

from __future__ import annotations

import base64
import hashlib
import html
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from enum import Enum, auto
from functools import cached_property, partial
from pathlib import Path
from urllib.parse import unquote, urldefrag, urljoin, urlsplit

import requests
from packaging.utils import canonicalize_name
from requests.adapters import HTTPAdapter
from requests.auth import HTTPBasicAuth
from twine import repository
from twine.exceptions import NonInteractive, TwineException
from twine.package import PackageFile
from twine.settings import Settings

from kbuild.diagnostics import UserError, error
from kbuild.package.publish.destination import Destination, pypirc_section, without_credentials
from kbuild.package.publish.listing import links

UNLISTED_ADVICE = "give the URL that pip reads with --index-url, or upload anyway with --allow-unlisted"

_SECONDS = (15, 120)  # to connect, and of silence
_MAX_REDIRECTS = 5
_DENIED = (401, 403)
_NOT_FOUND = 404
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_PUBLIC = (repository.WAREHOUSE, repository.OLD_WAREHOUSE, repository.LEGACY_PYPI)
_CREDENTIALS = "set TWINE_USERNAME and TWINE_PASSWORD, or put them in ~/.pypirc or the keyring"

logging.getLogger("twine").addHandler(logging.NullHandler())  # it would print the tracebacks of a keyring


class Presence(Enum):
    ABSENT = auto()
    SAME = auto()
    DIFFERENT = auto()
    TRUNCATED = auto()  # pypiserver keeps what it got of an upload that was cut off
    NO_PAGE = auto()  # the index has no root page either, so the package is new, or is listed somewhere else
    UNKNOWN = auto()  # the index does not show its files


class Index:
    def __init__(self, destination: Destination) -> None:
        """Reads the settings, without using the network."""
        self._secrets: list[str] = []
        with self._explaining():
            section = pypirc_section(destination)
            address = urlsplit(destination.url or section["repository"] or "")
            self.url = without_credentials(address.geturl())
            self._settings = Settings(
                repository_url=self.url,
                username=destination.username or unquote(address.username or "") or section.get("username"),
                password=destination.password or unquote(address.password or "") or section.get("password"),
                cacert=destination.cert or section.get("ca_cert"),
                client_cert=destination.client_cert or section.get("client_cert"),
                non_interactive=not destination.interactive,
                disable_progress_bar=not sys.stderr.isatty(),
            )
        # Where pypiserver, GitLab, Artifactory and Nexus list files; and where devpi does.
        base = re.sub(r"(/legacy|/upload)?/*$", "", self.url, count=1)
        given = destination.index_url and without_credentials(destination.index_url).rstrip("/")
        self._simple_urls = [given] if given else [f"{base}/simple", f"{base}/+simple"]
        self._listing_is_named = bool(given)
        self._may_be_unlisted = destination.allow_unlisted or self.is_public  # which never overwrites
        for url in () if destination.allow_http else (self.url, *self._simple_urls):
            if urlsplit(url).scheme == "http" and urlsplit(url).hostname not in _LOOPBACK:
                message = f"{url} is not encrypted, so others on the network could read the password and the wheel"
                raise error(message, help="use https, or give --allow-http")

    @property
    def is_public(self) -> bool:
        return _domain(self.url) in map(_domain, _PUBLIC)

    @cached_property
    def _repository(self) -> repository.Repository:
        settings, username, password = self._settings, None, None
        with suppress(NonInteractive):  # the index may want none
            username, password = settings.username, settings.password
        connection = repository.Repository(self.url, None, None, settings.disable_progress_bar)
        connection.set_client_certificate(settings.client_cert)
        session = connection.session
        if username or password:
            name, word = (os.fsencode(text or "") for text in (username, password))  # requests would use Latin-1
            session.auth = HTTPBasicAuth(name, word)
            self._secrets += filter(None, [password, base64.b64encode(name + b":" + word).decode()])
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(max_retries=1))
        # Set on the session, a certificate would lose to REQUESTS_CA_BUNDLE.
        session.request = partial(session.request, timeout=_SECONDS, verify=settings.cacert)  # type: ignore[method-assign]
        return connection

    def presence(self, path: Path) -> Presence:
        """Whether the index has this file. Hashes decide, since indexes differ in how they answer a second upload."""
        with self._explaining():
            pages = self._pages(path)
            for page in pages.values():
                link = links(page).get(path.name)
                if link:
                    return self._compare(link, path.read_bytes())
            denied = {url: page for url, page in pages.items() if page.status_code in _DENIED}
            open_urls = [url for url in self._simple_urls if url not in denied]
            if any(page.ok for page in pages.values()) or any(map(self._is_listing, open_urls)):
                return Presence.ABSENT
        if self._may_be_unlisted:
            return Presence.UNKNOWN
        if not denied and any(page.status_code == _NOT_FOUND for page in pages.values()):
            return Presence.NO_PAGE
        problem = f"cannot tell whether {self.url} has {path.name}, which an upload might overwrite"
        if denied:
            raise self._http_error(problem, denied.popitem()[1])
        raise error(problem, help=UNLISTED_ADVICE)

    def _is_listing(self, simple_url: str) -> bool:
        """Whether the URL is a listing. If so, a package with no page there is new, rather than listed elsewhere."""
        if self._listing_is_named:
            return True
        try:
            return bool(self._page(f"{simple_url}/", "HEAD"))  # a failure is false
        except UserError:  # 501, from an index that has no such page
            return False

    def remove_truncated(self, path: Path) -> bool:
        """Asks the index to remove a file whose upload was cut off, and returns whether it asked.

        pypiserver removes a version whole, so the file must be the only one of its version.
        """
        name, version = path.name.removesuffix(".tar.gz").split("-")[:2]
        with self._explaining():
            files = {file for page in self._pages(path).values() for file in links(page)}
            if {file for file in files if re.search(rf"-{re.escape(version)}(-|\.[a-z])", file)} != {path.name}:
                return False
            fields = {":action": "remove_pkg", "name": name, "version": version}
            self._repository.session.post(self.url, data=fields, allow_redirects=False)
        return True

    def _pages(self, path: Path) -> dict[str, requests.Response]:
        """The package's pages, by the listing's URL."""
        name = canonicalize_name(path.name.partition("-")[0])
        return {url: page for url in self._simple_urls if (page := self._page(f"{url}/{name}/")) is not None}

    def _page(self, url: str, method: str = "GET") -> requests.Response | None:
        """Fetches a page; None if it redirects to another host, such as PyPI, which must not learn private names."""
        for _ in range(_MAX_REDIRECTS):
            headers = {"Accept": "text/html", "Cache-Control": "no-cache"}
            page = self._repository.session.request(method, url, headers=headers, allow_redirects=False)
            if page.status_code >= 500:
                raise self._http_error(f"cannot read {url}", page)
            if not page.is_redirect:
                return page
            url = urljoin(url, page.headers["location"])
            if not self._is_ours(url):
                break
        return None

    def _is_ours(self, url: str) -> bool:
        return urlsplit(url)[:2] in [urlsplit(each)[:2] for each in (self.url, *self._simple_urls)]

    def _compare(self, link: str, data: bytes) -> Presence:
        url, fragment = urldefrag(link)
        algorithm, _, expected = fragment.partition("=")
        hashed = algorithm in ("sha256", "sha384", "sha512")
        if hashed and hashlib.new(algorithm, data).hexdigest() == expected.lower():
            return Presence.SAME
        credentials = None if self._is_ours(url) else _no_credentials
        download = self._repository.session.get(url, auth=credentials)  # None stands for the session's
        if not download.ok and not hashed:
            raise self._http_error(f"cannot download {unquote(Path(urlsplit(url).path).name)} to compare it", download)
        if not download.ok or not data.startswith(download.content):
            return Presence.DIFFERENT
        return Presence.SAME if download.content == data else Presence.TRUNCATED

    def check(self, path: Path) -> None:
        """Raises an error unless twine can read the file's metadata."""
        with self._explaining():
            PackageFile.from_filename(str(path), None)

    def upload(self, path: Path) -> None:
        with self._explaining(), redirect_stdout(sys.stderr):
            answer = self._repository.upload(PackageFile.from_filename(str(path), None))
        if not 200 <= answer.status_code < 300:
            raise self._http_error(f"{self.url} refused {path.name}", answer)

    def _http_error(self, what: str, answer: requests.Response) -> UserError:
        text = re.sub(r"(?s)<(head|style|script)\b.*?</\1>|<[^<>]*>", " ", self._masked(answer.text)[:10_000])
        said = " ".join(self._masked(html.unescape(text)).split())[:300]
        advice = None
        if answer.status_code in _DENIED:
            sent = self._repository.session.auth
            advice = "check the user name and password" if sent else f"no credentials were found: {_CREDENTIALS}"
        elif answer.is_redirect:
            advice = self._masked(f"it redirects to {answer.headers['location']}")
        elif answer.status_code in (404, 405):
            advice = "give the URL that takes uploads, not the one that pip reads"
        elif answer.status_code == 409 or "already exist" in said:
            advice = "if it has this file already, --index-url lets kbuild compare the two"
        status = self._masked(f"{answer.status_code} {answer.reason}")
        return error(f"{what}: {status}: {said}" if said else f"{what}: {status}", help=advice)

    def _masked(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "****")
        return text

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except requests.exceptions.SSLError as problem:
            advice = "name a private authority's certificate with --cert, and your own with --client-cert"
            raise error(f"no secure connection to {self.url}: {_cause(problem)}", help=advice) from None
        except requests.RequestException as problem:
            message = self._masked(f"the connection to {self.url} failed: {_cause(problem)}")
            raise error(message, help="it is safe to publish again") from None
        except TwineException as problem:
            raise error(self._masked(str(problem))) from None
        except ValueError:  # its text may quote a password
            raise error("the repository's URL is not valid") from None
        except EOFError:
            raise error("no credentials were given", help=_CREDENTIALS) from None


def _no_credentials(request: requests.PreparedRequest) -> requests.PreparedRequest:
    return request


def _domain(url: str) -> list[str]:
    return (urlsplit(url).hostname or "").rstrip(".").split(".")[-2:]


def _cause(problem: BaseException) -> str:
    while inner := problem.__cause__ or problem.__context__:
        problem = inner
    return getattr(problem, "strerror", None) or str(problem)
