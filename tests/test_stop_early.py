"""Sweeps that stop early, with outcomes from a script and a real schedule."""

import dataclasses
import itertools
import zlib

import numpy as np
import pandas
import pytest

from tests import toy
from vlatrace_jax import errors
from vlatrace_jax import sequential
from vlatrace_jax import stats
from vlatrace_jax import sweep
from vlatrace_jax.experiments import cli
from vlatrace_jax.runtime import rollout
from vlatrace_jax.storage import store

# The share of starts that each condition solves.
RATES = {
  "baseline": 0.85,
  "gen_no_image": 0.0,
  "gen_no_text": 0.85,
  "prefill": 0.55,
  "action:wrist": 0.74,
}
TRIALS = 60


class Suite(toy.Suite):
  def __init__(self, scenes=1):
    super().__init__()
    self.scenes, self.opened = scenes, 0

  def trials(self, task):
    return 1000

  def group_by_scene(self, tasks):
    return super().group_by_scene(tasks) if self.scenes > 1 else [list(tasks)]

  def open(self, tasks, **options):
    self.opened += 1
    return super().open(tasks, **options)


@dataclasses.dataclass
class Script:
  """Stands in for rollouts. Successes finish first, as in a real batch."""

  rates: dict
  played: int = 0
  killed_after: int = -1
  erring: tuple = ()

  def outcome(self, episode):
    if (episode.task, episode.trial) in self.erring:
      return "error"
    luck = zlib.crc32(f"{episode.task} {episode.trial}".encode()) % 100 / 100
    rate = self.rates.get(episode.condition.label, self.rates["baseline"])
    return "success" if luck < rate else "failure"

  def run_scenes(self, actor, scenes, seed):
    for scene in scenes:
      with scene.open() as world:
        waiting, live = iter(scene.episodes(world)), []
        while live := live + [
          (episode, 0)
          for episode in itertools.islice(waiting, world.slots - len(live))
        ]:
          results = [self.end(scene.suite, *under_way) for under_way in live]
          yield rollout.Round(list(filter(None, results)), 0.0)
          live = [
            (episode, steps + 1)
            for (episode, steps), result in zip(live, results, strict=True)
            if not result
          ]

  def end(self, suite, episode, steps):
    outcome = self.outcome(episode)
    if steps < (0 if outcome == "success" else 3):
      return None
    if self.played == self.killed_after:
      self.killed_after = -1
      raise KeyboardInterrupt
    self.played += 1
    error = "simulator diverged" * (outcome == "error")
    return rollout.EpisodeResult(
      episode, suite, "cpu", outcome, steps, np.zeros(3), error
    )


@pytest.fixture
def script(monkeypatch):
  script = Script(dict(RATES))
  monkeypatch.setattr(rollout, "run_scenes", script.run_scenes)
  monkeypatch.setattr("os.fsync", lambda _: None)
  return script


@pytest.fixture
def run(policy, script, tmp_path):
  def run(folder="run", suite=None, **options):
    defaults = {"conditions": list(RATES), "trials": TRIALS, "stop_early": 10}
    options = defaults | {"batch_size": 8, "report": False} | options
    output_dir = tmp_path / folder
    sweep.run(policy, suite or Suite(), output_dir=output_dir, **options)
    return sweep.read(output_dir)

  return run


def paired(results):
  return results.tables["paired"].set_index("condition")


def assert_same_tables(results, expected):
  pandas.testing.assert_frame_equal(results.summary, expected.summary)
  for name, table in expected.tables.items():
    pandas.testing.assert_frame_equal(results.tables[name], table)
  assert results.notes[:1] == expected.notes[:1]


