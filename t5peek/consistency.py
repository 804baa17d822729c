"""`python -m t5peek.consistency`"""

from t5peek.cli.main import launch
from t5peek.studies.paraphrase_consistency.config import COMMAND

if __name__ == "__main__":
    launch(COMMAND)
