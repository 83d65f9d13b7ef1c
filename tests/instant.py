"""Sweeps that plan and store as usual, but compile and simulate nothing."""

from vlatrace_jax.runs import job
from vlatrace_jax.storage import store


def skip_rollouts(monkeypatch):
  """Makes every episode that a folder lacks succeed at its first step."""

  def store_missing(self):
    suites = {part.name: part.suite for part in self._plan.suites}
    self._writer.add(
      store.Entry(
        *key,
        outcome="success",
        steps=1,
        hand_x=0.0,
        hand_y=0.0,
        hand_z=0.0,
        device="cpu",
        error="",
        start=suites[key.suite].fingerprint(key.task, key.trial),
        run=self._run_number,
      )
      for key in self._books.missing
    )

  monkeypatch.setattr(job._Job, "run", store_missing)
