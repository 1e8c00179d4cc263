"""Remove the settings' passwords from other libraries' error messages."""

import os
import re
from urllib.parse import unquote


def redact_secrets(text: str) -> str:
    """Mask each secret and its fragments: a URL parser splits a password at an unescaped @ or /."""
    secrets = set()
    for name, value in os.environ.items():
        if name.startswith(("MOTIONBOARD_", "AWS_", "PG")):
            url_passwords = re.findall(r"://[^:]*:(.*)@", value) + re.findall(
                r"password=([^&]*)", value
            )
            for secret in (
                [value] if re.search("KEY|PASSWORD|SECRET|TOKEN", name) else url_passwords
            ):
                secrets |= {secret, unquote(secret), *re.split(r"[@/:?#]", secret)}
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text, flags=re.IGNORECASE)
    return text
