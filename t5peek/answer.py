"""`python -m t5peek.answer`"""

from t5peek.cli.main import launch
from t5peek.studies.answering.config import COMMAND

if __name__ == "__main__":
    launch(COMMAND)
