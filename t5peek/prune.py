"""`python -m t5peek.prune`"""

from t5peek.cli.main import launch
from t5peek.studies.pruning.config import COMMAND

if __name__ == "__main__":
    launch(COMMAND)
