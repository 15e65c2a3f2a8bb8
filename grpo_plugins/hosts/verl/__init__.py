"""The adapter for verl."""

# A Ray worker may unpickle one of our classes before anything imports verl. Importing it here runs our entry point
# first, so that it never meets a half-imported module.
import verl  # noqa: F401
