"""Runs a file of requests and writes a file of results, in the formats of OpenAI's Batch API."""