def test_each_condition_stops_at_the_first_round_that_settles_it(run, script):
  results = run()
  played = script.played
  full = run("full", stop_early=None).episodes
  won = full.assign(won=full["outcome"] == "success").pivot(
    index=["trial", "task"], columns="condition", values="won"
  )
  rule, table = sequential.Rule(0.1, comparisons=4), paired(results)
  for label, row in table.iterrows():
    lost = (won["baseline"] & ~won[label]).cumsum().tolist()
    looks = range(3, 3 * TRIALS + 1, 3)
    pairs = next((n for n in looks if rule.stops(lost[n - 1], 0, n)), looks[-1])
    assert (row["pairs"], row["lost"]) == (pairs, lost[pairs - 1])
    drop = row[["drop", "drop_low", "drop_high", "p"]]
    assert tuple(drop) == sequential.paired(row["lost"], 0, pairs)
  assert table["decided"].tolist() == [True, False, True, True]
  assert table["negligible"].tolist() == [False, True, False, False]
  assert table[["sequential", "stopped_early"]].all(axis=None)
  assert table["trials_needed"].isna().all()

  summary = results.summary.set_index("condition")
  assert summary["episodes"]["baseline"] == table["pairs"].max()
  assert summary["episodes"].sum() < played < len(full) / 2
  for rates in (summary, results.tables["tasks"]):
    for row in rates.itertuples():
      interval = sequential.rate_interval(row.successes, row.episodes)
      assert (row.ci_low, row.ci_high) == interval
  (note,) = results.notes
  assert note.startswith("5 of the 5 cells that could stop early did.")


def test_batches_scenes_and_kills_change_only_the_surplus(run, script):
  script.erring = ((0, 1), (2, 7))
  expected = run(batch_size=1)
  large = run("large", batch_size=64)
  assert len(large.episodes) > len(expected.episodes)
  assert_same_tables(large, expected)

  suite = Suite(scenes=2)
  scenes = run("scenes", suite)
  assert_same_tables(scenes, expected)
  assert len(scenes.episodes) < 1.4 * len(expected.episodes)
  assert 2 < suite.opened < 30

  for _ in range(3):
    script.played, script.killed_after = 0, 70
    with pytest.raises(KeyboardInterrupt):
      run("killed")
  assert_same_tables(run("killed"), expected)
  script.played = 0
  assert_same_tables(run("killed"), expected)
  assert script.played == 0


def test_shards_give_the_same_verdicts_together_or_merged(run, tmp_path):
  expected = run(trials=30)
  assert run("shared", trials=30, shard="0/2").summary.empty
  assert_same_tables(run("shared", trials=30, shard="1/2"), expected)
  for number in range(2):
    run(f"part{number}", trials=30, shard=f"{number}/2")
  parts = [str(tmp_path / name) for name in ("part0", "part1")]
  assert cli.main(["merge", *parts, f"--output_dir={tmp_path}/both"]) == 0
  assert_same_tables(sweep.read(tmp_path / "both"), expected)


def test_conditions_still_to_come_count_in_the_correction(
  run, script, tmp_path
):
  script.killed_after = 110
  with pytest.raises(KeyboardInterrupt):
    run()
  results = sweep.read(tmp_path / "run")
  (row,) = results.tables["paired"].itertuples()
  assert row.decided and row.p_holm == pytest.approx(4 * row.p)
  assert "still to run: 4" in results.notes[-1]


def test_it_adds_to_a_fixed_size_and_can_be_filled_up_to_one(run):
  fixed = paired(run(trials=10, stop_early=None))
  assert not fixed[["sequential", "stopped_early"]].any(axis=None)
  table = paired(run())
  assert table["pairs"]["gen_no_image"] == 30  # Nothing is taken back.
  assert table["sequential"].all() and table["negligible"]["gen_no_text"]
  # A smaller fixed size leaves the larger cells as they are.
  longer = table["pairs"] > 30
  again = paired(run(trials=10, stop_early=None))
  assert again["sequential"].equals(longer.rename("sequential"))

  full = run(stop_early=None)
  assert_same_tables(full, run("full", stop_early=None))
  row = paired(full).loc["gen_no_text"]
  assert row["drop_high"] == stats.paired(0, 0, 3 * TRIALS).high
  assert row["negligible"] and row["margin"] == 0.1
  assert not fixed["negligible"]["gen_no_text"]  # 30 pairs are too few.


