"""Pairs for the tiny model. With the default split, each pass has one batch of four."""

SUBJECTS = ["Peru", "Chile", "Iran", "Mali", "Cuba", "Spain", "Japan", "Nepal"]
OBJECTS = ["Lima", "Rome", "Oslo", "Bern", "Riga", "Kiev", "Doha", "Baku"]
# A pair's two questions may have different token counts.
PAIRS = [
    (f"Where is {SUBJECTS[index]}?", OBJECTS[index], f"Where is {SUBJECTS[index - 1]}?", OBJECTS[index - 1])
    for index in range(8)
]
EQUAL_LENGTH_PAIRS = [(f"{subject} the?", "is", f"{subject} of?", "in") for subject in SUBJECTS]
FAST_SETTINGS = {"integration_steps": 2, "edge_fractions": [], "circuit_fraction": 0.2, "random_seeds": 1}
