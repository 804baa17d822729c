"""`python -m t5peek.gradients`"""

from t5peek.cli.main import launch
from t5peek.studies.gradient_maps.config import COMMAND

if __name__ == "__main__":
    launch(COMMAND)
