"""From a model and questions to graded answers, scores and intervals."""
