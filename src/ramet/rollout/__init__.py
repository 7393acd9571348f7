"""Rollouts for RL trainers. `ramet.rollout.trl` holds the adapter for TRL."""

from ramet.rollout.importance import Mismatch, importance_weights

__all__ = ["Mismatch", "importance_weights"]
