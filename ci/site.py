"""MkDocs hooks that turn Markdown written for the repository into a site that needs no network."""

import html
import os
import re
from pathlib import Path

from latex2mathml.converter import convert
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
ROOT_PAGES = {ROOT / "README.md": DOCS / "index.md", ROOT / "CHANGELOG.md": DOCS / "changelog.md"}
RELATIVE_LINK = re.compile(r"(?<=\]\()(?!http)[^)#]+")
FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


def place_of(path: Path) -> Path:
    """Returns where a file of the repository lies on the site, as a path under docs/."""
    if path.is_relative_to(DOCS):
        return path
    return ROOT_PAGES.get(path, DOCS / "source" / f"{path.relative_to(ROOT)}.md")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds the README, the changelog, and a listing of each source file that a page links to."""
    texts = {}
    for page in (*ROOT_PAGES, *DOCS.rglob("*.md")):

        def relinked(link: re.Match[str], page: Path = page) -> str:
            target = Path(os.path.normpath(page.parent / link[0]))
            if not (target.is_relative_to(DOCS) or target in ROOT_PAGES):
                listing = f"```{target.suffix[1:]}\n{target.read_text()}```"
                texts[target] = f"# `{target.relative_to(ROOT)}`\n\n{listing}"
            return os.path.relpath(place_of(target), place_of(page).parent)

        texts[page] = RELATIVE_LINK.sub(relinked, page.read_text())
    for path, text in texts.items():
        uri = place_of(path).relative_to(DOCS).as_posix()
        if uri in files.src_uris:
            files.src_uris[uri].content_string = text
        else:
            files.append(File.generated(config, uri, content=text))
    return files


def on_page_content(content: str, **_: object) -> str:
    """Sets each formula in MathML, which browsers draw without a script."""

    def mathml(formula: re.Match[str]) -> str:
        display = "block" if formula[1] == "div" else "inline"
        math = convert(html.unescape(formula[2]), display=display)
        return f'<{formula[1]} style="overflow-x: auto">{math}</{formula[1]}>'

    return FORMULA.sub(mathml, content)
