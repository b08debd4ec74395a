"""What the pages point at exists."""

import re
from urllib.parse import unquote, urlsplit

from docs.pages import find_in_pages, list_files, read_page
from support.programs import ROOT

FOLDERS = {path.relative_to(ROOT).parts[0] for path in list_files("*/*")}
PATH = re.compile(r"(?<![\w./$~-])([\w.]+)/[\w./-]*")
PLACEHOLDER = re.compile(r"/[A-Z]{2,}(?![a-z])")


def find_dead_links(path):
    for link in read_page(path).links:
        url = urlsplit(link)
        if url.scheme:
            continue
        target = (path.parent / unquote(url.path)).resolve() if url.path else path
        if not target.exists() or (url.fragment and unquote(url.fragment) not in read_page(target).anchors):
            yield link


def find_missing_files(path):
    page = read_page(path)
    for name in PATH.finditer("\n".join(page.spans + page.lines)):
        if name[1] in FOLDERS and not PLACEHOLDER.search(name[0]) and not (ROOT / name[0]).exists():
            yield name[0]


def test_links_and_anchors_lead_somewhere():
    assert find_in_pages(find_dead_links) == []


def test_named_files_exist():
    assert find_in_pages(find_missing_files) == []


def test_readme_lists_every_page():
    listed = {ROOT / urlsplit(link).path for link in read_page(ROOT / "README.md").links}
    assert set(list_files("docs/*.md")) - listed == set()


def test_faults_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `--flag`, twice\n\n## A `--flag`, twice\n\n[a](#a---flag-twice-1) [b](page.md#gone) ![c](gone.png)\n\n"
        "| `tests/conftest.py` | `tests/AREA/test_NAME.py` |\n|---|---|\n| [d](gone.md) | `pytest tests/gone.py` |\n"
    )
    assert list(find_dead_links(page)) == ["page.md#gone", "gone.png", "gone.md"]
    assert list(find_missing_files(page)) == ["tests/gone.py"]
