"""What `train` and the trainer tell each other about a stop. They share only the run folder and the log."""

STOP_FILE = "STOP"
"""The file in the run folder that asks the trainer to save and stop."""
UNSAVED_STEP = "grpo-plugins: a stop from now on saves the finished steps"
NOT_SAVED = "Nothing could be saved"
"""The opening words of the note on the error of a run that stopped, and could not save its finished steps."""
