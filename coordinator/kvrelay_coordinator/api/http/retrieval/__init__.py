"""Embeddings and reranking, in the shapes of OpenAI, llama-server, Jina and TEI."""
