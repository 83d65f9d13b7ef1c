"""The report on a patching map, and on the rollouts that test it."""

from collections.abc import Mapping
import functools
from typing import Any

from matplotlib import figure as figure_lib
import numpy as np
import pandas

from vlatrace_jax import policy
from vlatrace_jax import stats
from vlatrace_jax.probes.patching import mapping
from vlatrace_jax.report import page
from vlatrace_jax.report import provenance
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.report import style
from vlatrace_jax.report import wording

COLUMNS = (*mapping.Place._fields, "condition", "share", "decided")

_TITLE = "Activation patching"
_ABOUT = (
  "Patching copies the hidden state at one place from a run under one "
  "condition into a run under another, and measures what share of the "
  "difference in actions goes with it. prefix.resid_pre is the state of the "
  "image and text tokens as they enter a layer, and next_instruction gives "
  "another task's words."
)
_READING = (
  "Each frame is run under {0}, with the activations at one place taken from "
  "the same frame under {1}. A share is how far that moves the actions towards "
  "those of {1}: 0% for not at all, and 100% for all the way. It is open-loop, "
  "and shares need not add up, since one signal passes many places."
)
_UNPAIRED = (
  "In patching, some frames have another number of tokens than their donor, "
  "and only those that could be paired are replaced. So the shares of those "
  "roles may be too low. The report's section lists them."
)
_PARTLY = " Some of its tokens had no partner in the donor, and were left out."
_SHOWN_OF_EACH_SITE = 5
_MOST_NUMBERED_LAYERS = 12


def strongest(table: pandas.DataFrame, count: int) -> pandas.DataFrame:
  """Returns the rows of each site that clearly carry the most."""
  carrying = table[table["decided"] & (table["share"] > 0)]
  ranked = carrying.sort_values("share", ascending=False, kind="stable")
  return ranked.groupby("site").head(count).sort_values("site", kind="stable")


def no_difference(manifest: Mapping[str, Any]) -> page.Content:
  """Returns the report on two conditions that give the same actions."""
  finding = (
    f"Patching: {' and '.join(manifest['compared'])} give the same actions on "
    "these frames, so there is no difference to map."
  )
  section = page.Section(_TITLE, [finding], [finding], stage=page.PATHWAYS)
  return page.Content([section])


def content(
  table: pandas.DataFrame,
  manifest: Mapping[str, Any],
  rollouts: run_lib.Run | None,
) -> page.Content:
  """Returns the report on a finished map."""
  recipient, donor = manifest["compared"]
  blocks: list[page.Block] = [
    _READING.format(recipient, donor),
    page.Figure(
      "patching",
      "The share of the difference at each place, in percent. A dot or a "
      "number marks one that is clearly not zero, after correcting for all.",
      functools.partial(_draw, table),
    ),
    page.Table(
      "strongest_places",
      "The places that carry the most, with 95% intervals over episodes.",
      _lay_out(strongest(table, _SHOWN_OF_EACH_SITE)),
    ),
    page.Table("all_places", "Every place.", _lay_out(table), folded=True),
  ]
  unpaired = manifest.get("notes", ())
  findings = [
    _finding(str(site), rows, recipient, donor)
    + (_PARTLY if any(str(site) in note for note in unpaired) else "")
    for site, rows in table.groupby("site", sort=False)
  ]
  if rollouts is not None:
    confirmation, finding = _confirmation(rollouts, manifest)
    blocks.append(confirmation)
    findings.append(finding)
  notes = list(rollouts.results.notes if rollouts else ())
  if unpaired:
    blocks += unpaired
    notes.append(_UNPAIRED)
  blocks.append(provenance.settings_table("patching_made", manifest))
  section = page.Section(
    _TITLE, blocks, findings, about=_ABOUT, stage=page.PATHWAYS
  )
  return page.Content(
    [section], [*notes, *policy.notes_in(manifest["origins"])]
  )


