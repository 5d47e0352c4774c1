"""The scheduler, the jitted steps and the sampler."""
