"""Every link and picture in the built site, and llms.txt. No browser is needed."""

import re
from functools import cache
from html.parser import HTMLParser
from urllib.parse import unquote, urljoin, urlsplit

import pytest
from support import HTML, built_pages

pytestmark = pytest.mark.usefixtures("site")


class Tags(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.found = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.found.append(dict(attributes, tag=tag))


@cache
def tags_of(address):
    return Tags((HTML / address).read_text(encoding="utf-8")).found


@cache
def leads_somewhere(address):
    path, _, fragment = unquote(address).partition("#")
    path = path.partition("?")[0]
    if (
        path.startswith("/") or not (HTML / path).is_file()
    ):  # the site may lie in a folder
        return False
    return not fragment or fragment in {tag.get("id") for tag in tags_of(path)}


def links_in(address):
    targets = (tag.get("href") or tag.get("src") for tag in tags_of(address))
    return {
        urljoin(address, one) for one in targets if one and not urlsplit(one).scheme
    }


def test_every_link_leads_to_a_file_and_to_its_fragment():
    assert leads_somewhere("fsdp1.html#no_sync")
    assert not leads_somewhere("fsdp1.html#nothing")
    links = [(page, link) for page in built_pages() for link in links_in(page)]
    assert links and not [pair for pair in links if not leads_somewhere(pair[1])]


def test_every_figure_is_described():
    pictures = [
        tag for page in built_pages() for tag in tags_of(page) if tag["tag"] == "img"
    ]
    # A logo and a thumbnail stand beside the words that they would repeat.
    figures = [tag for tag in pictures if not re.search("logo|_thumb", tag["src"])]
    assert figures and all(len(tag["alt"].split()) > 4 for tag in figures)


def test_llms_txt_lists_every_page_once():
    text = (HTML / "llms.txt").read_text(encoding="utf-8")
    assert re.match(r"# FSDP2 Cookbook\n\n> Recipes for .+\n\n## ", text)
    listed = re.findall(r"(?m)^- \[.+?\]\((\S+)\): (?:\S+ ){4}", text)
    assert sorted([*listed, "index.html"]) == built_pages()
    descriptions = re.findall(r"(?m)\.html\): (.+)", text)
    assert len(set(descriptions)) == len(descriptions)
