"""What a run stores: its directory, lock, identity and finished steps, and how several hosts share them."""
