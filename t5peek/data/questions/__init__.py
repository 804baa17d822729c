"""Questions, their readers, and the metrics that compare predictions with answers."""
