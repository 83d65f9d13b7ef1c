"""Sets up the original LIBERO in an environment of its own, and runs jobs."""

from collections.abc import Mapping
import hashlib
import json
import logging
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
from typing import Any

import filelock
import numpy as np

from vlatrace_jax import errors
from vlatrace_jax.envs.libero import init_states
from vlatrace_jax.envs.libero import suite as suite_lib
from vlatrace_jax.envs.rendering import pool
from vlatrace_jax.system import files

_HERE = pathlib.Path(__file__).parent
_REQUIREMENTS = _HERE / "requirements.txt"
_NEWEST_PYTHON = (3, 12)  # The last that MuJoCo 3.2.3 has wheels for.


def find_python(original_python: files.PathLike | None) -> pathlib.Path:
  """Returns the user's interpreter, or ours, which the first call installs."""
  if original_python is not None:
    # Not resolved: a virtual environment's interpreter is a link out of it.
    found = shutil.which(os.path.expanduser(original_python))
    if found is None:
      raise errors.UserError(
        f"--original_python={original_python} is not a program. Name the "
        "`python` of an environment that runs the original LIBERO, or leave "
        "the flag out to have one installed."
      )
    return pathlib.Path(found).absolute()
  if sys.version_info[:2] > _NEWEST_PYTHON:
    raise errors.UserError(
      "The original LIBERO needs Python 3.11 or 3.12. Make an environment "
      f"with one, run `pip install --no-deps -r {_REQUIREMENTS}` in it, and "
      "pass its interpreter as --original_python."
    )
  pins = hashlib.sha256(_REQUIREMENTS.read_bytes()).hexdigest()[:8]
  folder = files.cache_dir() / f"original-libero-{pins}"
  python, complete = folder / "bin/python", folder / "complete"
  folder.parent.mkdir(parents=True, exist_ok=True)
  with filelock.FileLock(f"{folder}.lock"):
    if not (complete.exists() and python.exists()):
      logging.getLogger(__name__).info(
        "Installing the original LIBERO's packages in %s.", folder
      )
      failure = "The original LIBERO's packages did not install"
      _run(
        [sys.executable, "-m", "venv", "--clear", "--without-pip", folder],
        failure,
      )
      pip: list[files.PathLike] = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
      ]
      _run([*pip, "--no-deps", "--no-compile", "-r", _REQUIREMENTS], failure)
      complete.touch()
  return python


def settle(
  python: pathlib.Path, suite: suite_lib.Suite, task: int, rows: np.ndarray
) -> dict[str, np.ndarray]:
  """Returns the starts of successive episodes, given their initial states."""
  with tempfile.TemporaryDirectory(prefix="vlatrace-") as name:
    output = pathlib.Path(name) / "starts.npz"
    _run_job(python, suite, task, rows, output, {"kind": "settle"}, None)
    with np.load(output) as arrays:
      return dict(arrays)


def roll_out(
  python: pathlib.Path,
  suite: suite_lib.Suite,
  task: int,
  *,
  trials: int,
  max_steps: int,
  port: int,
) -> list[dict[str, Any]]:
  """Runs a task's first trials against a server of openpi's protocol.

  Args:
    python: What `find_python` returned.
    suite: The suite, whose starts the original must reach by its own warm-up.
    task: Its task.
    trials: How many episodes.
    max_steps: When an episode fails.
    port: Where the server listens, on this machine.

  Returns:
    Each episode's `success`, `steps`, `first_chunk`, and `hands` at replans.
  """
  starts = [suite.start(task, trial) for trial in range(trials)]
  job = {
    "kind": "roll_out",
    "task": task,
    "prompt": suite.tasks[task].instruction,
    "max_steps": max_steps,
    "port": port,
    "starts": [
      {
        "qpos": start.qpos.tolist(),
        "fixture_pos": start.fixture_pos.tolist(),
        "fixture_quat": start.fixture_quat.tolist(),
      }
      for start in starts
    ],
  }
  rows = init_states.read(suite.init_file(task))[:trials]
  gl = pool.find_backend(pool.requested_backend())["backend"]
  with tempfile.TemporaryDirectory(prefix="vlatrace-") as name:
    output = pathlib.Path(name, "episodes.json")
    _run_job(python, suite, task, rows, output, job, gl)
    return json.loads(output.read_text())


