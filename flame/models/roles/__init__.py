"""Finding what each parameter of a language model does, from the model itself.

`parts.py` reads the roles off the built model. `probes.py` runs a small copy, to find and prove the
parameters that multiply each residual branch and the logits. `growth.py` builds the model at other
sizes, to see how its own rule for initial weights depends on them.
"""
