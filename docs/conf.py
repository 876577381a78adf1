"""Sphinx's settings. ``make docs`` builds the manual into build/html."""

from __future__ import annotations

import inspect
import re
from pathlib import Path
from typing import Any

from sphinx.application import Sphinx

import torchrl_traj

ROOT = Path(__file__).parents[1]

project = "torchrl_traj"
release = version = torchrl_traj.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
highlight_language = "python"
myst_heading_anchors = 3  # A link names a heading as it does in the repository.
autodoc_typehints = "none"  # The docstrings say what each argument takes.
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"

# These pages show a file of the repository's root, in place of their link to it.
SHOWN_FROM_ROOT = {"index": "README.md", "changelog": "CHANGELOG.md"}


def show_root_file(app: Sphinx, page: str, source: list[str]) -> None:
    """Puts the file in the page's place, with its links mended. It keeps the page's contents."""
    if page not in SHOWN_FROM_ROOT:
        return
    file = ROOT / SHOWN_FROM_ROOT[page]
    app.env.note_dependency(file)
    text = file.read_text().replace("](examples/", "](../examples/").replace("](docs/", "](")
    contents = re.findall(r"^```\{toctree\}.*?^```", source[0], re.DOTALL | re.MULTILINE)
    source[0] = "\n\n".join([text.replace("](CHANGELOG.md", "](changelog.md"), *contents])


def show_constructor(app: Sphinx, kind: str, name: str, thing: Any, *_: object) -> Any:
    """Shows a class with the arguments of its ``__init__``, which TorchRL's metaclasses hide."""
    if kind != "class":
        return None
    _self, *parameters = inspect.signature(thing.__init__).parameters.values()
    shown = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return str(inspect.Signature(shown)), None


def setup(app: Sphinx) -> None:
    app.connect("autodoc-process-signature", show_constructor)
    app.connect("source-read", show_root_file)
