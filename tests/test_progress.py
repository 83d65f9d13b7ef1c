"""The time that a sweep says is left."""

import logging
import types

import jax
import numpy as np

from vlatrace_jax.runs import progress


def test_the_time_left_leaves_out_starting_and_compiling(monkeypatch, caplog):
  clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
  monkeypatch.setattr(progress, "time", clock)
  monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
  caplog.set_level(logging.INFO, progress.__name__)
  meter = progress.Meter(total=100)

  def line_after(seconds, finished):
    clock.now += seconds
    meter.update(finished, under_way=0.0)
    return caplog.messages[-1]

  assert line_after(40, finished=1) == "1/100 episodes, 00:40 elapsed"
  assert "left" not in line_after(2, finished=4)
  jax.jit(lambda x: x + 1)(np.ones(2))
  assert "left" not in line_after(30, finished=1)
  # Twelve episodes have taken six seconds, and 86 are to come.
  assert line_after(4, finished=8).endswith("01:16 elapsed, about 00:43 left")
