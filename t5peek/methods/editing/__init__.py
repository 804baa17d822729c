"""Methods that change what a model answers about a subject, by editing an encoder feed-forward sublayer."""
