"""`python -m t5peek.importance`"""

from t5peek.cli.main import launch
from t5peek.studies.unit_importance.config import COMMAND

if __name__ == "__main__":
    launch(COMMAND)
