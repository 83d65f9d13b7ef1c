"""Rolls out episodes in slots, and refills each as its episode ends."""

from vlatrace_jax.runtime.rollout.episodes import Episode
from vlatrace_jax.runtime.rollout.episodes import EpisodeResult
from vlatrace_jax.runtime.rollout.episodes import Round
from vlatrace_jax.runtime.rollout.episodes import SceneEpisodes
from vlatrace_jax.runtime.rollout.pipeline import run
from vlatrace_jax.runtime.rollout.pipeline import run_scenes

__all__ = [
  "Episode",
  "EpisodeResult",
  "Round",
  "SceneEpisodes",
  "run",
  "run_scenes",
]
