"""Runs vla-eval, and other clients, in an interpreter of their own."""

import json
import os
import pathlib
import sqlite3
import subprocess

from vlatrace_jax.storage import artifacts
from vlatrace_jax.storage import store

SIMULATORS = pathlib.Path(__file__).with_name("simulators")


def start(python, arguments, path, **variables):
  usual = {
    "PYTHONPATH": os.pathsep.join(map(str, path)),
    "PYTHONDONTWRITEBYTECODE": "1",
    "HF_HUB_OFFLINE": "1",
    "no_proxy": "127.0.0.1",
  }
  command = [python, *map(str, arguments)]
  return subprocess.Popen(command, env=os.environ | usual | variables)


def run(python, config, path, workers=1, change=None, **variables):
  """Runs vla-eval, and returns its own record of each episode."""
  settings = json.loads(config.read_text())
  assert "127.0.0.1" in settings["server"]["url"]
  settings["output_dir"] = str(config.parent / "results")
  for entry in settings["benchmarks"]:
    entry["recording"] = {"record_step": False}
  if change:
    change(settings)
  config.write_text(json.dumps(settings))
  run = ["-m", "vla_eval.cli.main", "run", "--no-docker", "--config", config]
  run += ["--eval-id=test", f"--num-shards={workers}"]
  path = [config.parent, SIMULATORS, *path]
  shards = [
    start(python, [*run, f"--shard-id={it}"], path, **variables)
    for it in range(workers)
  ]
  try:
    assert [it.wait(1800) for it in shards] == [0] * workers
  finally:
    for shard in shards:
      shard.kill()
  (file,) = (config.parent / "results").glob("*.sqlite")
  query = "SELECT eval_id, status, steps, sid, metrics FROM episode_results"
  return sqlite3.connect(file).execute(query).fetchall()


def stand_in(name):
  def change(settings):
    for entry in settings["benchmarks"]:
      entry["benchmark"] = f"stand_ins:{name}"

  return change


def first_still(folder, label):
  record = store.read(folder)
  digest = record.manifest.conditions[label]
  key = min(it for it in record.entries if it.condition_digest == digest)
  return artifacts.stills(folder, key)[0]
