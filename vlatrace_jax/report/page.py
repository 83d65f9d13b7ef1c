"""Writes one HTML file that needs nothing else, and its parts as files."""

import base64
from collections.abc import Callable, Mapping, Sequence
import dataclasses
import pathlib
from typing import Any

import jinja2
import matplotlib
from matplotlib import figure as figure_lib
import pandas

from vlatrace_jax.report import style
from vlatrace_jax.system import files

NAME = "report.html"
FIGURES = "figures"

_TEMPLATE = pathlib.Path(__file__).with_name("page.html")
_DPI = 130


@dataclasses.dataclass(frozen=True)
class Figure:
  """A figure.

  Attributes:
    name: Of its files.
    caption: What it shows.
    draw: Draws it.
  """

  name: str
  caption: str
  draw: Callable[[], figure_lib.Figure]


@dataclasses.dataclass(frozen=True)
class Table:
  """A table for people.

  Attributes:
    name: Of its files.
    caption: What it shows.
    rows: Texts, under a row of headings.
    folded: Whether the page hides it until it is asked for.
  """

  name: str
  caption: str
  rows: Sequence[Sequence[str]]
  folded: bool = False


@dataclasses.dataclass(frozen=True)
class Links:
  """Files beside the page, as paths from its folder by their titles."""

  paths: Mapping[str, str]


Block = str | Figure | Table | Links


@dataclasses.dataclass(frozen=True)
class Section:
  """A heading, and paragraphs, figures and tables under it."""

  title: str
  blocks: Sequence[Block]


def publish(
  folder: pathlib.Path,
  title: str,
  sections: Sequence[Section],
  *,
  notes: Sequence[str],
  made: Mapping[str, Any],
) -> list[pathlib.Path]:
  """Replaces a folder's report.

  Args:
    folder: Where to write.
    title: The page's.
    sections: Its body.
    notes: What a reader must know first.
    made: How the results were made.

  Returns:
    The figures' files.
  """
  figures = [b for it in sections for b in it.blocks if isinstance(b, Figure)]
  saved = {figure.name: _save(folder / FIGURES, figure) for figure in figures}
  template = jinja2.Environment(
    autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
  ).from_string(_TEMPLATE.read_text(encoding="utf-8"))
  text = template.render(
    title=title,
    sections=sections,
    notes=notes,
    made=made,
    pictures={
      name: base64.b64encode(png.read_bytes()).decode()
      for name, (png, _) in saved.items()
    },
  )
  files.write_text(folder / NAME, text)
  return [file for pair in saved.values() for file in pair]


def write_csv(file: pathlib.Path, table: pandas.DataFrame) -> None:
  """Publishes a table. A spreadsheet will not run a text as a formula."""
  guarded = table.copy()
  for name in table.select_dtypes(exclude=["number", "bool"]):
    guarded[name] = table[name].replace(r"^([=+@\t\r-])", r"'\1", regex=True)
  files.write_text(file, guarded.to_csv(index=False))


def _save(folder: pathlib.Path, figure: Figure) -> list[pathlib.Path]:
  written = []
  with matplotlib.rc_context(style.SETTINGS):
    drawn = figure.draw()
    for kind, stamp in [("png", {}), ("pdf", {"CreationDate": None})]:
      written.append(folder / f"{figure.name}.{kind}")
      with files.replacing(written[-1]) as scratch:
        drawn.savefig(scratch, format=kind, dpi=_DPI, metadata=stamp)
      drawn.set_layout_engine("none")  # It is laid out now.
  return written
