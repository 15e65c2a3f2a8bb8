"""A teacher on the learner's GPUs: another model, or the student itself with a hint."""
