"""Text in and text out: tokenizers, chat templates and the pieces of a streamed reply. Nothing here needs JAX."""
