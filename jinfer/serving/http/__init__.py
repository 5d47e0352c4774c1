"""The HTTP server, for the clients of llama-server, OpenAI and Anthropic."""
