"""Reads the manual's pages: their examples, commands, links and headings."""

import re
from typing import NamedTuple

from launch import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_BLOCK = re.compile(r"^(<!-- not run: .+ -->\n+)?```(\w*)\n((?s:.*?))^```$", re.MULTILINE)


class Block(NamedTuple):
    language: str
    text: str
    runs: bool

    @property
    def file_name(self):
        named = re.match(r"# (\w+\.py)\n", self.text)
        return named[1] if named else None

    @property
    def commands(self):
        prompt = {"console": r"\$ ", "sh": "", "bash": ""}.get(self.language)
        if prompt is None:
            return []
        lines = re.findall(rf"^{prompt}([^#\n].*)", self.text.replace("\\\n", ""), re.MULTILINE)
        return [line.split(" #")[0].strip() for line in lines]


def blocks(page):
    return [Block(kind, text, not mark) for mark, kind, text in _BLOCK.findall(page.read_text())]


def prose(page):
    return _BLOCK.sub("", page.read_text())


def code_spans(page):
    return re.findall(r"`([^`]+)`", prose(page))


def links(page):
    return re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`]+`", "", prose(page)))


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings]
