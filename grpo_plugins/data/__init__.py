"""Makes the files that verl trains on. Importing the package itself loads no optional dependency."""
