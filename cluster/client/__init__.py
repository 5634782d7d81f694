"""The Python client, and its actor in the cluster."""
