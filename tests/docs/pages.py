"""The Markdown files of the repository, parsed."""

import collections
import functools
import re
import subprocess
from dataclasses import dataclass

from markdown_it import MarkdownIt

from support.programs import ROOT


@dataclass
class Page:
    anchors: set
    links: list
    spans: list  # of code, within prose
    blocks: list  # of code, with continued lines joined

    @property
    def lines(self):
        return "".join(self.blocks).splitlines()


def make_anchors(headings):
    """As GitHub makes them."""
    repeats = collections.Counter()
    for heading in headings:
        slug = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        yield f"{slug}-{repeats[slug]}" if repeats[slug] else slug
        repeats[slug] += 1


@functools.cache
def read_page(path):
    blocks = MarkdownIt("commonmark").enable("table").parse(path.read_text())
    pieces = [piece for block in blocks for piece in block.children or []]
    titles = [blocks[index + 1] for index, block in enumerate(blocks) if block.type == "heading_open"]
    return Page(
        anchors=set(make_anchors("".join(piece.content for piece in title.children) for title in titles)),
        links=[
            piece.attrGet("href") or piece.attrGet("src") for piece in pieces if piece.type in ("link_open", "image")
        ],
        spans=[piece.content for piece in pieces if piece.type == "code_inline"],
        blocks=[block.content.replace("\\\n", " ") for block in blocks if block.type in ("fence", "code_block")],
    )


def list_files(pattern="*"):
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--", pattern]
    names = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.split("\0")[:-1]
    return [ROOT / name for name in sorted(names) if (ROOT / name).exists()]


def find_in_pages(find):
    """All that `find(path)` yields for any page, each with the page's name."""
    return [f"{path.relative_to(ROOT)}: {found}" for path in list_files("*.md") for found in find(path)]
