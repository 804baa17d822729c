"""`python -m t5peek.circuit`"""

from t5peek.cli.main import launch
from t5peek.studies.circuit_discovery.config import COMMAND

if __name__ == "__main__":
    launch(COMMAND)
