"""Run folders with made-up outcomes, and no model or simulator."""

import hashlib

import numpy as np

from vlatrace_jax import failures
from vlatrace_jax.probes import reporting
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.storage import artifacts
from vlatrace_jax.storage import store
from vlatrace_jax.storage import trajectories


def record(
  folder, labels, ending, *, suites=("kitchen",), tasks=4, trials=10, starts="a"
):
  """`ending(label, suite, task, trial)` is `success`, `error` or a kind."""
  digests = {
    label: hashlib.sha256(label.encode()).hexdigest()[:16] for label in labels
  }
  about = {
    "task_count": tasks,
    "published_rate": None,
    "caveats": {},
    "max_steps": 50,
    "env_seed": 7,
    "task_names": [f"task_{task}" for task in range(tasks)],
    "tasks": {
      str(task): {
        "instruction": f"fetch cup {task}",
        "targets": [],
        "goals": {},
      }
      for task in range(tasks)
    },
  }
  command = {
    "conditions": list(labels),
    "tasks": {suite: list(range(tasks)) for suite in suites},
    "trials": trials,
    "origins": {"checkpoint": "planted"},
    "renderer": {},
    "versions": {},
    "flags": {},
  }
  entries = {}
  for label, suite, task, trial in np.ndindex(
    len(labels), len(suites), tasks, trials
  ):
    label, suite = labels[label], suites[suite]
    ended = ending(label, suite, task, trial)
    is_failure = ended in failures.KINDS
    entry = store.Entry(
      knockout=digests[label],
      suite=suite,
      task=task,
      trial=trial,
      outcome="failure" if is_failure else ended,
      steps=50 if is_failure else 20,
      hand_x=0.0,
      hand_y=0.0,
      hand_z=0.0,
      device="cpu",
      error="simulator diverged" if ended == "error" else "",
      start=f"{starts}{task}-{trial}",
      run=0,
      touched={} if ended == "touched_nothing" else {"cup": 9},
      failure=ended if is_failure else None,
    )
    entries[entry.key] = entry
  manifest = store.Manifest(
    settings={"family": "pi05"},
    suites={suite: dict(about) for suite in suites},
    conditions=digests,
    runs=[command],
  )
  return store.Record(folder, manifest, entries)


def by_counts(successes, kind="touched_nothing"):
  """Lets each label succeed at so many starts, spread evenly over 4 tasks."""

  def ending(label, suite, task, trial):
    return "success" if 4 * trial + task < successes[label] else kind

  return ending


def save(planted):
  with store.writing(planted.folder) as writer:
    writer.manifest = planted.manifest
    writer.save_manifest()
    writer.add(planted.entries.values())
  return planted.folder


def add_details(planted, keys, steps=50, pixels=64):
  """Gives some episodes a path and images."""
  rng = np.random.default_rng(0)
  stills = artifacts.Stills(planted.folder, keys)
  for key in keys:
    hand = np.cumsum(rng.normal(0, 0.01, (steps, 3)), axis=0)
    path = failures.Path(
      things=("cup", "tray"),
      hand=hand,
      positions=np.stack([hand * 0.5, np.full_like(hand, 0.1)], axis=1),
      touching=np.zeros((steps, 2), bool),
      subgoals=np.zeros((steps, 1), bool),
    )
    trajectory = trajectories.Trajectory(np.zeros((steps, 7)), path)
    trajectories.write(planted.folder, key, trajectory)
    frames = rng.integers(0, 255, (2, 2 * pixels, pixels, 3), np.uint8)
    stills._write(planted.entries[key], dict(zip((0, 10), frames, strict=True)))


def content(planted):
  """Returns a report's content, without drawing its figures."""
  run = run_lib.Run(planted)
  return run, reporting._run_report(run, reporting.results(run))
