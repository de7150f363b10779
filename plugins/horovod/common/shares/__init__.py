"""An optimizer's state in shares: the part that all frameworks have in common."""
