"""Simulated devices and real processes, against one device."""

import contextlib
import os
import pathlib
import re
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import pandas
import pytest

from tests import families
from tests import toy
from vlatrace_jax import devices as devices_lib
from vlatrace_jax import models
from vlatrace_jax.experiments import cli
from vlatrace_jax.probes.representations import banks
from vlatrace_jax.probes.representations import comparing
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import batching
from vlatrace_jax.storage import store
from vlatrace_jax.system import compilation
from vlatrace_jax.system import variables

ROOT = pathlib.Path(__file__).parents[1]
KEY = ["condition", "suite", "task", "trial"]
SWEEP = ["knockout", "--suite=tabletop_goal", "--trials=2"]
KNOCKOUTS = ["baseline", "gen_no_image@4w3"]
SWEEP.append(f"--conditions={','.join(KNOCKOUTS)},target_black,guidance=1.5")
COLLECTIVE = r"all-(reduce|gather|to-all)|collective-|reduce-scatter"


def start(arguments, devices, **environment):
  environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
  return subprocess.Popen(
    [sys.executable, "-m", *map(str, arguments)],
    env=os.environ | environment,
    cwd=ROOT,
    stdout=subprocess.DEVNULL,
  )


def start_sweep(folder, *flags, devices=1, **environment):
  line = [cli.__name__, *SWEEP, f"--output_dir={folder}", *flags]
  return start(line, devices, **environment)


def episodes(folder):
  return pandas.read_csv(folder / store.EPISODES).set_index(KEY).sort_index()


def assert_like(folder, expected, devices):
  found = episodes(folder)
  assert found.index.equals(expected.index) and found.index.is_unique
  assert found["start"].equals(expected["start"])
  assert (found["outcome"] == expected["outcome"]).mean() >= 0.95
  shares = found["device"].value_counts(normalize=True)
  assert len(shares) == devices and shares.min() >= 0.1


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
  folder = tmp_path_factory.mktemp("alone")
  with variables.restored():
    assert cli.main([*SWEEP, f"--output_dir={folder}"]) == 0
  assert set(episodes(folder)["outcome"]) == {"success", "failure"}
  return episodes(folder)


@pytest.mark.slow
def test_four_devices_play_the_episodes_of_one(alone, tmp_path):
  assert start_sweep(tmp_path, devices=4).wait() == 0
  assert_like(tmp_path, alone, 4)
  assert "more than one" not in (tmp_path / store.REPORT).read_text()


