"""Shows how far a sweep is: a bar on a terminal, lines in a log."""

import logging
import sys
import time

import tqdm

_SECONDS_BETWEEN_LINES = 30

_log = logging.getLogger(__name__)


class Meter:
  """Counts episodes. Those under way count by their steps towards the limit."""

  def __init__(self, total: int):
    self._total, self._finished = total, 0
    self._started = time.monotonic()
    self._last_line = -float("inf")
    self._bar = None
    if sys.stderr.isatty() and _log.isEnabledFor(logging.INFO):
      self._bar = tqdm.tqdm(
        total=total, leave=False, bar_format="{percentage:3.0f}% |{bar}| {desc}"
      )

  def update(self, finished: int, under_way: float) -> None:
    """Adds newly finished episodes."""
    self._finished += finished
    now, done = time.monotonic(), self._finished + under_way
    elapsed = now - self._started
    left = elapsed * (self._total - done) / max(done, 1e-9)
    line = (
      f"{self._finished}/{self._total} episodes, "
      f"{tqdm.tqdm.format_interval(elapsed)} elapsed, about "
      f"{tqdm.tqdm.format_interval(left)} left"
    )
    if self._bar is not None:
      self._bar.n = done
      self._bar.set_description_str(line)
    elif now - self._last_line >= _SECONDS_BETWEEN_LINES or done >= self._total:
      self._last_line = now
      _log.info(line)

  def close(self) -> None:
    """Clears the bar."""
    if self._bar is not None:
      self._bar.close()
