"""Ways to run a model on a batch. `base.py` states the contract, and `select.py` chooses one for a loaded base."""
