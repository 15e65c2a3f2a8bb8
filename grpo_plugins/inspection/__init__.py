"""What shows the inside of a run: its stored samples, and the signs that it is going wrong."""
