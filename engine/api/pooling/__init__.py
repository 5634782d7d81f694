"""Embeddings, scores of pairs and reranking, in the shapes of OpenAI, vLLM and Cohere."""
