"""The back ends, which implement the ops. `registry.py` chooses one, and no other package asks which it has."""
