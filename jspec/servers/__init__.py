"""Servers that run the target: vLLM, SGLang, llama-server, or any other with OpenAI's API."""
