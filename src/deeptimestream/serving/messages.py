"""The bodies of requests and responses.

Values marked `Raw` are described for the OpenAPI page, and checked once, by the scorer.
"""

from typing import Annotated, Any, NotRequired, TypeVar

from pydantic import BaseModel, ConfigDict, Field, SkipValidation, StrictInt, with_config
from typing_extensions import TypedDict

Value = TypeVar("Value")
Raw = Annotated[Value, SkipValidation]
Id = str | int
Timestamp = Annotated[str | int | float, Field(description="Unix time, or ISO 8601 text.")]
with_attributes = with_config(ConfigDict(extra="allow"))


@with_attributes
class Candidate(TypedDict):
    """Further fields are attributes and context that hold for this candidate."""

    item_id: Id


@with_attributes
class PastEvent(Candidate):
    """A model trained on impressions requires `label`, and one of typed events their type."""

    timestamp: Timestamp
    label: NotRequired[int]


@with_attributes
class NewEvent(PastEvent):
    """A row of the log. Further fields are its context, and attributes of its item and user."""

    user_id: Id | None
    event_id: NotRequired[Id]


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _UserRequest(_Request):
    user_id: Raw[Id | None] = Field(description="Null or empty for an anonymous visitor.")
    timestamp: Raw[Timestamp | None] = Field(None, description="By default, the server's clock.")
    context: dict[str, Any] | None = None
    history: list[Raw[PastEvent]] | None = Field(None, description="Replaces the user's events.")
    profile: dict[str, Any] | None = Field(None, description="Attributes of the user.")
    target: str | None = Field(None, description="One of several objectives, to score or rank by.")


class ScoreRequest(_UserRequest):
    items: list[Raw[Id | Candidate]]


class RankRequest(_UserRequest):
    top: StrictInt = Field(10, ge=1)


class EventsRequest(_Request):
    events: list[Raw[NewEvent]]


@with_attributes
class Scores(TypedDict):
    """With several objectives, `/v1/score` also has a `score_<name>` list for each."""

    scores: list[float]


class Ranking(Scores):
    items: list[str]


class Acknowledgement(TypedDict):
    accepted: int
    upgraded: int
    repeated: int
    filtered: int
    ignored: list[str]


class Health(TypedDict):
    status: str
    training_cutoff: str
    newest_event: str
    stored_events: int
    durable: bool


class Refusal(TypedDict):
    detail: str
