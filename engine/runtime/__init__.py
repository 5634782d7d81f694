"""The worker: slots, batches, graphs and sampling on one device."""
