"""The engine as a service: gRPC, HTTP and batch jobs. They translate, and hold no logic of generation."""
