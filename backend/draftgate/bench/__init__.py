"""`draftgate bench`: what a step costs, and what speculation gains from end to end."""
