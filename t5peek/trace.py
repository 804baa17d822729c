"""`python -m t5peek.trace`"""

from t5peek.cli.main import launch
from t5peek.studies.causal_tracing.config import COMMAND

if __name__ == "__main__":
    launch(COMMAND)
