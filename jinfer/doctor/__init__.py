"""Tests that tell bad hardware from bad software. `examination` runs them in processes of `program`."""
