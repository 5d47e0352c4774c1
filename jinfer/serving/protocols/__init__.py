"""The JSON APIs. Each turns a body into the engine's requests, and their deltas into JSON. None uses the network."""
