"""Devices, and the plan of what they hold."""
