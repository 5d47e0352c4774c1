from tests import levels

# These need JAX 0.11.2 or later, and `scripts/test` gives them an environment of their own.
collect_ignore_glob = [] if levels.INTERPRETED else ["*"]
