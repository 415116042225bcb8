"""Plain descriptions of architectures. Imports no torch."""
