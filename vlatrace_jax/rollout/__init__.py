"""Plays episodes in batches of slots, refilling each as its episode ends."""

from vlatrace_jax.rollout.episodes import Ending
from vlatrace_jax.rollout.episodes import Episode
from vlatrace_jax.rollout.episodes import Round
from vlatrace_jax.rollout.episodes import Scene
from vlatrace_jax.rollout.pipeline import play
from vlatrace_jax.rollout.pipeline import play_scenes

__all__ = ["Ending", "Episode", "Round", "Scene", "play", "play_scenes"]