def _finding(
  site: str, rows: pandas.DataFrame, recipient: str, donor: str
) -> str:
  subject = f"the difference between {recipient} and {donor}"
  whole = rows[rows["head"] == mapping.ALL]
  carrying = whole[whole["decided"] & (whole["share"] > 0)]
  if carrying.empty:
    return f"Patching: no single layer of {site} clearly carries {subject}."
  parts = []
  for role, own in carrying.groupby("role", sort=False):
    top: Any = max(own.itertuples(), key=lambda row: row.share)
    tokens = "" if role == mapping.ALL else f"in the {role} tokens "
    layers = "layers" if len(own) > 1 else "layer"
    peak = f", most at layer {top.layer}" if len(own) > 1 else ""
    parts.append(
      f"{tokens}at {layers} {wording.span(own['layer'])}{peak} "
      f"({top.share:.0%})"
    )
  return f"Patching: {site} carries {subject} {'; and '.join(parts)}."


def _confirmation(
  run: run_lib.Run, manifest: Mapping[str, Any]
) -> tuple[page.Table, str]:
  """Tests each patch, and the donor itself, against the recipient."""
  (suite,), (recipient, donor) = run.manifest.suites, manifest["compared"]
  labels = [
    label
    for label in dict.fromkeys([donor, *manifest["confirmed"]])
    if run.pairs(label, suite, against=recipient)
  ]
  tests = [run.drop(label, suite, against=recipient) for label in labels]
  decided = stats.holm([test.p for test in tests]) < stats.ALPHA

  def successes(label: str) -> str:
    row = run.rates[label, suite]
    return f"{row.successes} of {row.episodes}"

  rows = [
    ["condition", "successes", "drop"],
    [recipient, successes(recipient), ""],
  ]
  confirmed = 0
  for label, (drop, low, high, _), is_decided in zip(
    labels, tests, decided, strict=True
  ):
    verdict = "" if is_decided else ", undecided"
    text = f"{100 * drop:.1f} [{100 * low:.1f}, {100 * high:.1f}]{verdict}"
    rows.append([label, successes(label), text])
    confirmed += bool(is_decided) and label != donor
  caption = (
    f"Rollouts of {suite} with the strongest places patched at every call. The "
    f"drop is from {recipient}, in points, with its paired interval."
  )
  finding = (
    f"In rollouts, {confirmed} of the {len(manifest['confirmed'])} strongest "
    f"patches clearly change success. Unpatched, {recipient} succeeds in "
    f"{successes(recipient)} episodes and {donor} in {successes(donor)}."
  )
  return page.Table("confirmation", caption, rows), finding


def _lay_out(table: pandas.DataFrame) -> list[list[str]]:
  rows: Any = table.itertuples()
  return [[*mapping.Place._fields, "share"]] + [
    [
      row.site,
      row.role,
      row.head,
      str(row.layer),
      wording.percent(row.share, row.share_low, row.share_high),
    ]
    for row in rows
  ]


def _draw(table: pandas.DataFrame) -> figure_lib.Figure:
  by_site = list(table.groupby("site", sort=False))
  heights = [len(rows) / rows["layer"].nunique() + 1 for _, rows in by_site]
  figure, grid = style.panels(
    len(by_site),
    1,
    width=6.0,
    height=0.55 + 0.28 * np.mean(heights),
    height_ratios=heights,
  )
  for axes, (site, rows) in zip(grid.flat, by_site, strict=True):
    depth = rows["layer"].nunique()
    shares = 100 * rows["share"].to_numpy().reshape(-1, depth)
    image = axes.imshow(
      shares, cmap="RdBu_r", vmin=-100, vmax=100, aspect="auto"
    )
    for row, layer in np.argwhere(
      rows["decided"].to_numpy().reshape(-1, depth)
    ):
      share = shares[row, layer]
      text = f"{share:.0f}" if depth <= _MOST_NUMBERED_LAYERS else "·"
      colour = "white" if abs(share) > 60 else "black"
      axes.text(layer, row, text, ha="center", va="center", color=colour)
    names = [
      _row_name(str(row.role), str(row.head))
      for row in rows[::depth].itertuples()
    ]
    axes.set_yticks(range(len(names)), names)
    axes.set_title(str(site), loc="left")
    style.layer_axis(axes)
  figure.colorbar(image, ax=grid, label="share of the difference, %")
  return figure


def _row_name(role: str, head: str) -> str:
  words = [] if role == mapping.ALL else [role]
  words += [] if head == mapping.ALL else [f"head {head}"]
  return ", ".join(words) or "all"
