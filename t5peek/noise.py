"""`python -m t5peek.noise`"""

from t5peek.cli.main import launch
from t5peek.studies.noise_injection.config import COMMAND

if __name__ == "__main__":
    launch(COMMAND)
