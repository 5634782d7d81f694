"""Finds a model's files, and copies their tensors into a decoder."""
