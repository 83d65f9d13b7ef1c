"""Writes `report.html`, one file that needs nothing else to be read."""

import base64
import io
import pathlib
from urllib import parse

import jinja2
import matplotlib

from vlatrace_jax import conditions
from vlatrace_jax.runs import curves
from vlatrace_jax.runs import store
from vlatrace_jax.runs import tables
from vlatrace_jax.runs import videos
from vlatrace_jax.system import files

_TEMPLATE = pathlib.Path(__file__).with_name("report.html")


def publish(record: store.Record, results: tables.Results) -> None:
  """Replaces a folder's report, and the figures in it as SVG files."""
  summary, figures = results.summary, {}
  for suite in record.manifest.suites:
    if figure := curves.draw(summary, suite):
      svg = io.StringIO()
      with matplotlib.rc_context({"svg.hashsalt": "vlatrace"}):
        figure.savefig(svg, format="svg", metadata={"Date": None})
      files.write_text(record.folder / f"layers_{suite}.svg", svg.getvalue())
      figures[suite] = base64.b64encode(svg.getvalue().encode()).decode()
  windowed = summary["condition"].map(conditions.curve_point).notna()
  template = jinja2.Environment(
    autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
  ).from_string(_TEMPLATE.read_text(encoding="utf-8"))
  page = template.render(
    name=record.folder.name,
    manifest=record.manifest,
    # The run that played episodes knows its renderer; a later one may not.
    run=record.manifest.runs[
      max((e.run for e in record.entries.values()), default=-1)
    ],
    notes=results.notes,
    all_layers=tables.by_suite(summary[~windowed]),
    windows=tables.by_suite(summary[windowed]),
    figures=figures,
    videos={
      file.stem: parse.quote(f"{videos.FOLDER}/{file.name}")
      for file in sorted((record.folder / videos.FOLDER).glob("[!.]*.mp4"))
    },
  )
  files.write_text(record.folder / store.REPORT, page)
