"""The code that runs inside the sandbox, where only the standard library can be imported."""
