"""`draftgate bench`: what a step costs, and what speculative decoding gains from end to end."""
