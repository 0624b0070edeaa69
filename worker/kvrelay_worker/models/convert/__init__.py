"""The importer that writes a safetensors model as a GGUF file."""
