"""`python -m t5peek.finetune`"""

from t5peek.cli.main import launch
from t5peek.studies.finetuning.config import COMMAND

if __name__ == "__main__":
    launch(COMMAND)
