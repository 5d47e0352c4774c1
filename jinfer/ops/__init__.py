"""The ops that layers call: their types, their signatures and their plain-JAX references.

A function marked `@op` runs on its batch's back end. `backend.py` lists all that a back end provides.
"""
