"""Tasks: prompts, and what an answer to each is worth."""
