"""A journal that is cut, or fails, at any byte keeps every finished episode."""

import os
import random

import pytest

from tests import disks
from vlatrace_jax import errors
from vlatrace_jax.storage import shards
from vlatrace_jax.storage import store

MANIFEST = store.Manifest(
  conditions={"baseline": "digest"}, suites={"toy": {}}, runs=[{}]
)
# Texts that could be taken for the start or the end of a line.
AWKWARD = ["", "\n", '{"knockout": "', "é→", "\\", "}\n{"]


def episodes(seed, count=3):
  rng = random.Random(seed)
  return [
    store.Entry(
      knockout="digest",
      suite="toy",
      task=0,
      trial=trial,
      outcome=rng.choice(store.OUTCOMES),
      steps=rng.randrange(500),
      hand_x=rng.random(),
      hand_y=rng.random(),
      hand_z=rng.random(),
      device="cpu",
      error=rng.choice(AWKWARD),
      start="",
      run=0,
      reached=rng.sample(AWKWARD, 2),
      touched={"knockout": 3},
    )
    for trial in range(count)
  ]


def journal_of(folder, entries):
  with store.writing(folder) as writer:
    writer.manifest = MANIFEST
    writer.save_manifest()
    writer.add(entries)
  return (folder / store.JOURNAL).read_bytes()


def held(folder):
  return list(store.read(folder).entries.values())


@pytest.fixture(autouse=True)
def _skip_syncing(monkeypatch):
  monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.mark.parametrize("shard", [shards.Shard(), shards.Shard(0, 2)], ids=str)
class TestEveryWriter:
  def test_a_journal_cut_at_any_byte(self, tmp_path, shard):
    entries = episodes(seed=shard.total, count=2)
    whole = journal_of(tmp_path, entries)
    for cut in range(len(whole)):
      (tmp_path / store.JOURNAL).write_bytes(whole[:cut])
      assert held(tmp_path) == entries[: whole.count(b"\n", 0, cut)]
      with shards.writing(tmp_path, shard) as writer:
        writer.add(entries)
      assert (tmp_path / store.JOURNAL).read_bytes() == whole

  def test_an_append_that_fails_at_any_byte(self, tmp_path, shard):
    first, *lost, later = episodes(seed=shard.total, count=4)
    for room in range(len(journal_of(tmp_path, lost))):
      (tmp_path / store.JOURNAL).unlink()
      with shards.writing(tmp_path, shard) as writer:
        writer.add([first])
        with disks.filling_up(room), pytest.raises(OSError, match="No space"):
          writer.add(lost)
        assert held(tmp_path) == list(writer.entries.values()) == [first]
        writer.add([later])
        writer.add(lost)
      assert held(tmp_path) == [first, later, *lost]

  def test_a_failed_sync_is_undone(self, tmp_path, shard, monkeypatch):
    first, second, _ = episodes(seed=0)
    before = journal_of(tmp_path, [first])
    monkeypatch.setattr(os, "fsync", disks.refuse)
    with (
      shards.writing(tmp_path, shard) as writer,
      pytest.raises(OSError, match=store.JOURNAL),
    ):
      writer.add([second])
    assert (tmp_path / store.JOURNAL).read_bytes() == before

  def test_a_failure_that_could_not_be_undone(self, tmp_path, shard):
    entries = episodes(seed=0)
    whole = journal_of(tmp_path, entries)
    (tmp_path / store.JOURNAL).unlink()
    with shards.writing(tmp_path, shard) as writer:
      (tmp_path / store.JOURNAL).write_bytes(whole[: len(whole) // 2])
      writer.add(entries)
    assert (tmp_path / store.JOURNAL).read_bytes() == whole


def test_an_episode_appended_to_half_a_line_is_recovered(tmp_path):
  first, lost, later = entries = episodes(seed=3)
  before, torn, after = journal_of(tmp_path, entries).splitlines(keepends=True)
  for cut in range(len(torn)):
    halves = torn[:cut] + torn[: cut % 3 * 9]  # The disk may have failed twice.
    (tmp_path / store.JOURNAL).write_bytes(before + halves + after)
    assert held(tmp_path) == [first, later]
    with store.writing(tmp_path) as writer:
      writer.add(entries)
    assert held(tmp_path) == [first, later, lost]


def test_a_line_with_a_text_for_a_number_is_named(tmp_path):
  whole = journal_of(tmp_path, episodes(seed=0))
  edited = whole.replace(b'"trial": 1', b'"trial": "1"')
  (tmp_path / store.JOURNAL).write_bytes(edited)
  with pytest.raises(errors.UserError, match=r"Line 2 .* whole numbers"):
    store.read(tmp_path)
