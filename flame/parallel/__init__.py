"""The mesh, and one file for each way of spreading a model over it."""
