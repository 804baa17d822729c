"""`python -m t5peek.export`"""

from t5peek.cli.main import launch
from t5peek.studies.exporting.config import COMMAND

if __name__ == "__main__":
    launch(COMMAND)
