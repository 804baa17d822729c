"""`python -m t5peek.causal`"""

from t5peek.cli.main import launch
from t5peek.studies.corpus_effects.config import COMMAND

if __name__ == "__main__":
    launch(COMMAND)
