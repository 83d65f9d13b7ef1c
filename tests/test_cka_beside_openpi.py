"""The kernels, installed without dependencies beside openpi's pins."""

import pathlib
import shutil
import subprocess
import sys
import venv

import pytest

ROOT = pathlib.Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.skipif(
  sys.version_info >= (3, 13), reason="NumPy 1.26 ends at 3.12"
)
def test_every_kernel_test_passes_on_jax_0_5(tmp_path):
  venv.create(tmp_path / "venv", symlinks=True)
  python = tmp_path / "venv/bin/python"
  pip = [sys.executable, "-m", "pip", "--python", python, "install", "-q"]
  ignored = shutil.ignore_patterns(".*", "build", "*.egg-info")
  source = shutil.copytree(
    ROOT, tmp_path / "source", symlinks=True, ignore=ignored
  )
  subprocess.run(
    [*pip, "--no-compile", "jax==0.5.3", "numpy==1.26.4", "pytest"], check=True
  )
  subprocess.run([*pip, "--no-deps", source], check=True)
  for file in ("tests/test_cka.py", "docs/cka.md"):
    (tmp_path / file).parent.mkdir()
    shutil.copy(ROOT / file, tmp_path / file)
  subprocess.run(
    [python, "-I", "-m", "pytest", "-q", "tests"], cwd=tmp_path, check=True
  )
