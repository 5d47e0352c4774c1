"""One file for each API: a JSON body becomes requests, and their deltas become JSON. None knows of the network."""
