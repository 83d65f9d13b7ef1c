"""Programs and folders from release 0.1 keep working."""

import io
import json
import pathlib
import shutil

import numpy as np
import pandas
import pytest

from tests import surface
from vlatrace_jax import envs
from vlatrace_jax import models
from vlatrace_jax import sweep
from vlatrace_jax.experiments import cka
from vlatrace_jax.experiments import cli
from vlatrace_jax.screening import screen

FIXTURES = pathlib.Path(__file__).parent / "fixtures"
RELEASED = json.loads((FIXTURES / "release_0_1/surface.json").read_text())
# Users implement these under either name.
RENAMED_IN_PROTOCOLS = {("policy:Watchable", "spell"): "token_strings"}


def test_every_kind_of_label_keeps_its_digest(tmp_path):
  assert surface.digests(tmp_path) == RELEASED["digests"]


def by_position(parameters):
  return [name for name, kind, _ in parameters if "POSITIONAL" in kind]


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_public_name_takes_every_call_that_it_took(name):
  current = surface.describe(name)
  for member, old in RELEASED["names"][name].items():
    new = current[RENAMED_IN_PROTOCOLS.get((name, member), member)]
    if member == "values":
      assert old.items() <= new.items()
      continue
    assert by_position(new)[: len(by_position(old))] == by_position(old), member
    old_defaults = {name: default for name, _, default in old}
    new_defaults = {name: default for name, _, default in new}
    for parameter, default in old_defaults.items():
      assert default in ("required", new_defaults[parameter]), parameter
    for parameter, kind, default in new:
      if default == "required" and not kind.startswith("VAR_"):
        assert parameter in old_defaults, f"{member} now needs {parameter}"


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_command_keeps_its_flags(command):
  current = surface.command_flags(command)
  released = RELEASED["flags"][command]
  assert {name: current.get(name) for name in released} == released


# test_report.py extends run_v1. A training run and recorded starts cannot grow.


def test_a_version_2_run_can_be_extended(tmp_path):
  folder = shutil.copytree(FIXTURES / "run_v2", tmp_path / "run")
  before = (folder / "episodes.jsonl").read_text()
  (recorded,) = folder.glob("attention/*/*.sums.npz")
  written_at = recorded.stat().st_mtime_ns
  policy, suite = models.load("pi05-tiny"), envs.load("tabletop_goal")
  options = {"tasks": [0], "trials": 2, "output_dir": folder, "report": False}

  sweep.run(
    policy,
    suite,
    conditions=["baseline"],
    attention=sweep.Attention(),
    **options,
  )
  labels = ["baseline", "target_black", "edit=swap_colours"]
  results = sweep.run(policy, suite, conditions=labels, **options)

  after = (folder / "episodes.jsonl").read_text()
  assert after.startswith(before)
  added = [json.loads(line) for line in after[len(before) :].splitlines()]
  assert [entry["trial"] for entry in added] == [1, 1, 1]
  assert recorded.stat().st_mtime_ns == written_at  # It was not replayed.
  assert len(list(recorded.parent.glob("*.sums.npz"))) == 2
  counts = results.summary.set_index(["suite", "condition"])["episodes"]
  assert counts["tabletop_goal"].to_dict() == dict.fromkeys(labels, 2)
  assert counts["tabletop_cf"].to_dict() == {"baseline": 1}


def test_a_version_1_screen_can_be_extended(tmp_path):
  folder = shutil.copytree(FIXTURES / "screen_v1", tmp_path / "screen")
  before = pandas.read_csv(folder / "ranking.csv", index_col="condition")
  observations = (folder / "observations.npz").read_bytes()

  ranking = screen.run(
    models.load("pi05-tiny"),
    envs.load("tabletop_goal"),
    conditions=["gen_no_image", "gen_no_text@4w1"],
    windows=[1],
    heads=["all"],
    methods=["exact"],
    tasks=[0],
    frames=1,
    physics="mujoco",
    output_dir=folder,
  )

  after = ranking.set_index("condition")["open_loop_exact"]
  assert set(after.index) == {*before.index, "gen_no_text@4w1"}
  assert after["gen_no_text@4w1"] > 0
  np.testing.assert_allclose(after[before.index], before["open_loop_exact"])
  assert (folder / "observations.npz").read_bytes() == observations


def read_bank(file):
  with np.load(file) as bank:
    ids = json.loads(str(bank["__metadata__"]))["sample_ids"]
    return dict(zip(ids, bank["joint_pooled/layer_5"], strict=True))


@pytest.mark.slow
def test_a_version_1_cka_study_can_be_extended(tmp_path):
  folder = shutil.copytree(FIXTURES / "study_v1", tmp_path / "study")
  before = {file: read_bank(file) for file in folder.glob("banks/*/*.npz")}

  # The fixture names the same weights by another path.
  results = cka.run(
    ["pi05-tiny/c1", "pi05-tiny/c2"],
    ["tabletop_goal"],
    sample_count=15,
    output_dir=folder,
  )

  assert results.tables["sets"]["count"].tolist() == [15]
  assert set(folder.glob("banks/*/*.npz")) == set(before)
  assert len(before) == 2
  for file, old_states in before.items():
    states = read_bank(file)
    assert (len(old_states), len(states)) == (10, 15)
    for sample, state in old_states.items():
      np.testing.assert_array_equal(states[sample], state)


def test_a_version_3_run_opens_whole_and_resumes(tmp_path):
  folder = shutil.copytree(FIXTURES / "run_v3", tmp_path / "run")
  journal = folder / "episodes.jsonl"
  lines = journal.read_text().splitlines(keepends=True)
  stored = sweep.read(folder)
  for name, table in [
    ("episodes", stored.episodes),
    ("paired", stored.tables["paired"]),
  ]:
    as_written = pandas.read_csv(folder / f"{name}.csv")
    read_back = pandas.read_csv(io.StringIO(table.to_csv(index=False)))
    pandas.testing.assert_frame_equal(read_back[as_written.columns], as_written)
  assert stored.summary["stopped_early"].all()
  assert (
    cli.main(["replay", str(folder), "--condition=objects=1+gen_no_image"]) == 0
  )

  journal.write_text("".join(lines[:3]))
  (folder / "episodes.csv").unlink()
  resumed = sweep.run(
    models.load("pi05-tiny"),
    envs.load("tabletop_goal"),
    conditions=["baseline", "objects=1+gen_no_image"],
    tasks=[0],
    trials=12,
    stop_early=10,
    output_dir=folder,
    report=False,
  )
  pandas.testing.assert_frame_equal(resumed.summary, stored.summary)
