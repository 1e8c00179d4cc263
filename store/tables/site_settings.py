"""Settings that admins change while the site runs."""

from sqlalchemy.orm import Mapped, mapped_column

from motionboard.store.tables.base import Base


class SiteSetting(Base):
    """A site-wide value. It takes precedence over any field of `Settings` with the same name."""

    __tablename__ = "site_settings"

    name: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[str]
