"""Sends a task's prompts under each setting, in this process or to a server, and stores the answers."""
