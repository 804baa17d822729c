"""The settings of `studies.find_circuit`, and the macros of its command."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from t5peek.cli.options import Limit, ModelOptions, OptionalPath, OutputOptions, RelationOptions
from t5peek.cli.spec import CommandSpec
from t5peek.common.errors import UserError
from t5peek.common.settings import Items, UniqueItems
from t5peek.evaluation.settings import MAX_SEED_COUNT, SeedSettings

MAX_DRAWN_EDGES = 200


class CircuitSettings(SeedSettings):
    """The keywords of `studies.find_circuit`."""

    circuit_fraction: float = Field(
        0.05, ge=0, le=1, description="The fraction of all edges in the circuit that is reported and drawn."
    )
    edge_fractions: UniqueItems[Annotated[float, Field(ge=0, le=1)]] = Field(
        (0.0005, 0.002, 0.01, 0.2),
        max_length=100,
        description="Further circuit sizes on the faithfulness curve, which always has 0 and 1.",
    )
    integration_steps: int = Field(
        5, ge=1, le=1000, description="The number of gradients between the corrupted and the clean embeddings."
    )
    held_out_fraction: float = Field(
        0.5,
        ge=0,
        le=0.99,
        description="The fraction of the groups of pairs that measures faithfulness and scores no edge. 0: all pairs "
        "do both, which overstates faithfulness.",
    )
    pair_count: int = Field(
        64, ge=2, le=100_000, description="The most pairs that are built from relations. Given pairs are all used."
    )
    random_seeds: int = Field(
        2, ge=1, le=MAX_SEED_COUNT, description="The number of random edge orders that the random curve is the mean of."
    )
    drawn_edges: int = Field(
        40,
        ge=1,
        le=MAX_DRAWN_EDGES,
        description="The number of strongest edges in the drawing, before it is made connected.",
    )


class CircuitOptions(CircuitSettings, OutputOptions, RelationOptions, ModelOptions):
    """The macros of `python -m t5peek.circuit`."""

    pairs: OptionalPath = Field(
        None,
        description="A file with the columns question, answer, corrupted_question and corrupted_answer. None: pairs "
        "from PATTERNS and FACTS, or without those from a built-in list of capitals.",
    )
    relations: Items[str] | None = Field(
        None, description="The relations whose pairs are pooled. None: all that PATTERNS and FACTS have."
    )
    limit: Limit = Field(None, description="Use only the first N pairs of PAIRS, or facts of each relation. None: all.")

    @model_validator(mode="after")
    def _check_pair_source(self) -> Self:
        unused = [name.upper() for name in ("patterns", "facts", "relations") if getattr(self, name)]
        if self.pairs and unused:
            raise UserError(f"PAIRS and {unused[0]} are both set. Give a file of pairs, or relations.")
        return self


COMMAND = CommandSpec(
    name="circuit",
    description="Find the edges between heads and feed-forward sublayers that carry a behaviour.",
    options=CircuitOptions,
    implementation="t5peek.studies.circuit_discovery.command:CircuitCommand",
)
