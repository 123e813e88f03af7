"""The checks that `edgekit demo` runs to report whether a machine works."""
