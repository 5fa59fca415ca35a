"""The routes of llama-server's own that editors use."""
