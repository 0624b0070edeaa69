"""llama.cpp behind checked calls. No other package imports llama_cpp."""
