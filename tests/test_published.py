"""The papers' figures, beside a stored run that is made to look like theirs."""

import dataclasses
import pathlib

import pandas
import pytest

from tests import libero_files
from vlatrace_jax import envs
from vlatrace_jax.interventions import edit_lists
from vlatrace_jax.interventions import editing
from vlatrace_jax.probes import published
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.storage import store

FIXTURE = pathlib.Path(__file__).parent / "fixtures/run_v2"
KETCHUP = "put both the alphabet soup and the ketchup in the basket"


def shown(family, suite, label, found):
  """Returns the published rows for the fixture's baseline, renamed."""
  record = store.read(FIXTURE)
  manifest, (name, _) = record.manifest, record.manifest.suites
  digest = manifest.conditions["baseline"]
  record.entries = {
    key._replace(suite=suite): dataclasses.replace(entry, suite=suite)
    for key, entry in record.entries.items()
    if key.suite == name and key.condition_digest == digest
  }
  manifest.suites = {suite: manifest.suites[name]}
  manifest.conditions, manifest.edits = {label: digest}, {}
  manifest.settings["family"] = family
  for command in manifest.runs:
    command["conditions"] = [label]
    command["tasks"] = {suite: command["tasks"].get(name, [])}
  sections = published.sections(run_lib.Run(record), found)
  return sections[0].blocks[1].rows[1:] if sections else []


@pytest.mark.parametrize(
  ("suite", "source", "figure"),
  [
    ("libero_10", "Table 7", "43.3"),
    ("libero_object", "Table 8", "63.2"),
    ("libero_spatial", "Table 9", "80.8"),
    ("libero_goal", "Table 10", "55.8"),
  ],
)
def test_xvlas_masks(suite, source, figure):
  (row,) = shown("xvla", suite, "robot_background", {})
  assert (row[0], row[4]) == (source, figure)


def test_table_5_stands_beside_the_papers_edit_and_no_other():
  def rows(prompt):
    rates = {"condition": "edit=ketchup", "suite": "libero_10", "edit": prompt}
    rates |= {"unedited": 1.0, "old": 0.25, "new": 0.5}
    found = {"edit_rates": pandas.DataFrame([rates])}
    return shown("openvla", "libero_10", "edit=ketchup", found)

  assert [row[3:] for row in rows(KETCHUP)] == [
    ["unedited", "55.0", "100.0"],
    ["old goal", "60.0", "25.0"],
    ["new goal", "60.0", "50.0"],
  ]
  assert not rows("put the ketchup in the basket")


@libero_files.needed
def test_the_built_in_edits_have_the_prompts_of_table_5():
  edits = edit_lists.read(edit_lists.BUILT_IN)
  ours = {
    (f"edit={name}", edited.brief.instruction)
    for name, tasks in editing.resolve(edits, [envs.load("libero_10")]).items()
    for edited in tasks.values()
  }
  rows = [row for row in published._published_figures() if row.prompt]
  assert {(row.condition, row.prompt) for row in rows} == ours
