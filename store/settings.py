"""The host's settings, each read from an environment variable MOTIONBOARD_<NAME>."""

from dataclasses import replace
from pathlib import Path
from typing import Literal, Self

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from motionboard.evaluator.benchmark import get_default_home
from motionboard.evaluator.inference_cost import CODE_LIMITS, Limits
from motionboard.store.errors import InvalidInput
from motionboard.store.urls import is_secure_url, parse_sender_address, parse_smtp_url

_DEPENDENCIES = {
    "smtp_url": ("mail_from", "public_url"),
    "mail_from": ("smtp_url",),
    "oidc_issuer": ("oidc_client_id", "public_url"),
    "oidc_client_id": ("oidc_issuer",),
    "oidc_client_secret": ("oidc_issuer",),
}

SignupMode = Literal["open", "invited", "closed"]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="MOTIONBOARD_", env_ignore_empty=True, frozen=True, hide_input_in_errors=True
    )

    home: Path = Field(default_factory=get_default_home)
    database_url: str | None = Field(default=None, pattern=r"^(postgresql(\+psycopg)?|sqlite)://")
    broker_url: str | None = Field(default=None, pattern=r"^rediss?://")
    storage_url: str | None = Field(default=None, pattern=r"^s3://[^/]+")
    public_url: str | None = Field(default=None, pattern=r"^https?://[^/\s]+/?$")
    log_format: Literal["text", "json"] = "text"
    metrics_token: SecretStr | None = Field(default=None, min_length=16)
    contact: str | None = None
    signup: SignupMode = "open"
    smtp_url: SecretStr | None = None
    mail_from: str | None = None
    oidc_issuer: str | None = None
    oidc_client_id: str | None = None
    oidc_client_secret: SecretStr | None = None
    oidc_name: str = "single sign-on"
    scores_per_day: PositiveInt = 20
    refusals_per_day: PositiveInt = 100
    steers_per_minute: PositiveInt = 120
    large_file_days: float | None = Field(default=None, ge=0, le=36500)
    large_file_mb: PositiveFloat = 100
    model_memory_mb: int = Field(default=Limits.memory_mb, ge=1000)
    model_seconds_per_window: PositiveFloat = Limits.seconds_per_window
    training_budget_minutes: PositiveInt = 2880
    code_libraries: str = ""
    spare_sandbox: bool = True
    datasets_directory: Path | None = None
    dataset_limit_gb: float = Field(default=200, gt=0, le=10**6)

    @property
    def dataset_limit_bytes(self) -> int:
        return round(self.dataset_limit_gb * 10**9)

    @property
    def model_limits(self) -> Limits:
        return Limits(self.model_memory_mb, self.model_seconds_per_window)

    @property
    def code_limits(self) -> Limits:
        """The defaults for code, except where the host has set a limit for all models."""
        names = self.model_fields_set & {"model_memory_mb", "model_seconds_per_window"}
        values = {name.removeprefix("model_"): getattr(self, name) for name in names}
        return replace(CODE_LIMITS, **values)

    @property
    def contact_text(self) -> str:
        return self.contact or "this site's admins"

    def build_url(self, path: str, default_origin: str = "") -> str:
        """Return the absolute URL of `path`, using `default_origin` if `public_url` is unset."""
        return (self.public_url or default_origin).rstrip("/") + path

    @field_validator("home", "datasets_directory")
    @classmethod
    def _resolve_directory(cls, directory: Path | None) -> Path | None:
        return directory and directory.expanduser().absolute()

    @field_validator("smtp_url")
    @classmethod
    def _validate_smtp_url(cls, url: SecretStr | None) -> SecretStr | None:
        if url:
            parse_smtp_url(url.get_secret_value())
        return url

    @field_validator("mail_from")
    @classmethod
    def _validate_mail_from(cls, sender: str | None) -> str | None:
        if sender:
            parse_sender_address(sender)
        return sender

    @field_validator("oidc_issuer")
    @classmethod
    def _validate_oidc_issuer(cls, issuer: str | None) -> str | None:
        if issuer and not is_secure_url(issuer):
            raise ValueError("must be an https:// URL, or an http:// one on this machine")
        return issuer and issuer.rstrip("/")

    @model_validator(mode="after")
    def _validate_dependencies(self) -> Self:
        for name, required in _DEPENDENCIES.items():
            missing = [
                _format_variable_name(other) for other in required if not getattr(self, other)
            ]
            if getattr(self, name) and missing:
                raise ValueError(
                    f"{_format_variable_name(name)} needs {' and '.join(missing)} to be set too"
                )
        return self


def load_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        # Values are left out, since a URL may hold a password.
        messages = (
            ": ".join(
                [
                    *map(_format_variable_name, detail["loc"][:1]),
                    detail["msg"].removeprefix("Value error, "),
                ]
            )
            for detail in error.errors()
        )
        raise InvalidInput(f"{'. '.join(messages)}.") from None


def _format_variable_name(name: object) -> str:
    return f"MOTIONBOARD_{str(name).upper()}"
