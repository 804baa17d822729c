"""HTML views that a notebook displays and a report embeds. They need no network, and users' text stays text."""
