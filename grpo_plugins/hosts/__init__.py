"""One adapter per trainer. Nothing outside this package imports a host."""