def test_surplus_does_not_complete_an_abandoned_command(run, script):
  script.killed_after = 10
  with pytest.raises(KeyboardInterrupt):
    run(trials=6, stop_early=None)
  results = run(batch_size=128)
  assert (results.episodes["condition"] == "gen_no_image").sum() >= 3 * 6
  assert_same_tables(results, run("fresh"))


def test_more_comparisons_reopen_a_stopped_cell(run):
  first = {"conditions": ["baseline", "action:wrist"], "trials": 200}
  before = paired(run(**first)).loc["action:wrist"]
  later = run(conditions=["baseline", "gen_no_text"], windows=[1, 3])
  assert before["decided"] and not paired(later)["decided"]["action:wrist"]
  assert "have no verdict since more was added to the folder: 1" in str(
    later.notes
  )
  after = paired(run(**first)).loc["action:wrist"]
  assert after["decided"] and after["pairs"] > before["pairs"]


def test_a_baseline_alone_runs_every_trial(run):
  (row,) = run(conditions=["baseline"], trials=5).summary.itertuples()
  assert (row.episodes, row.sequential) == (15, False)


@pytest.mark.parametrize("margin", [0, -5, 100, float("nan"), True, "10"])
def test_a_bad_margin_is_refused(run, margin):
  with pytest.raises(errors.UserError, match="between 0 and 100"):
    run(stop_early=margin)


def test_it_needs_the_baseline_and_warns_of_a_margin_out_of_reach(run, caplog):
  with pytest.raises(errors.UserError, match="Add baseline to conditions"):
    run(conditions=["prefill"])
  run(trials=2, stop_early=0.1)
  assert (
    "6 pairs of episodes cannot show that a drop is under 0.1" in caplog.text
  )


def test_real_rollouts_stop_and_give_the_first_rounds_of_a_full_sweep(
  policy, tmp_path
):
  options = {"conditions": ["baseline", "gen_no_text@0w1h0"], "report": False}
  options |= {"trials": 10, "output_dir": tmp_path}
  stopped = sweep.run(policy, toy.Suite(), stop_early=60, **options)
  assert stopped.summary["stopped_early"].all() and len(stopped.episodes) < 60
  full = sweep.run(policy, toy.Suite(), **options).episodes
  for row in stopped.summary.itertuples():
    first = full[full["trial"] < row.episodes / 3]
    outcomes = first[first["condition"] == row.condition]["outcome"]
    assert row.successes == (outcomes == "success").sum()


@pytest.mark.slow
def test_every_table_of_a_trace_has_confidence_sequences(
  script, tmp_path, capsys
):
  script.rates |= {"target_black": 0, "edit=blue_cube": 0, "vision_only": 0}
  line = (
    "trace --probes=knockout,mask,edit,counterfactual --controls "
    "--conditions=gen_no_image --windows=all --masks=target_black "
    "--trials=40 --stop_early=20 "
    f"--tasks=0,1 --physics=mujoco --batch_size=8 --output_dir={tmp_path}"
  )
  assert cli.main(line.split()) == 0
  results = sweep.read(tmp_path)
  tables, table = results.tables, results.tables["paired"]
  # Each of its sweeps allowed for the comparisons of the later ones.
  rules = [run["stop_early"] for run in store.read_manifest(tmp_path).runs]
  assert rules == [{"margin": 0.2, "comparisons": len(table)}] * 4
  assert (table["decided"] | table["negligible"]).all()

  (control,) = tables["matched_controls"].itertuples()
  expected = sequential.paired(control.control_successes, 0, control.pairs)
  assert (control.drop_low, control.p) == (expected.low, expected.p)
  for name, measure in [
    ("edit_rates", "unedited"),
    ("counterfactual", "success_faithful"),
  ]:
    for row in tables[name].to_dict("records"):
      count = round(row[measure] * row["episodes"])
      _, high = sequential.rate_interval(count, row["episodes"])
      assert row[f"{measure}_high"] == high
  assert "confidence sequences" in capsys.readouterr().out


def test_serve_refuses_it(capsys):
  assert cli.main(["serve", "--stop_early=10"]) == 2
  assert "client chooses which episodes" in capsys.readouterr().err
