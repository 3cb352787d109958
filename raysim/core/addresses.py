"""Keeping the passwords and tokens in addresses out of everything that is stored or shown."""

import re
from typing import Any

MASK = "***"

# A port that is followed by a path, as in host:5000/a@b, is no password.
_PASSWORD = re.compile(r"(://[^\s/:@]*:)(?!\d+[/?])\S+(?=@)")
_TOKEN_AS_USER = re.compile(r"(https?://)[^\s/:@?]+(?=@)")
_QUERY = re.compile(r"(://[^\s?]*\?)(\S+)")
_SECRET_PARAMETER = re.compile(
    r"((?:^|&)[\w.-]*(?:token|secret|pass|pwd|key|sig|credential|auth|odbc_connect)[\w.-]*=)[^&'\"]+", re.IGNORECASE
)


def mask_secrets(text: str) -> str:
    """Return the text with `***` in place of the password or token of every address in it."""
    if "://" not in text:
        return text
    text = _PASSWORD.sub(rf"\1{MASK}", text)
    text = _TOKEN_AS_USER.sub(rf"\1{MASK}", text)
    return _QUERY.sub(lambda address: address[1] + _SECRET_PARAMETER.sub(rf"\1{MASK}", address[2]), text)


def mask_secrets_in(settings: Any) -> Any:
    """Return a copy of nested dicts and lists, with the secrets of all their addresses masked."""
    if isinstance(settings, dict):
        return {key: mask_secrets_in(value) for key, value in settings.items()}
    if isinstance(settings, list):
        return [mask_secrets_in(value) for value in settings]
    return mask_secrets(settings) if isinstance(settings, str) else settings


def is_masked(value: object) -> bool:
    """Tell whether a value is an address whose secret was left out when it was stored."""
    return isinstance(value, str) and "://" in value and MASK in value
