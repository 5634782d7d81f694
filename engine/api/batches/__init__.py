"""Files of requests: `run-batch`, /v1/files and /v1/batches."""
