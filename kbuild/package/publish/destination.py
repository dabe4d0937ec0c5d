"""Where to publish, and as whom."""

from __future__ import annotations

import configparser
from typing import NamedTuple
from urllib.parse import urlsplit

from twine import utils

from kbuild.diagnostics import error


class Destination(NamedTuple):
    """The index and the credentials that the command line and the environment name."""

    url: str | None
    section: str | None  # of the .pypirc
    index_url: str | None
    config_file: str | None
    cert: str | None
    client_cert: str | None
    username: str | None
    password: str | None
    interactive: bool
    allow_http: bool
    allow_unlisted: bool


def pypirc_section(destination: Destination) -> utils.RepositoryConfig:
    """The part of the .pypirc that is named, or else that has the URL."""
    name = destination.config_file or utils.DEFAULT_CONFIG_FILE
    try:
        sections = {key: each for key, each in utils.get_config(name).items() if each.get("repository")}
    except configparser.Error:  # its text quotes the line
        raise error(f"{name} is not a valid .pypirc") from None
    if destination.url:
        wanted = destination.url.rstrip("/")
        return next((each for each in sections.values() if str(each["repository"]).rstrip("/") == wanted), {})
    if destination.section not in sections:
        advice = "list it in `index-servers` under [distutils], and give its section a `repository`"
        raise error(f"{name} has no repository named `{destination.section}`", help=advice)
    return sections[destination.section]


def without_credentials(url: str) -> str:
    address = urlsplit(url)
    if address.scheme not in ("http", "https") or "@" in address.path + address.query + address.fragment:
        raise error("the repository's URL is not valid", help="start it with https://, and keep passwords out of it")
    return address._replace(netloc=address.netloc.rpartition("@")[2]).geturl()
