"""Picks a step's samples from the rollout and the learner, and stores them for `show` and the report."""
