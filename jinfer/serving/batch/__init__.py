"""A file of requests to a file of results, in the formats of OpenAI's batch API."""
