"""`python -m t5peek.edit`"""

from t5peek.cli.main import launch
from t5peek.studies.knowledge_editing.config import COMMAND

if __name__ == "__main__":
    launch(COMMAND)
