"""`python -m t5peek.explain`"""

from t5peek.cli.main import launch
from t5peek.studies.explanation.config import COMMAND

if __name__ == "__main__":
    launch(COMMAND)
