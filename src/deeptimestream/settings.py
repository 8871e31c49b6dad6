"""Everything that decides which model comes out of a log. How it is run is decided elsewhere."""

from datetime import date
from numbers import Real
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from deeptimestream.errors import InputError
from deeptimestream.units import seconds_in

# Each base's class in `nn/bases`. They are listed here, so that `--help` need not load PyTorch.
BASE_CLASSES = {
    "dnn": "dnn:DNN",
    "wide-deep": "wide_deep:WideDeep",
    "pnn": "pnn:PNN",
    "din": "din:DIN",
    "dien": "dien:DIEN",
    "dcn": "dcn:DCN",
    "transformer": "transformer:Transformer",
}
if TYPE_CHECKING:
    BaseChoice = str
else:
    BaseChoice = Literal[*BASE_CLASSES, "own"]
Dynamics = Literal["jump", "neural", "simple", "fixed-step", "none"]
Fusion = Literal["add", "concat"]
NO_STREAM = "none"  # the dynamics of a base alone


def _as_text(value: object) -> object:
    """Times as Python and TOML give them, and lists of names."""
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return str(value) if isinstance(value, date | Real) and not isinstance(value, bool) else value


class Settings(BaseModel):
    """Each field is a keyword of `dts.train`, an option of `dts train` and a key of `--config`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    base: BaseChoice = Field("din", description="The base model; own is a custom one, in Python.")
    dynamics: Dynamics = Field(
        "jump", description="How the time stream evolves; none trains the base alone."
    )
    fusion: Fusion = Field(
        "add", description="How the time stream is combined with the embeddings."
    )
    embedding_size: int = Field(18, ge=1, le=512, description="Width of one embedding.")
    fields: Literal["auto", "summed", "separate"] = Field(
        "auto", description="Sum attribute embeddings or keep them apart; auto goes by the base."
    )
    max_history: int = Field(
        100, ge=1, le=10_000, description="Most recent clicks in a user's history."
    )
    history: Literal["clicks", "shown"] = Field(
        "clicks", description="shown also puts what a user was shown and skipped in the history."
    )
    item_stream: bool = Field(True, description="Give jump dynamics each item's recent traffic.")
    item_pairs: bool = Field(
        True, description="In a log of clicks, give jump counts of which items go together."
    )
    counts: Annotated[str, BeforeValidator(_as_text)] = Field(
        "auto", description="More counters for jump, such as author,user+device; or auto, or none."
    )
    slate: bool = Field(
        False, description="For re-ranking: judge an item against the others in its request."
    )
    feedback_delay: Annotated[float, BeforeValidator(seconds_in)] = Field(
        0.0, ge=0, le=1e9, description="How long a click takes to be known: seconds, or 5m, 2h, 1d."
    )

    split: Literal["time", "last"] = Field(
        "time", description="Hold out the newest events (time), or each user's last ones (last)."
    )
    valid_from: Annotated[str | None, BeforeValidator(_as_text)] = Field(
        None, description="When validation begins, such as 2027-01-15; by default, at 80%."
    )
    test_from: Annotated[str | None, BeforeValidator(_as_text)] = Field(
        None, description="When the test begins; by default, at 90% of the events."
    )
    negatives: Literal["uniform", "concurrent"] = Field(
        "uniform",
        description="For a log of clicks alone: sample from all items, or from concurrent clicks.",
    )
    protocol: Literal["default", "paper"] = Field(
        "default", description="paper copies the split, ties and negatives of DIN's original code."
    )
    leak_check: bool = Field(True, description="Refuse a log that gives its own labels away.")

    train_negatives: int | None = Field(
        None, ge=1, le=1000, description="Negatives for each click; 4, or more for a rare target."
    )
    guide_weight: float = Field(0.5, ge=0, description="λ, the weight of the guide loss.")
    time_free_guide: bool = Field(
        False, description="For ablations: compute the guide loss from histories, without time."
    )
    epochs: int = Field(20, ge=0, description="The most passes over the training period.")
    patience: int = Field(
        3, ge=1, description="Stop after this many epochs with no gain on validation."
    )
    batch_size: int | None = Field(
        None, ge=1, description="Samples in each step; by default it grows with the log."
    )
    learning_rate: float = Field(
        0.01, gt=0, description="Learning rate of the dense layers (Adam)."
    )
    embedding_rate: float = Field(
        0.1, gt=0, description="Learning rate of the embeddings (row-wise Adagrad)."
    )
    embedding_decay: float = Field(3.0, ge=0, description="L2 penalty on each use of an embedding.")
    id_dropout: float = Field(
        0.05, ge=0, lt=1, description="Share of ids replaced by the unknown id in training."
    )
    recency: float | None = Field(
        None,
        ge=0,
        le=20,
        description="The newest rows weigh exp(recency) times the oldest; 1 or 3, by the log.",
    )
    seed: int = Field(0, ge=0, lt=2**63, description="Random seed; the same one reproduces a run.")

    @property
    def has_test_period(self) -> bool:
        """Whether every held-out event is later than every training event."""
        return self.split == "time" and self.protocol != "paper"

    @property
    def ranks_catalogue(self) -> bool:
        """Whether a log of clicks is trained for the top of the whole catalogue."""
        return self.negatives == "uniform" and self.protocol != "paper"

    @model_validator(mode="after")
    def _go_together(self) -> Self:
        if (self.valid_from, self.test_from) != (None, None) and not self.has_test_period:
            raise ValueError("--valid-from and --test-from need --split time, and no --protocol")
        if self.counts not in ("auto", "none", "") and self.dynamics != "jump":
            raise ValueError("only --dynamics jump reads counts: leave out --counts")
        if self.protocol == "paper" and self.negatives != "uniform":
            raise ValueError("--protocol paper draws its own negatives: leave out --negatives")
        return self

    @classmethod
    def of(cls, /, **values: Any) -> Self:
        """Like the constructor, but a bad name or value raises `InputError`."""
        try:
            return cls(**values)
        except ValidationError as error:
            first = error.errors()[0]
            name = ".".join(map(str, first["loc"]))
            if first["type"] == "extra_forbidden":
                known = ", ".join(cls.model_fields) + " (--no-refit is only an option)" * (
                    name == "refit"
                )
                raise InputError(f"There is no setting {name!r}. Choose from: {known}.") from None
            where = f"{name} = {first['input']!r}: " if name else ""
            raise InputError(f"{where}{first['msg'].removeprefix('Value error, ')}.") from None
