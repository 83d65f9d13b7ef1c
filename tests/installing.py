"""What tests need to install the package away from the checkout."""

import pathlib
import shutil
import subprocess
import sys
import venv

ROOT = pathlib.Path(__file__).parents[1]


def copy_of_source(folder):
  """Copies the checkout, so that a build leaves nothing in it."""
  ignored = shutil.ignore_patterns(".*", "build", "*.egg-info")
  return shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=ignored)


def new_python(folder):
  """Returns the interpreter of a new, empty environment."""
  venv.create(folder, symlinks=True)
  return folder / "bin/python"


def pip_install(python, *arguments):
  pip = [sys.executable, "-m", "pip", "--python", python]
  subprocess.run([*pip, "install", "-q", *arguments], check=True)
