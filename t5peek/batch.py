"""`python -m t5peek.batch`"""

from t5peek.cli.main import launch
from t5peek.studies.paper_claims.config import COMMAND

if __name__ == "__main__":
    launch(COMMAND)