def time_steps(
  python: pathlib.Path,
  suite: suite_lib.Suite,
  task: int,
  actions: np.ndarray,
  gl: str | None,
) -> float:
  """Returns CPU seconds for a control step; with both cameras, given `gl`."""
  with tempfile.TemporaryDirectory(prefix="vlatrace-") as name:
    output, script = pathlib.Path(name, "seconds"), pathlib.Path(name, "a.npy")
    np.save(script, actions)
    job = {"kind": "time_steps", "cameras": bool(gl), "actions": str(script)}
    rows = init_states.read(suite.init_file(task))
    _run_job(python, suite, task, rows, output, job, gl)
    return float(output.read_text())


def _run_job(
  python: pathlib.Path,
  suite: suite_lib.Suite,
  task: int,
  rows: np.ndarray,
  output: pathlib.Path,
  job: Mapping[str, Any],
  gl: str | None,
) -> None:
  scratch = output.parent
  folder = suite.sources.more_objects  # A fork's code knows its objects.
  if folder is None or not (folder / "envs/env_wrapper.py").is_file():
    folder = suite.sources.libero.path("envs/env_wrapper.py").parents[1]
  # The package alone: it may lie beside other packages, in site-packages.
  package = scratch / "libero/libero"
  _link_package(package, folder, usual=suite.sources.libero.folder)
  # Without this file, importing LIBERO asks a question on stdin.
  (scratch / "config.yaml").write_text(
    json.dumps({"assets": str(package / "assets")})
  )
  np.save(scratch / "init.npy", rows)
  job = {
    **job,
    "bddl": str(suite.original_task_file(task)),
    "env_seed": suite.env_seed,
    "init_states": str(scratch / "init.npy"),
    "output": str(output),
  }
  (scratch / "job.json").write_text(json.dumps(job))
  variables = {
    **os.environ,
    "PYTHONPATH": str(scratch),
    "PYTHONDONTWRITEBYTECODE": "1",  # The checkout is the user's.
    "LIBERO_CONFIG_PATH": str(scratch),
    "HF_HUB_OFFLINE": "1",
    "no_proxy": "127.0.0.1",  # Where our server is.
    # robosuite insists on a backend; this one is loaded only when it is used.
    "MUJOCO_GL": gl or "glx",
  }
  variables.pop("PYOPENGL_PLATFORM", None)
  _run(
    [python, _HERE / "worker.py", scratch / "job.json"],
    f"The original LIBERO failed under {python}, which needs the packages in "
    f"{_REQUIREMENTS} and Debian's libgl1 or its like",
    variables,
  )


def _link_package(
  package: pathlib.Path, folder: pathlib.Path, usual: pathlib.Path
) -> None:
  """Links to a copy of LIBERO, with the usual assets if a fork has none."""
  package.parent.mkdir()
  if (folder / "assets/scenes").is_dir():
    package.symlink_to(folder)
    return
  # A copy, since the code looks for its assets beside its real path.
  data = shutil.ignore_patterns("assets", "*_files", "__pycache__")
  shutil.copytree(folder, package, ignore=data)
  (package / "assets").symlink_to(usual / "assets")


def _run(
  command: list[files.PathLike],
  failure: str,
  variables: Mapping[str, str] | None = None,
) -> None:
  done = subprocess.run(
    command,
    env=variables,
    stdin=subprocess.DEVNULL,
    capture_output=True,
    text=True,
    errors="replace",
  )
  if done.returncode:
    lines = done.stderr.strip().splitlines() or [f"status {done.returncode}"]
    raise errors.UserError(f"{failure}. Its last line: {lines[-1]}")