@pytest.mark.slow
@pytest.mark.lengthy
@pytest.mark.parametrize(
  ("physics", "shards"), [("mjx", 1), ("mujoco", 2), ("mujoco", 4)]
)
def test_so_do_mjx_and_split_weights(tmp_path, physics, shards):
  flags = (f"--physics={physics}", "--batch_size=22")
  assert start_sweep(tmp_path / "one", *flags).wait() == 0
  split = {"devices": 4, "VLATRACE_WEIGHT_SHARDS": str(shards)}
  assert start_sweep(tmp_path / "four", *flags, **split).wait() == 0
  assert_like(tmp_path / "four", episodes(tmp_path / "one"), 4 // shards)


@pytest.mark.slow
def test_two_joined_processes_lose_nothing_when_the_first_is_killed(
  alone, tmp_path
):
  with socket.socket() as probe:
    probe.bind(("127.0.0.1", 0))
    address = f"--coordinator_address=127.0.0.1:{probe.getsockname()[1]}"
  fewer, alone = f"--conditions={','.join(KNOCKOUTS)}", alone.loc[KNOCKOUTS]
  flags = (address, "--num_processes=2", "--batch_size=2", fewer)
  with contextlib.ExitStack() as running:
    first, second = both = [
      start_sweep(tmp_path, *flags, f"--process_id={it}") for it in (0, 1)
    ]
    for process in both:
      running.callback(process.kill)
    finished = {}
    while sum(it.device == "cpu:0" for it in finished.values()) < 2:
      assert first.poll() is None
      time.sleep(0.05)
      finished = store.read(tmp_path).entries
    first.kill()
    assert second.wait() == 0
  assert len(finished) <= len(store.read(tmp_path).entries) < len(alone)
  assert cli.main([*SWEEP, fewer, f"--output_dir={tmp_path}"]) == 0
  assert finished.items() <= store.read(tmp_path).entries.items()
  found = episodes(tmp_path)
  assert found.index.equals(alone.index)
  assert (found["outcome"] == alone["outcome"]).mean() >= 0.95
  assert found["device"].nunique() == 3  # Each process's, and the rerun's.


@pytest.mark.parametrize(
  ("flags", "message"),
  [
    (["--num_processes=2"], "need --coordinator_address"),
    (["--coordinator_address=auto", "--process_id=0"], "HOST:PORT"),
    (["--coordinator_address=127.0.0.1"], "use HOST:PORT"),
    (["--coordinator_address=127.0.0.1:1"], "needs --num_processes"),
    (
      [
        "--coordinator_address=127.0.0.1:1",
        "--num_processes=2",
        "--process_id=2",
      ],
      "from 0 to 1",
    ),
  ],
)
def test_half_a_cluster_is_refused(flags, message, capsys):
  assert cli.main(["knockout", *flags]) == 2
  assert message in capsys.readouterr().err


def measure(checkpoint, file):
  """Saves what must not depend on the devices, and checks how it was spread."""
  found, count = {}, jax.device_count()
  for shards in {1, min(2, count)}:
    os.environ["VLATRACE_WEIGHT_SHARDS"] = str(shards)
    policy = models.load(checkpoint, openpi_config="pi05_libero")
    actor = acting.Actor(policy, 1)
    queries = [
      families.query(policy, f"gen_no_text@{i}", seed=i) for i in range(3)
    ]
    found[f"actions{shards}"] = actor.act(queries)
    rows = {0: actor.row(queries[0])}
    _, batch = next(batching.batches(rows, 1, count // shards))
    text = actor.program.lower(actor.weights, *batch).compile().as_text()
    assert bool(re.search(COLLECTIVE, text)) == (shards > 1)
    # Split by heads, only the residual stream is ever summed or moved.
    exchanged = re.findall(rf"(\d+)\]\S* (?:{COLLECTIVE})\S*\(", text)
    widths = {toy.CONFIG.language.width, toy.CONFIG.expert_width}
    assert {int(width) for width, _ in exchanged} == (
      widths if shards > 1 else set()
    )
    largest = actor.weights.language.gate_up[...]
    # Even outside `over_rows`, as with one replica, cuDNN must be told.
    is_split = jax.jit(lambda weight: devices_lib.is_split(2 * weight[0]))
    assert is_split(largest) == (shards > 1)
    assert len(largest.devices()) == count
    assert largest.addressable_data(0).size == largest.size // shards
  x, y = np.random.RandomState(0).randn(2, 5, 24, 6).astype(np.float32)
  bank = banks.Bank(
    list(map(str, range(24))), range(5), {"x": x, "y": x + y}, {}
  )
  assert len(comparing._products(comparing._over_devices(x)).devices()) == count
  comparer = comparing.Comparer([str(it % 6) for it in range(24)], 0)
  views = comparing.View.all_of(bank).values()
  found["cka"] = pandas.DataFrame(comparer.by_layer(*views)).to_numpy(float)
  found["mean"] = list(comparer.over_layers(*views).values())
  np.savez(file, **found)


@pytest.mark.slow
def test_replicas_exchange_nothing_and_splitting_changes_no_result(
  checkpoint, tmp_path
):
  assert start([__name__, checkpoint, tmp_path / "4.npz"], 4).wait() == 0
  measure(checkpoint, tmp_path / "1.npz")
  one, four = np.load(tmp_path / "1.npz"), np.load(tmp_path / "4.npz")
  np.testing.assert_allclose(four["actions2"], one["actions1"], atol=1e-4)
  for name in one:
    np.testing.assert_allclose(four[name], one[name], atol=1e-5)


if __name__ == "__main__":
  compilation.keep_programs()
  measure(*sys.argv[1:])
