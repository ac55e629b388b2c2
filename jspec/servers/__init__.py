"""Servers that run the target: vLLM, SGLang, llama-server, or any other that speaks OpenAI's API."""
