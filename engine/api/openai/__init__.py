"""OpenAI's protocol: its bodies, their translation into requests, and its replies."""
