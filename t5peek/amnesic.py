"""`python -m t5peek.amnesic`"""

from t5peek.cli.main import launch
from t5peek.studies.amnesic_probing.config import COMMAND

if __name__ == "__main__":
    launch(COMMAND)
