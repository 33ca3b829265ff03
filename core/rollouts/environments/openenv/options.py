"""Where a server is, and how its fields map to a conversation."""

from typing import Any
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from ....common.errors import InvalidInputError
from ....common.records import Input

_SCHEMES = {"http": "ws", "https": "wss", "ws": "ws", "wss": "wss"}


class OpenEnvOptions(Input):
    url: str = Field(description="The server, such as http://127.0.0.1:8000.")
    system: str = Field(default="", description="The rules, as the policy is told them.")
    action_field: str = Field(default="message", description="The field for a reply, or * if a reply is JSON.")
    action_extras: dict[str, Any] = Field(default={}, description="Further fields of every action.")
    text_fields: list[str] = Field(default=[], description="What the policy sees. Left out: every text field.")
    stats_fields: list[str] = Field(default=[], description="Kept as statistics. Left out: every number.")
    task_field: str = Field(default="", description="The reset's field for the task. Left out: only a seed is sent.")
    task_names: list[str] = Field(default=["episode"], min_length=1, description="For the tasks that it makes.")
    reset_extras: dict[str, Any] = Field(default={}, description="Further fields of every reset.")
    turns: int | None = Field(default=None, ge=1, description="End an episode then, if the server has not.")
    refused_reward: float | None = Field(
        default=None, description="An action that is not valid ends the episode with this. Left out: fails it."
    )
    most_at_once: int = Field(default=1, ge=1, le=1024, description="The server's max_concurrent_envs.")
    timeout_seconds: float = Field(default=60, gt=0, le=86400, description="The longest that an answer may take.")
    wait_seconds: float = Field(
        default=60, ge=0, le=86400, description="How long to wait for one that is down or full."
    )

    @field_validator("url")
    @classmethod
    def _its_socket(cls, url: str) -> str:
        try:
            parts = urlsplit(url.strip())
            sound = parts.scheme in _SCHEMES and bool(parts.hostname) and parts.port != 0
        except ValueError:
            sound = False
        if not sound:
            raise InvalidInputError("url is not an address. Write one such as http://127.0.0.1:8000.")
        if "@" in parts.netloc:
            raise InvalidInputError("url holds a user name or a password, which every run would store. Take it out.")
        path = parts.path.rstrip("/").removesuffix("/ws") + "/ws"
        return parts._replace(scheme=_SCHEMES[parts.scheme], path=path, fragment="").geturl()


def _preset(name: str, default: Any) -> Any:
    field = OpenEnvOptions.model_fields[name]
    return Field(default=default, description=(field.description or "").partition(" Left out:")[0])


class MindFlayerOptions(OpenEnvOptions):
    system: str = _preset(
        "system", "You play a suspect in a fictional game. Answer the investigators so that their suspicion stays low."
    )
    text_fields: list[str] = _preset("text_fields", ["eleven_response", "will_response", "max_response"])
    stats_fields: list[str] = _preset("stats_fields", ["game_status", "tom_score", "combined_suspicion"])
    task_field: str = _preset("task_field", "task_id")
    task_names: list[str] = Field(default=["easy"], min_length=1, description="Each a difficulty[:scenario].")
