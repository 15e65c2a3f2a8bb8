"""Generated tasks with tiny models, so that a first run needs no download."""
