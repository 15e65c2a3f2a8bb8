"""Data from several files and sources: how verl reads it, draws from it and scores it."""
