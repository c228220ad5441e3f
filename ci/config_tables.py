"""Rewrites the tables of docs/config.md from the declarations: python -m ci.config_tables."""

import re
from pathlib import Path

from rllib_mbmpo.config.options import FLAT, NESTED, as_options
from rllib_mbmpo.config.settings import Settings

PAGE = Path(__file__).parent.parent / "docs" / "config.md"
TABLE = re.compile(r"(<!-- settings: ([\w ]+) -->\n)(?:\|.*\n)*")


def table(sections: list[str]) -> str:
    """Lists the settings of some of the config's methods, or of one nested dict."""
    defaults = as_options(Settings())
    if sections[0] in NESTED:
        listed, defaults = list(NESTED[sections[0]].values()), defaults[sections[0]]
    else:
        listed = [d for section in sections for d in FLAT.values() if d.section == section]
    rows = []
    for d in listed:
        default = "automatic" if d.is_automatic else f"`{defaults[d.name]!r}`"
        takes = d.takes.removesuffix(" or None") if d.default is None else d.takes
        rows.append(f"| `{d.name}` | {default} | {d.help} | {takes} |\n")
    return "| Setting | Default | Meaning | Takes |\n|---|---|---|---|\n" + "".join(rows)


def updated(text: str) -> str:
    """Returns `text` with today's table after each marker."""
    return TABLE.sub(lambda match: match[1] + table(match[2].split()), text)


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
