"""Looking at a run from outside: plots, generation and evaluation."""
