"""Plays episodes in batches of slots, refilling each as its episode ends."""

from vlatrace_jax.runtime.rollout.episodes import Episode
from vlatrace_jax.runtime.rollout.episodes import EpisodeResult
from vlatrace_jax.runtime.rollout.episodes import Round
from vlatrace_jax.runtime.rollout.episodes import Scene
from vlatrace_jax.runtime.rollout.pipeline import play
from vlatrace_jax.runtime.rollout.pipeline import play_scenes

__all__ = ["Episode", "EpisodeResult", "Round", "Scene", "play", "play_scenes"]
