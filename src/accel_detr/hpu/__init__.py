"""The Intel Gaudi backend. Importing this package imports no torch, so that `mode` can be used first."""
