"""Shares of a sweep, in one folder or merged from several."""

from concurrent import futures
import threading

import numpy as np
import pytest

from tests import test_sweep
from tests import toy
from vlatrace_jax import errors
from vlatrace_jax import sweep
from vlatrace_jax.experiments import cli
from vlatrace_jax.storage import shards
from vlatrace_jax.storage import store

run, tables, contents = test_sweep.run, test_sweep.tables, test_sweep.contents


@pytest.fixture(scope="module")
def whole(policy, tmp_path_factory):
  return run(policy, tmp_path_factory.mktemp("whole"), videos=2).folder


@pytest.fixture(scope="module")
def apart(policy, tmp_path_factory):
  return [
    run(policy, tmp_path_factory.mktemp("apart"), shard=it, videos=2).folder
    for it in ("0/2", "1/2", "1/3")
  ]


def kept(folder):
  return {it.relative_to(folder) for it in folder.glob("[sv]*/*")}


def test_shards_divide_the_episodes_evenly_and_can_be_divided_again():
  keys = [store.Key("k", "s", task, n) for task in range(7) for n in range(12)]
  every = [shards.Shard(i, n) for n in (1, 2, 3, 4, 6) for i in range(n)]
  held = {shard: set(filter(shard.holds, keys)) for shard in every}
  for shard, own in held.items():
    assert len(own) == len(keys) // shard.total
    parts = np.array(
      [[shard.split(i, 2).holds(k) for i in (0, 1)] for k in keys]
    )
    assert parts.sum(axis=1).tolist() == [key in own for key in keys]
    for other in every:
      assert shard.overlaps(other) == bool(own & held[other])


@pytest.mark.parametrize("text", ["2/2", "1", "-1/2", "0/0", "a/b", "0.5/2"])
def test_a_bad_shard_is_refused(text, capsys, tmp_path):
  line = ["knockout", f"--shard={text}", f"--output_dir={tmp_path}/new"]
  assert cli.main(line) == 2
  assert "0/4 to 3/4" in capsys.readouterr().err
  assert not (tmp_path / "new").exists()


def test_shards_write_one_folder_at_once_and_the_last_one_reports(
  policy, whole, tmp_path
):
  begun, release = threading.Event(), threading.Event()
  slow = toy.Suite(after_step=lambda: (begun.set(), release.wait(120)))
  options = {"videos": 2, "report": True}
  with futures.ThreadPoolExecutor(1) as pool:
    first = pool.submit(run, policy, tmp_path, slow, shard="0/2", **options)
    try:
      assert begun.wait(120)
      # It has stored nothing yet, and still its settings bind.
      for wrong, message in [
        ({"shard": "1/2", "seed": 1}, "seed is 1"),
        ({"shard": "1/2", "max_steps": 3}, "max_steps is 3"),
        ({"shard": "0/2"}, "overlaps"),
        ({"shard": "1/3"}, "overlaps"),
        ({}, "Another process"),
      ]:
        with pytest.raises(errors.UserError, match=message):
          run(policy, tmp_path, **wrong)
      quick = toy.Suite()
      second = run(policy, tmp_path, quick, shard="1/2", **options)
      assert second.summary.empty and not (tmp_path / store.REPORT).exists()
    finally:
      release.set()
    assert len(first.result().summary) == 2
  assert (tmp_path / store.REPORT).exists()
  assert len(slow.resets) + len(quick.resets) == test_sweep.EPISODES
  assert tables(tmp_path) == tables(whole) and kept(tmp_path) == kept(whole)
  record = store.read(tmp_path)
  for key, entry in record.entries.items():
    played_by = record.manifest.runs[entry.run]
    assert shards.Shard.parse(played_by["shard"]).holds(key)
    assert played_by["renderer"] == {"renderer": "sines"}


def test_a_run_resumes_on_another_number_of_shards(policy, whole, tmp_path):
  first, suite = run(policy, tmp_path, shard="1/3"), toy.Suite()
  with (tmp_path / store.JOURNAL).open("a") as journal:
    journal.write('{"knockout": "cut sh')
  for shard in ("0/2", "1/2"):
    run(policy, tmp_path, suite, shard=shard)
  assert len(suite.resets) == test_sweep.EPISODES - len(first.episodes)
  assert tables(tmp_path) == tables(whole)


def test_folders_merge_without_loss_or_double_counting(whole, apart, tmp_path):
  before = [contents(folder) for folder in apart]
  for _ in range(2):
    line = ["merge", *map(str, apart), f"--output_dir={tmp_path}"]
    assert cli.main(line) == 0
    assert tables(tmp_path) == tables(whole) and kept(tmp_path) == kept(whole)
  record = store.read(tmp_path)
  assert [it["shard"] for it in record.manifest.runs] == ["0/2", "1/2", "1/3"]
  assert {entry.run for entry in record.entries.values()} == {0, 1}
  journal = (tmp_path / store.JOURNAL).read_text()
  assert len(journal.splitlines()) == test_sweep.EPISODES
  assert [contents(folder) for folder in apart] == before
  assert sweep.read(tmp_path).notes == ()


@pytest.mark.parametrize(
  ("name", "old", "new", "message"),
  [
    (store.MANIFEST, '"seed": 0', '"seed": 1', "seed is 1"),
    (
      store.MANIFEST,
      '"seed": 0',
      '"seed": 0, "renderer": "warp"',
      "renderer is",
    ),
    (store.MANIFEST, '"max_steps": 17', '"max_steps": 5', "max_steps is 5"),
    (
      *(store.MANIFEST, '"max_steps": 17', '"max_steps": 17, "resize": "area"'),
      "in toy than the folders before it: resize is area now and was unset",
    ),
    (
      store.MANIFEST,
      '"checkpoint_digest": "',
      '"checkpoint_digest": "0',
      "checkpoint is",
    ),
    (store.JOURNAL, '"first-', '"second-', "starts unlike"),
  ],
)
def test_folders_that_were_run_otherwise_do_not_merge(
  apart, tmp_path, capsys, name, old, new, message
):
  for file in (store.MANIFEST, store.JOURNAL):
    text = (apart[2] / file).read_text()
    (tmp_path / file).write_text(
      text.replace(old, new) if file == name else text
    )
  before = contents(apart[0])
  line = ["merge", str(apart[1]), str(tmp_path), f"--output_dir={apart[0]}"]
  assert cli.main(line) == 2
  assert message in capsys.readouterr().err
  assert contents(apart[0]) == before
