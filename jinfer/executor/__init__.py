"""Runs batches on the devices: the model, the sampler and the drafters."""
