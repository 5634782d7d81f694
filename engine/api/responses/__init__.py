"""OpenAI's Responses protocol, and the store that lets one response follow another."""
