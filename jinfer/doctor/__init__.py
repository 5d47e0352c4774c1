"""The tests of `jinfer doctor`, which tell bad hardware from bad software. `runner` runs them in `worker` processes."""
