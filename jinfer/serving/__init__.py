"""The engine's entry points: gRPC, HTTP and batch jobs. They translate requests, and hold no logic of generation."""
